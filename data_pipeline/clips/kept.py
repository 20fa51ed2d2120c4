"""Clips that are made once, when first asked for, and kept for as long as the process needs them."""

import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
from jaxtyping import Int, UInt8

Clip = UInt8[np.ndarray, "frames size size"]

MEMORY_BYTES = 128 << 20


class KeptClips:
    """A `ClipStore` in memory, or past `MEMORY_BYTES` in a nameless file in `folder`, which must be of the cache."""

    def __init__(self, make: Callable[[int], Clip], shape: tuple[int, int, int], folder: Path) -> None:
        self._make, self._shape = make, shape
        self._places: dict[int, int] = {}
        self._lock = threading.Lock()
        self._file = tempfile.SpooledTemporaryFile(MEMORY_BYTES, dir=str(folder))  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def keep(self, row: int, clip: Clip) -> None:
        with self._lock:
            place = self._places.get(row, len(self._places))
            self._file.seek(place * clip.nbytes)
            self._file.write(clip.tobytes())
            self._places[row] = place

    def blocks(self, rows: Iterable[Int[np.ndarray, "block"]]) -> Iterator[UInt8[np.ndarray, "block frames size size"]]:
        for block_rows in rows:
            block = np.empty((len(block_rows), *self._shape), np.uint8)
            for clip, row in zip(block, map(int, block_rows), strict=True):
                if row not in self._places:
                    self.keep(row, self._make(row))
                with self._lock:
                    self._file.seek(self._places[row] * clip.nbytes)
                    self._file.readinto(clip.data)
            yield block
