"""A made-up cohort of the paper's shape, for timing. Its clips are noise, so no score on it means anything."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from jaxtyping import Int, UInt8

from data_pipeline.cohort import Cases, Cohort, Hierarchy
from data_pipeline.settings import Preprocessing
from hitan_jax.settings import Architecture
from hitan_jax.training.sampling import LATEST_START
from hitan_jax.training.trainer import Fold

PAPER_CASES, PAPER_FOLDS = 336, 5
HIERARCHY = Hierarchy(("a", "b", "c", "d"), ("ab", "cd"), (0, 0, 1, 1))


@dataclass(frozen=True)
class Shape:
    """Of a batch of clips."""

    size: int
    frames: int
    batch: int

    def __str__(self) -> str:
        return f"{self.batch} × {self.frames} frames of {self.size}×{self.size}"

    @property
    def preprocessing(self) -> Preprocessing:
        return Preprocessing(size=self.size, key_frames=max(Preprocessing.key_frames, self.frames + LATEST_START))

    @property
    def architecture(self) -> Architecture:
        return Architecture(frames=self.frames)


@dataclass(frozen=True)
class _NoiseClips:
    """A few clips stand for all, so that a cohort of any size costs nothing until it is read."""

    clips: UInt8[np.ndarray, "few frames size size"]

    def blocks(self, rows: Iterable[Int[np.ndarray, "block"]]) -> Iterator[UInt8[np.ndarray, "block frames size size"]]:
        return (self.clips[block % len(self.clips)] for block in rows)


def made_up_cohort(preprocessing: Preprocessing, cases: int = PAPER_CASES) -> Cohort:
    random = np.random.default_rng(0)
    clips = random.integers(0, 256, (17, preprocessing.key_frames, preprocessing.size, preprocessing.size), np.uint8)
    names, labels = tuple(map(str, range(cases))), np.arange(cases) % len(HIERARCHY.labels)
    return Cohort(
        cases=Cases(names, names, ("",) * cases, names, labels, HIERARCHY, simulated=True),
        clips=_NoiseClips(clips),
        times=np.zeros((cases, preprocessing.key_frames)),
        sizes=random.normal(3, 0.5, (cases, 2)),
        size_unit="mm",
        preprocessing=preprocessing,
        fingerprint="made up",
    )


def made_up_folds(cases: int, folds: int = PAPER_FOLDS) -> list[Fold]:
    """Folds of the protocol's lengths: one part is left out for testing, and the rest is split 4:1."""
    rests = (np.flatnonzero(np.arange(cases) % folds != index) for index in range(folds))
    return [Fold(index, 0, np.delete(rest, np.s_[::5]), rest[::5]) for index, rest in enumerate(rests)]
