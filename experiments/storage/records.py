"""Plain JSON records that carry their format's name and version."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from data_pipeline.errors import InputError
from data_pipeline.files import atomic_path

FORMAT_VERSION = 1
Record = dict[str, Any]


def write_text(path: Path, text: str, encoding: str = "utf-8", *, private: bool = False) -> None:
    """With `private`, only the file's owner can read it."""
    with atomic_path(path, private=private) as partial:
        # A file name need not be valid in any encoding, and that must not cost the results.
        partial.write_text(text, encoding=encoding, errors="backslashreplace", newline="")


def write_json(path: Path, value: object, *, private: bool = False) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False) + "\n", private=private)


def write_record(path: Path, kind: str, record: Record, *, private: bool = False) -> None:
    write_json(path, {"format": f"hitan-{kind}", "format_version": FORMAT_VERSION, **record}, private=private)


def read_record(path: Path, *kinds: str) -> Record:
    """Reads what `write_record` wrote as one of `kinds`, and refuses anything else."""
    with parsing(path):
        record = json.loads(path.read_bytes())
        if not isinstance(record, dict) or record.get("format") not in [f"hitan-{kind}" for kind in kinds]:
            raise InputError(f"{path} is not in the format hitan-{' or hitan-'.join(kinds)}.")
        if record["format_version"] > FORMAT_VERSION:
            raise InputError(
                f"{path} has format version {record['format_version']}, and this release reads up to "
                f"{FORMAT_VERSION}. Upgrade hitan-jax."
            )
    return record


@contextmanager
def parsing(path: Path) -> Iterator[None]:
    """Turns whatever goes wrong in making sense of a stored file into a message that names it."""
    try:
        yield
    except FileNotFoundError as error:
        raise InputError(f"{path} is missing.") from error
    except KeyError as error:
        raise InputError(f"{path} is damaged: it lacks {error}.") from error
    except (ValueError, TypeError, AttributeError, IndexError) as error:
        raise InputError(f"{path} is damaged: {error}") from error
