"""Trains any task in some folds, with progress, checkpoints and history. A stopped training continues."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import jax
import numpy as np

from data_pipeline.console import Advance, progress
from experiments.errors import as_input_errors
from experiments.methods.interface import FoldTask
from experiments.storage.history import write_history
from experiments.writer import arrays_from_writer, on_writer, say_once
from hitan_jax.model.weights import Weights, blank_weights, initial_weights
from hitan_jax.runtime import from_writer, is_writer, use_compilation_cache
from hitan_jax.settings import Execution, Recipe
from hitan_jax.tasks import Task
from hitan_jax.training import checkpoint
from hitan_jax.training.feed import Examples
from hitan_jax.training.trainer import Fold, FoldState, Trainer, Training

Change = Callable[[FoldTask, Weights], Weights]

PROFILED_STEPS = 3


def load_best(folder: Path, task: Task) -> Weights:
    """A finished fold's weights. What is then compiled to score with them is kept for the next command."""
    with as_input_errors():
        use_compilation_cache()
        return checkpoint.load_best(folder, blank_weights(task.model))


def _unchanged(fold: FoldTask, weights: Weights) -> Weights:
    return weights


@dataclass(frozen=True)
class FoldTraining:
    task: Task
    recipe: Recipe
    execution: Execution
    examples: Examples
    title: str = "Epochs of all folds"
    """Beside the progress bar."""

    def run(
        self, folds: Sequence[FoldTask], start: Change = _unchanged, finish: Change = _unchanged
    ) -> Iterator[tuple[FoldTask, Weights]]:
        """Yields each fold's best weights as it is finished. Every process of a job must take part.

        `start` changes a fold's random first weights, and `finish` its best ones before they are stored.
        """
        with as_input_errors():
            left = []
            for fold in folds:
                if on_writer(partial(checkpoint.has_best, fold.folder)):
                    read = partial(load_best, fold.folder, self.task)
                    yield fold, arrays_from_writer(read, blank_weights(self.task.model))
                else:
                    left.append(fold)
            if left:
                yield from self._train(left, start, finish)

    def _train(self, tasks: Sequence[FoldTask], start: Change, finish: Change) -> Iterator[tuple[FoldTask, Weights]]:
        folds = [Fold(t.index, t.seed, t.train, t.validation, t.recipe, t.selected_frames) for t in tasks]
        states = [self._resume(task, start) for task in tasks]
        trainer = Trainer(self.task, self.recipe, self.execution, self.examples, folds, tasks[0].planned)
        if self.execution.profile:
            _trace(trainer, folds, tasks[0].folder / "profile")
        with self._progress(len(tasks) * self.recipe.epochs, sum(len(state.epochs) for state in states)) as advance:
            for group in trainer.groups(folds):
                own, tasks = tasks[: len(group)], tasks[len(group) :]
                training = Training(trainer, group, [states.pop(0) for _ in group])
                training.compile()
                for task, state in zip(own, self._epochs(training, own, advance), strict=True):
                    advance(self.recipe.epochs - len(state.epochs))  # those that an early stop spared
                    weights = finish(task, state.best.weights)
                    if is_writer():
                        checkpoint.save_best(task.folder, weights)
                    yield task, weights

    def _resume(self, task: FoldTask, start: Change) -> FoldState:
        weights = start(task, initial_weights(self.task.model, task.seed, task.index))
        fresh = FoldState.start(weights, self.recipe.epochs, self.task.optimiser)
        return arrays_from_writer(lambda: checkpoint.load_last(task.folder, fresh) or fresh, fresh)

    def _epochs(self, training: Training, tasks: Sequence[FoldTask], advance: Advance) -> list[FoldState]:
        saved = time.monotonic()
        names = ", ".join(str(task.index) for task in tasks)
        for epochs in training.epochs():
            loss = np.mean([epoch.validation_loss for epoch in epochs])
            advance(len(epochs), f"fold {names}, validation loss {loss:.3f}")
            if from_writer(np.bool_(time.monotonic() - saved >= self.execution.checkpoint_seconds)):
                _save(training, tasks)
                saved = time.monotonic()
        return _save(training, tasks)

    @contextmanager
    def _progress(self, total: int, done: int) -> Iterator[Advance]:
        if is_writer():
            with progress(self.title, total, done) as advance:
                yield advance
        else:
            yield lambda n=1, note="": None


def _save(training: Training, tasks: Sequence[FoldTask]) -> list[FoldState]:
    states = training.states()
    if is_writer():
        for task, state in zip(tasks, states, strict=True):
            checkpoint.save_last(task.folder, len(state.epochs), state)
            write_history(task.folder, state.epochs, int(state.best.epoch))
    return states


def _trace(trainer: Trainer, folds: Sequence[Fold], folder: Path) -> None:
    calls = trainer.first_calls(folds, PROFILED_STEPS).values()
    for tracing in False, is_writer():  # the first round compiles
        with jax.profiler.trace(folder, create_perfetto_trace=True) if tracing else nullcontext():
            for call in calls:
                call.run()
    say_once(f"Trace of {PROFILED_STEPS} steps: {folder}")
