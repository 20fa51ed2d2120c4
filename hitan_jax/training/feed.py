"""Brings cases to the device: all at once if they fit, and otherwise block by block in the order they are needed.

Both ways give the same batches.
"""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

import jax
import numpy as np
from jaxtyping import Float, Int, Shaped

from hitan_jax.training.placement import Placement
from hitan_jax.training.sampling import PADDING, Block

Order = Int[np.ndarray, "cases"]
Sweep = Sequence[Order]
"""For each fold in training, the cases to go through."""

MB = 2**20
RESIDENT_ON_CPU, STREAMED_BLOCK = 1024 * MB, 64 * MB


@dataclasses.dataclass(frozen=True)
class Examples:
    blocks: Callable[[Iterable[Order]], Iterator[Shaped[np.ndarray, "block ..."]]]
    """Yields the clips of each array of cases."""
    clip_bytes: int
    sizes: Float[np.ndarray, "cases 2"]
    labels: Int[np.ndarray, "cases"]
    groups: Int[np.ndarray, "cases"]
    times: Float[np.ndarray, "cases key_frames"] | None = None

    @classmethod
    def unlabelled(cls, clips: Shaped[np.ndarray, "cases ..."]) -> "Examples":
        """For a task whose cases are in memory, and hold their own targets."""
        blank = np.zeros(len(clips), np.int32)
        return cls(lambda blocks: (clips[b] for b in blocks), clips[0].nbytes, np.zeros((len(clips), 2)), blank, blank)

    def block(self, cases: Order, clips: np.ndarray) -> Block:
        labels, groups = (column[cases].astype(np.int32) for column in (self.labels, self.groups))
        times = None if self.times is None else self.times[cases].astype(np.float32)
        return Block(clips, self.sizes[cases].astype(np.float32), labels, groups, times)


class Delivery(NamedTuple):
    block: Block
    rows: Int[np.ndarray, "folds steps batch"]
    """Places in the block."""
    first_step: int
    ends_sweep: bool


class Feed(Protocol):
    def deliver(self, sweeps: Callable[[], Iterable[Sweep]]) -> Iterator[Delivery]:
        """At least one delivery per sweep. `sweeps` may be called twice, to read ahead."""
        ...


def in_batches(sweep: Sweep, batch: int, steps: int) -> Int[np.ndarray, "folds steps batch"]:
    padded = [np.pad(order, (0, steps * batch - len(order)), constant_values=PADDING) for order in sweep]
    return np.array(padded, np.int32).reshape(len(sweep), steps, batch)


class ResidentFeed:
    def __init__(self, examples: Examples, placement: Placement, batch: int, lengths: Sequence[int]) -> None:
        """Sweeps are padded to each of `lengths` in turn, so that all folds share one compiled shape."""
        cases = np.arange(len(examples.labels))
        self._block = placement.replicate(examples.block(cases, next(iter(examples.blocks([cases])))))
        self._batch, self._lengths = batch, lengths

    def deliver(self, sweeps: Callable[[], Iterable[Sweep]]) -> Iterator[Delivery]:
        for index, sweep in enumerate(sweeps()):
            steps = -(-self._lengths[index % len(self._lengths)] // self._batch)
            yield Delivery(self._block, in_batches(sweep, self._batch, steps), 0, True)


class StreamedFeed:
    def __init__(self, examples: Examples, placement: Placement, batch: int, block_bytes: int) -> None:
        self._examples, self._placement, self._batch = examples, placement, batch
        self._steps = max(1, block_bytes // (examples.clip_bytes * batch * placement.folds))

    def deliver(self, sweeps: Callable[[], Iterable[Sweep]]) -> Iterator[Delivery]:
        clips = self._examples.blocks(np.maximum(cases, 0).ravel() for cases, *_ in self._cut(sweeps()))
        for cases, first_step, ends_sweep in self._cut(sweeps()):
            block = self._examples.block(np.maximum(cases, 0).ravel(), next(clips))
            rows = np.where(cases == PADDING, PADDING, np.arange(cases.size, dtype=np.int32).reshape(cases.shape))
            yield Delivery(self._placement.replicate(block), rows, first_step, ends_sweep)

    def _cut(self, sweeps: Iterable[Sweep]) -> Iterator[tuple[np.ndarray, int, bool]]:
        for sweep in sweeps:
            blocks = max(1, -(-max(map(len, sweep)) // (self._batch * self._steps)))
            for index, cases in enumerate(np.split(in_batches(sweep, self._batch, blocks * self._steps), blocks, 1)):
                yield cases, index * self._steps, index == blocks - 1


def choose_feed(
    examples: Examples, placement: Placement, batch: int, lengths: Sequence[int], resident_mb: int | None
) -> Feed:
    memory = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    limit = resident_mb * MB if resident_mb is not None else memory // 3 if memory else RESIDENT_ON_CPU
    if len(examples.labels) * examples.clip_bytes <= limit:
        return ResidentFeed(examples, placement, batch, lengths)
    return StreamedFeed(examples, placement, batch, min(STREAMED_BLOCK, limit // 2))
