"""Trains each fold's detector on some of that fold's training cases, unless the cache already has it."""

import math
import shutil
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
from filelock import FileLock

from data_pipeline.errors import InputError
from data_pipeline.files import atomic_path, cache_folder, digest
from experiments.detection.detector import DESCRIPTION, DETECTOR, VERSION, Detector
from experiments.detection.drawings import DrawnScenes
from experiments.detection.views import detector_view, shrunk, shrunk_shape
from experiments.methods.fold_training import FoldTraining, load_best
from experiments.methods.interface import FoldTask
from experiments.settings.detector import DetectorSettings
from experiments.storage.records import write_record
from hitan_jax.networks.ceus_net import FRAMES
from hitan_jax.networks.detection import BATCH, LEARNING_RATE, DetectionTask
from hitan_jax.runtime import is_writer
from hitan_jax.settings import Execution, Recipe
from hitan_jax.training import checkpoint
from hitan_jax.training.feed import Examples, Order

FEWEST_PATCHES = 88
"""Per epoch, so that a detector with few cases still takes enough steps."""
JUDGING_CASES = 24
TRAINING_VERSION = 2
"""Part of the cache key. Detectors of version 1 have uncalibrated BatchNorm statistics."""


def detector_task(task: FoldTask, drawings: Sequence[str], share: float) -> FoldTask:
    """The detector's own cases, all from the fold's training set.

    Its epoch is chosen on the drawn cases that it does not learn from, and where those run out, on some that it does.
    """
    shuffled = np.random.default_rng([task.seed, task.index, 2]).permutation(task.train)
    drawn = np.array([row for row in shuffled if drawings[row]], np.int64)
    if not len(drawn):
        raise InputError(
            f"No training case of fold {task.index} has a `mask` or `box` for the detector to learn from. "
            "Draw more nodules, and give a new --out."
        )
    count = max(1, round(share * len(task.train)))
    train, validation = drawn[:count], np.concatenate([drawn[count:], drawn[:count]])[:JUDGING_CASES]
    return FoldTask(task.index, task.seed, train, validation, task.folder / DETECTOR, task.planned)


def train_detectors(
    scenes: DrawnScenes, folds: Sequence[FoldTask], settings: DetectorSettings, execution: Execution, cache: Path
) -> dict[int, Detector]:
    """By fold. Every process of a job must take part."""
    tasks = {fold.index: detector_task(fold, scenes.drawings, settings.detector_share) for fold in folds}
    rows = np.unique(np.concatenate([[*task.train, *task.validation] for task in tasks.values()]))
    views = (tuple(scenes.unmarked.read(row, "boxes")[0][0, :1:-1].tolist()) for row in rows)
    shapes = np.array([shrunk_shape(shape, settings.detector_side) for shape in views])
    sides = {index: int(shapes[rows.searchsorted(task.train)].max()) for index, task in tasks.items()}
    shared = {
        i: cache_folder(cache, "detectors") / _key(task, scenes, settings, execution) for i, task in tasks.items()
    }
    for task in tasks.values() if is_writer() else ():
        if shared[task.index].exists() and not checkpoint.has_best(task.folder):
            load_best(shared[task.index], DetectionTask())  # so that damage is reported where it lies
            shutil.rmtree(task.folder, ignore_errors=True)
            _copy(shared[task.index], task.folder)
        write_record(task.folder / DESCRIPTION, "detector", {"side": sides[task.index], "cases": len(task.train)})

    def among_examples(task: FoldTask) -> FoldTask:
        patches = math.ceil(max(len(task.train), FEWEST_PATCHES) / BATCH) * BATCH
        train, validation = rows.searchsorted(task.train), rows.searchsorted(task.validation)
        return replace(task, train=np.resize(train, patches), validation=validation)

    training = FoldTraining(
        DetectionTask(),
        Recipe(epochs=settings.detector_epochs, batch_size=BATCH, learning_rate=LEARNING_RATE, pretrain_epochs=0),
        replace(execution, profile=False),
        _examples(scenes, rows, shapes, settings.detector_side),
        "Detector epochs",
    )
    detectors = {}
    for task, weights in training.run([among_examples(task) for task in tasks.values()]):
        detectors[task.index] = Detector(weights, sides[task.index], execution)
        with FileLock(f"{shared[task.index]}.lock"):
            if is_writer() and not shared[task.index].exists():
                _copy(task.folder, shared[task.index])
    return detectors


def _key(task: FoldTask, scenes: DrawnScenes, settings: DetectorSettings, execution: Execution) -> str:
    """All that decides a detector's weights by more than rounding. A prepared case's name covers its cine and mask."""
    cases = [[scenes.paths[row].name for row in rows] for rows in (task.train, task.validation)]
    versions = VERSION, TRAINING_VERSION
    return digest(versions, cases, task.seed, task.index, settings, execution.result_settings(), jax.default_backend())


def _copy(source: Path, target: Path) -> None:
    with atomic_path(target) as partial:
        shutil.copytree(source, partial, ignore=shutil.ignore_patterns(f"{checkpoint.LAST}*", ".*"))


def _examples(scenes: DrawnScenes, rows: Order, shapes: np.ndarray, side: int) -> Examples:
    """Views are read when they are asked for, so that too many for the memory can stream."""
    shape = (*shapes.max(axis=0).tolist(), FRAMES + 1)

    def blocks(parts: Iterable[Order]) -> Iterator[np.ndarray]:
        for part in parts:
            block = np.zeros((len(part), *shape), np.int8)
            for target, row, (height, width) in zip(block, rows[part], shapes[part], strict=True):
                target[:height, :width, :FRAMES] = detector_view(scenes.unmarked.read(row, "contrast")[0], side)
                target[:height, :width, FRAMES] = shrunk(scenes.truth(row).astype(np.uint8) * 255, side) > 127
            yield block

    blank = np.zeros(len(rows), np.int32)
    return Examples(blocks, math.prod(shape), shapes, blank, blank)
