"""A command's `--out` folder, which belongs to the first piece of work that claims it."""

import json
import os
import re
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from platform import python_version
from typing import Any

from filelock import BaseFileLock, FileLock

from data_pipeline.errors import InputError
from experiments.storage.records import Record, read_record, write_record

CONFIG = "config.json"
LOCKS = ".locks"
_NOT_CONTENT = (LOCKS, ".partial-", ".DS_Store", "Thumbs.db", "desktop.ini")
_LIBRARIES = ("hitan-jax", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy", "numba", "scikit-learn")
_DIGESTS = "digests"
"""Values under this key mean nothing to a reader, so messages leave them out."""


class OutputFolder:
    def __init__(self, path: Path, kind: str) -> None:
        self.path = path
        self.kind = kind

    def check(self, identity: Record) -> bool:
        """Whether the folder already holds this work. Refuses one that holds anything else, and writes nothing.

        `identity` is what decides the results, or as much of it as is known so far.
        """
        nearest = next(path for path in (self.path, *self.path.absolute().parents) if path.exists())
        if not nearest.is_dir():
            raise InputError(f"--out {self.path} cannot be a folder, because {nearest} is a file.")
        if not os.access(nearest, os.W_OK | os.X_OK):
            raise InputError(f"--out {self.path} cannot be written, because {nearest} is read-only to you.")
        # One listing decides, since another job may be claiming the folder at this moment.
        names = sorted(path.name for path in self.path.glob("*") if not path.name.startswith(_NOT_CONTENT))
        if not names:
            return False
        if CONFIG not in names or kind_of(self.path) not in (self.kind, None):
            raise InputError(f"--out {self.path} holds something else ({names[0]}). Choose a new or empty folder.")
        differences = dict.fromkeys(_differences(self.config(), json.loads(json.dumps(identity))))
        if differences:
            raise InputError(
                f"--out {self.path} holds a {self.kind} with other settings or data:\n"
                + "".join(f"  {line}\n" for line in differences)
                + "Repeat the command that made it, or choose another folder."
            )
        return True

    def claim(self, identity: Record, device: str | None = None, **notes: Record) -> None:
        """Writes `config.json`, unless the same work already has. `notes` are kept in it, and need not match."""
        self.check(identity)
        with self.lock("folder"):
            if not self.check(identity):
                write_record(self.path / CONFIG, self.kind, {**identity, **notes, "environment": environment(device)})

    def config(self) -> Record:
        return read_record(self.path / CONFIG, self.kind)

    def lock(self, name: str) -> BaseFileLock:
        """A lock that the operating system releases when its process dies, so that none is ever stale."""
        return FileLock(self.path / LOCKS / f"{name}.lock")


def require_cache_outside(out: Path, cache: Path) -> None:
    if cache.resolve().is_relative_to(out.resolve()):
        raise InputError(f"--cache {cache} is inside --out {out}. It holds patients' images, so keep it elsewhere.")


def kind_of(folder: Path) -> str | None:
    """What kind of ours the folder claims to be, even if its `config.json` is damaged further on."""
    claim = (
        re.search(rb'"format":\s*"hitan-([a-z]+)"', (folder / CONFIG).read_bytes())
        if (folder / CONFIG).is_file()
        else None
    )
    return claim[1].decode() if claim else None


def environment(device: str | None) -> Record:
    return {"device": device, "python": python_version(), **{name: metadata.version(name) for name in _LIBRARIES}}


def _differences(stored: Any, wanted: Any, keys: tuple[str, ...] = ()) -> Iterator[str]:
    if isinstance(wanted, dict) and isinstance(stored, dict):
        for key, value in wanted.items():
            yield from _differences(stored.get(key), value, (*keys, key))
    elif stored != wanted and _DIGESTS in keys:
        yield f"{keys[-1]}: not the same"
    elif stored != wanted:
        there, here = (json.dumps(value, ensure_ascii=False) for value in (stored, wanted))
        yield f"{keys[-1]}: {there} there, {here} now"
