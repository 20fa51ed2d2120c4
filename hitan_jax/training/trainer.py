"""Trains a group of folds, epoch by epoch. Randomness is a function of seed, fold, epoch and step."""

import dataclasses
import functools
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from hitan_jax.errors import HitanError
from hitan_jax.model.hitan import HiTAN
from hitan_jax.model.task import as_task
from hitan_jax.model.weights import Weights, blank_weights, initial_weights
from hitan_jax.runtime import choose_arithmetic, on_cpu
from hitan_jax.settings import Execution, Recipe
from hitan_jax.tasks import Task
from hitan_jax.training.calibration import ReplaySchedule, count_channels, plan_replay
from hitan_jax.training.feed import Delivery, Examples, Order, Sweep, choose_feed
from hitan_jax.training.optimiser import Optimiser
from hitan_jax.training.placement import Placement
from hitan_jax.training.sampling import PADDING
from hitan_jax.training.step import Best, Controls, Learner, Steps, Tally

NOTHING = np.zeros(0, np.int32)
PRETRAINED_SHARE = 0.1
FINAL_PASS = 0
"""The epoch number that seeds the recomputation of the best weights' BatchNorm statistics."""


@dataclasses.dataclass(frozen=True)
class Fold:
    index: int
    seed: int
    train: Order
    validation: Order
    recipe: Recipe | None = None
    """In a sweep, this fold's own rate and λd. In all else it equals the trainer's."""
    selected_frames: int | None = None
    """In a sweep, its own D. A network that selects no frames ignores it."""


class Epoch(NamedTuple):
    """A row of a fold's history. Epochs count from 1."""

    epoch: float
    steps: float
    train_seconds: float
    """Folds that train together each get an equal share."""
    train_loss: float
    train_accuracy: float
    validation_loss: float
    validation_accuracy: float
    learning_rate: float
    selected_frames: float


class FoldState(NamedTuple):
    """All that a fold needs to go on."""

    learner: Learner
    best: Best
    history: np.ndarray
    """One `Epoch` per row; zeros for those still to come."""

    @classmethod
    def start(cls, weights: Weights, epochs: int, optimiser: Optimiser = Task.optimiser) -> "FoldState":
        shapes = jax.eval_shape(optimiser.transformation.init, weights["params"])
        state = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
        best = Best(weights, np.array(np.inf, np.float32), np.zeros((), np.int32))  # type: ignore[arg-type]
        return cls(Learner(weights, state), best, np.zeros((epochs, len(Epoch._fields)), np.float32))

    @property
    def epochs(self) -> list[Epoch]:
        return _epochs(self.history)


def _epochs(history: np.ndarray) -> list[Epoch]:
    return [Epoch(*row) for row in history.tolist() if row[0]]


def _shuffle_cases(fold: Fold, epoch: int) -> Order:
    return np.random.default_rng([fold.seed, fold.index, epoch, 1]).permutation(fold.train)


class Call(NamedTuple):
    """A compiled program with real arguments, to time or trace. Running it changes nothing."""

    program: Any
    arguments: tuple[Any, ...]
    steps: int
    """Summed over the folds."""

    def run(self) -> None:
        jax.block_until_ready(self.program(*self.arguments))


@functools.cache
def _programs(steps: Steps, placement: Placement) -> tuple[Any, Any, Any]:
    return placement.compile(steps.train), placement.compile(steps.calibrate), placement.compile(steps.validate)


