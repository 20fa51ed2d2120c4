"""What a command says when it needs a package from one of the project's extras."""

import re
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata

from data_pipeline.errors import InputError


@contextmanager
def needing_extra(extra: str) -> Iterator[None]:
    """Turns a failed import of one of `extra`'s packages into an `InputError` that says how to install them all.

    The command lists the packages and names this Python, so it is right with or without a clone or an active venv.
    """
    try:
        yield
    except ModuleNotFoundError as error:
        package, needed = (error.name or "").partition(".")[0].replace("_", "-"), _requirements(extra)
        if package not in (re.split(r"[^\w-]", requirement)[0] for requirement in needed):
            raise
        command = shlex.join([sys.executable, "-m", "pip", "install", *needed])
        raise InputError(f"This needs {package}, from the extra `{extra}`. To install it, run: {command}") from error


def _requirements(extra: str) -> list[str]:
    marker = f'; extra == "{extra}"'
    return [line.removesuffix(marker) for line in metadata.requires("hitan-jax") or () if line.endswith(marker)]
