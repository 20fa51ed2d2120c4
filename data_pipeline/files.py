"""Recognising files by content, and writing them so that each appears whole or not at all."""

import hashlib
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from data_pipeline.errors import InputError

WHOLE_DIGEST_BYTES = 1 << 20
DIGEST_SAMPLES = 61
DIGEST_SAMPLE_BYTES = 4096


@contextmanager
def atomic_path(path: Path, *, private: bool = False) -> Iterator[Path]:
    """Yields a path beside `path` to write a file or folder to, and renames it into place if the block succeeds.

    The temporary name starts with `.partial-` and keeps the suffix, by which many writers choose their format.
    A file replaces an older one; a folder can only take a place that is free or an empty folder.
    With `private`, only the owner can read the result, or the file while it is written.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = temporary = path.with_name(f".partial-{uuid.uuid4().hex[:12]}{path.suffix}")
    try:
        if private:
            temporary.mkdir(mode=0o700)
            partial = temporary / temporary.name
        yield partial
        if private:
            partial.chmod(0o700 if partial.is_dir() else 0o600)
        partial.replace(path)
    finally:
        if temporary.is_dir():
            shutil.rmtree(temporary, ignore_errors=True)
        else:
            temporary.unlink(missing_ok=True)


def cache_folder(cache: Path, name: str) -> Path:
    """A folder of the cache. It holds patients' images, so other users and git are kept out of it."""
    folder = cache.absolute() / name
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not (folder / ".gitignore").exists():
        (folder / ".gitignore").write_text("*\n")
    return folder


def require_regular_file(path: Path) -> None:
    """Refuses devices and pipes, which could be read for ever."""
    if not path.exists():
        raise InputError("does not exist")
    if not path.is_file():
        raise InputError("is not a regular file")
    if path.stat().st_size == 0:
        raise InputError("is an empty file")


def digest(*parts: object) -> str:
    """A digest of bytes, and of values whose `repr` says all there is to them."""
    state = hashlib.sha256()
    for part in parts:
        data = part if isinstance(part, bytes) else repr(part).encode()
        state.update(len(data).to_bytes(8))
        state.update(data)
    return state.hexdigest()[:32]


def content_digest(path: Path, start: int = 0) -> str:
    """A digest of a file from byte `start` on. A large file is sampled, so that a cohort opens at once."""
    length = path.stat().st_size - start
    with path.open("rb", buffering=0) as file:
        file.seek(start)
        if length <= WHOLE_DIGEST_BYTES:
            return digest(file.readall())
        samples = []
        for sample in range(DIGEST_SAMPLES + 1):
            file.seek(start + (length - DIGEST_SAMPLE_BYTES) * sample // DIGEST_SAMPLES)
            samples.append(file.read(DIGEST_SAMPLE_BYTES))
    return digest(length, *samples)


def content_and_revision(path: Path) -> tuple[str, str]:
    """A file's `content_digest`, and a digest that changes whenever the file does, also between its samples."""
    status, content = path.stat(), content_digest(path)
    return content, digest(content, status.st_mtime_ns if status.st_size > WHOLE_DIGEST_BYTES else None)