class Trainer:
    """The compiled programs and the feed, which all of a cross-validation's folds share."""

    def __init__(
        self,
        network: Task | HiTAN,
        recipe: Recipe,
        execution: Execution,
        examples: Examples,
        folds: Sequence[Fold],
        planned: int = 0,
    ) -> None:
        """`planned` counts finished folds too. Another placement rounds differently, so resuming must not change it."""
        self.task, self.recipe = as_task(network), recipe
        template = blank_weights(self.task.model)
        weights = sum(leaf.size for leaf in jax.tree.leaves(template))
        self.channel_count = count_channels(template.get("batch_stats", {}))
        self.placement = Placement.choose(execution, max(planned, len(folds)), weights)
        arithmetic = dataclasses.replace(choose_arithmetic(execution), batch_axis=self.placement.batch_axis)
        self.steps = Steps(
            self.task.computed_with(arithmetic), recipe.augment, self.placement.folds_per_device > 1, on_cpu()
        )
        self.train, self.calibrate, self.validate = _programs(self.steps, self.placement)
        lengths = [max(len(fold.train) for fold in folds)] * 2 + [max(len(fold.validation) for fold in folds)]
        if self.steps.skip_padding:  # padding is free, so choose a shape that other splits share
            lengths = [max(len(examples.labels), *lengths)] * 3
        self.feed = choose_feed(examples, self.placement, recipe.batch_size, lengths, execution.resident_mb)

    def groups(self, folds: Sequence[Fold]) -> list[Sequence[Fold]]:
        """The folds that train at once."""
        size = self.placement.folds
        return [folds[start : start + size] for start in range(0, len(folds), size)]

    def first_calls(self, folds: Sequence[Fold], steps: int | None = None) -> dict[str, Call]:
        """How the first folds' training starts, from fresh weights."""
        group = self.groups(folds)[0]
        weights = (initial_weights(self.steps.model, fold.seed, fold.index) for fold in group)
        states = [FoldState.start(each, self.recipe.epochs, self.task.optimiser) for each in weights]
        return Training(self, group, states).calls(steps)

    def is_finished(self, history: np.ndarray) -> bool:
        """After the last epoch, or once the optimiser's patience has run out."""
        losses = [epoch.validation_loss for epoch in _epochs(history)]
        patience = self.task.optimiser.patience or np.inf
        return len(losses) == self.recipe.epochs or bool(losses and len(losses) - np.argmin(losses) > patience)

    def plan_replay(self, fold: Fold, epoch: int) -> ReplaySchedule:
        if epoch == FINAL_PASS:
            return ReplaySchedule()
        rate_fraction = self.task.optimiser.rate(dataclasses.replace(self.recipe, learning_rate=1), epoch)
        return plan_replay(len(fold.train), self.recipe.batch_size, rate_fraction)

    def controls(self, fold: Fold, epoch: int, delivery: Delivery, active: bool = True) -> Controls:
        recipe = fold.recipe or self.recipe
        d = self.task.selected_frames and (fold.selected_frames or self.task.selected_frames)
        warm = not d or epoch > recipe.warm_up_epochs
        replay = self.plan_replay(fold, epoch)
        values: Any = (
            np.random.SeedSequence([fold.seed, fold.index, epoch]).generate_state(2),
            np.int32(epoch),
            np.int32(delivery.first_step),
            np.float32(self.task.optimiser.rate(recipe, max(epoch, 1))),
            np.int32(d if warm else self.task.model.architecture.frames),
            np.float32(recipe.coarse_weight),
            np.bool_(warm and delivery.ends_sweep and active),
            np.float32(PRETRAINED_SHARE if recipe.pretrain_epochs else 1),
            ReplaySchedule(np.int32(replay.offset), np.int32(replay.stride), np.float32(replay.drift_scale)),
        )
        return Controls(*values)


class Training:
    """A group of folds on their devices. They may start at different epochs; one that is finished stands still."""

    def __init__(self, trainer: Trainer, folds: Sequence[Fold], states: Sequence[FoldState]) -> None:
        self._trainer, self._placement = trainer, trainer.placement
        self._histories = [state.history.copy() for state in states]
        idle = self._placement.folds - len(folds)
        self._folds = [*folds, *[folds[0]] * idle]
        self._done = np.array([len(state.epochs) for state in states] + [trainer.recipe.epochs] * idle)
        self._active = np.array([not trainer.is_finished(history) for history in self._histories] + [False] * idle)
        self._learners, self._best = self._placement.spread([state[:2] for state in (*states, *[states[0]] * idle)])
        scores, moments = np.zeros(3, np.float32), np.zeros((2, 2, trainer.channel_count), np.float32)
        zeros = Tally(*scores, *moments), Tally(*scores)
        self._zero_train_tally, self._zero_validation_tally = self._placement.spread([zeros] * self._placement.folds)

    def states(self) -> list[FoldState]:
        gathered = self._placement.gather((self._learners, self._best))
        return [FoldState(*state, history.copy()) for state, history in zip(gathered, self._histories, strict=False)]

    def compile(self) -> None:
        """Compiles all programs at once, ahead of the clock that times the epochs."""
        calls = [
            call for name, call in self._build_calls(1).items() if name != "calibrate" or self._trainer.channel_count
        ]
        with ThreadPoolExecutor() as pool:
            for job in [pool.submit(call.program.lower(*call.arguments).compile) for call in calls]:
                job.result()

    def epochs(self) -> Iterator[list[Epoch]]:
        """Trains to the end. After each epoch, yields the history of each fold that took part."""
        deliveries = self._trainer.feed.deliver(functools.partial(self._sweeps, self._done.copy()))
        while self._active.any():
            started = time.perf_counter()
            trained, validated = self._zero_train_tally, self._zero_validation_tally
            for delivery, arguments in self._sweep(deliveries):
                queued = trained
                self._learners, trained = self._trainer.train(delivery.block, self._learners, trained, *arguments)
                jax.block_until_ready(queued)  # the block before, or streamed ones would pile up on the device
            seconds = 0.0
            for weights in self._calibrate(self._learners.weights, self._sweep(deliveries), trained):
                self._learners = self._learners._replace(weights=weights)
                jax.block_until_ready(trained)  # calibration is already queued, so the device does not wait
                seconds = seconds or time.perf_counter() - started
            for delivery, arguments in self._sweep(deliveries):
                queued, weights = validated, self._learners.weights
                self._best, validated = self._trainer.validate(
                    delivery.block, self._best, validated, *arguments, weights
                )
                jax.block_until_ready(queued)
            was_active = self._active.copy()
            epochs = self._record(self._placement.gather((trained, validated)), self._controls(delivery), seconds)
            self._calibrate_best_weights(was_active & ~self._active)  # before the fold's last checkpoint is saved
            yield epochs

    def calls(self, steps: int | None) -> dict[str, Call]:
        """The next epoch's first train call and first validation call, cut to at most `steps`."""
        return {name: call for name, call in self._build_calls(steps).items() if name != "calibrate"}

    def _build_calls(self, steps: int | None) -> dict[str, Call]:
        trainer, calls = self._trainer, dict[str, Call]()
        weights, zeros = self._learners.weights, self._zero_train_tally
        deliveries = trainer.feed.deliver(functools.partial(self._sweeps, self._done.copy(), steps))
        for name, program, carry, tallies, *constants in (
            ("train", trainer.train, self._learners, zeros),
            ("calibrate", trainer.calibrate, weights.get("batch_stats"), zeros, weights, zeros),
            ("validate", trainer.validate, self._best, self._zero_validation_tally, weights),
        ):
            for delivery, placed in self._sweep(deliveries):
                arguments = delivery.block, carry, tallies, *placed, *constants
                calls.setdefault(name, Call(program, arguments, int((delivery.rows != PADDING).any(axis=2).sum())))
        return calls

    def _calibrate_best_weights(self, is_selected: np.ndarray) -> None:
        """Recomputes the BatchNorm statistics of the selected folds' best weights from all their training cases."""
        trainer, folds = self._trainer, self._folds
        if not (trainer.channel_count and is_selected.any()):
            return
        orders = [_shuffle_cases(fold, FINAL_PASS) if is_selected[i] else NOTHING for i, fold in enumerate(folds)]

        def shard_deliveries() -> Iterator[tuple[Delivery, tuple[Any, Controls]]]:
            for delivery in trainer.feed.deliver(lambda: [orders]):
                controls = [trainer.controls(fold, FINAL_PASS, delivery) for fold in folds]
                yield delivery, self._placement.spread(list(zip(delivery.rows, controls, strict=True)))

        for weights in self._calibrate(self._best.weights, shard_deliveries(), self._zero_train_tally):
            self._best = self._best._replace(weights=weights)

    def _calibrate(
        self, weights: Weights, sweep: Iterator[tuple[Delivery, tuple[Any, Controls]]], trained: Tally
    ) -> Iterator[Weights]:
        """Yields `weights` after each delivery of `sweep` is queued. The last has the estimated statistics."""
        replayed = self._zero_train_tally
        for delivery, arguments in sweep:
            if self._trainer.channel_count:
                queued = replayed
                batch_stats, replayed = self._trainer.calibrate(
                    delivery.block, weights["batch_stats"], replayed, *arguments, weights, trained
                )
                weights = {**weights, "batch_stats": batch_stats}
                jax.block_until_ready(queued)
            yield weights

    def _sweeps(self, done: np.ndarray, steps: int | None = None) -> Iterator[Sweep]:
        """Each epoch's training cases, shuffled, then those that calibration replays, then its validation cases."""
        recipe = self._trainer.recipe
        part = slice(steps and steps * recipe.batch_size)
        for ahead in range(1, recipe.epochs - done.min() + 1):
            train, replayed, validation = [], [], []
            for fold, epoch in zip(self._folds, done + ahead, strict=True):
                train.append(_shuffle_cases(fold, epoch)[part] if epoch <= recipe.epochs else NOTHING)
                schedule = self._trainer.plan_replay(fold, min(epoch, recipe.epochs))
                replayed.append(schedule.select_cases(train[-1], recipe.batch_size))
                validation.append(fold.validation[part] if epoch <= recipe.epochs else NOTHING)
            yield from (train, replayed, validation)

    def _controls(self, delivery: Delivery) -> list[Controls]:
        folds = zip(self._folds, self._done, self._active, strict=True)
        return [self._trainer.controls(fold, done + 1, delivery, active) for fold, done, active in folds]

    def _sweep(self, deliveries: Iterator[Delivery]) -> Iterator[tuple[Delivery, tuple[Any, Controls]]]:
        """The next sweep's deliveries, each with its rows and controls on the devices."""
        for delivery in deliveries:
            rows = np.where(self._active[:, None, None], delivery.rows, PADDING)  # the feed reads ahead of a stop
            yield delivery, self._placement.spread(list(zip(rows, self._controls(delivery), strict=True)))
            if delivery.ends_sweep:
                return

    def _record(self, tallies: list[tuple[Tally, Tally]], controls: list[Controls], seconds: float) -> list[Epoch]:
        recipe = self._trainer.recipe
        active = np.flatnonzero(self._active)
        self._done += 1
        epochs = []
        for place in active:
            scores = [float(total / tally.cases) for tally in tallies[place] for total in (tally.loss, tally.correct)]
            number, steps = self._done[place], -(-len(self._folds[place].train) // recipe.batch_size)
            if not np.isfinite(scores).all():
                raise HitanError(
                    f"The loss is not finite in epoch {number} of fold {self._folds[place].index}, so training has "
                    f"stopped. Try a --learning-rate below {recipe.learning_rate:g}, with a new --out."
                )
            row = number, steps, seconds / len(active), *scores, controls[place].learning_rate, controls[place].d
            self._histories[place][number - 1] = row
            self._active[place] = not self._trainer.is_finished(self._histories[place])
            epochs.append(Epoch(*map(float, row)))
        return epochs
