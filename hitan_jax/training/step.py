"""The train, calibration and validation steps, and the loops that run a block of them in one compiled call."""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int, UInt32

from hitan_jax.model.batch_norm import BATCH_MOMENTS, record_flax_moments
from hitan_jax.model.weights import Weights
from hitan_jax.runtime import exact_float32
from hitan_jax.tasks import Task
from hitan_jax.training.calibration import Moments, ReplaySchedule, correct_drift, pack_moments, unpack_moments
from hitan_jax.training.sampling import PADDING, Batch, Block

Tree = TypeVar("Tree")
Rows = Int[Array, "folds steps batch"]


class Learner(NamedTuple):
    weights: Weights
    optimiser: optax.OptState


class Best(NamedTuple):
    weights: Weights
    loss: Float[Array, ""]
    epoch: Int[Array, ""]


class Tally(NamedTuple):
    """Sums over the cases seen so far in an epoch."""

    loss: Float[Array, ""]
    correct: Float[Array, ""]
    cases: Float[Array, ""]
    moments: Moments | Any = None
    """Of each case's batch. Validation has none."""
    replayed_moments: Moments | Any = None
    """The same, over the train steps that calibration replays."""


class Controls(NamedTuple):
    """What differs between epochs, folds and runs. It is data, so that none of them compiles anything."""

    seed: UInt32[Array, "2"]
    """A key for this seed, fold and epoch."""
    epoch: Int[Array, ""]
    first_step: Int[Array, ""]
    """The epoch's steps that came in earlier blocks."""
    learning_rate: Float[Array, ""]
    d: Int[Array, ""]
    coarse_weight: Float[Array, ""]
    may_be_best: Bool[Array, ""]
    backbone_share: Float[Array, ""]
    """The share of the rate at which the weights under `backbone` learn."""
    replay: ReplaySchedule = ReplaySchedule()


def choose(condition: Bool[Array, ""], then: Tree, otherwise: Tree) -> Tree:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), then, otherwise)


def unstack(tree: Tree) -> list[Tree]:
    count = len(jax.tree.leaves(tree)[0])
    return [jax.tree.map(operator.itemgetter(index), tree) for index in range(count)]


@dataclasses.dataclass(frozen=True)
class Steps:
    """The pure functions of training. Equal `Steps` share their compiled programs."""

    task: Task
    augment: bool = True
    vectorise_folds: bool = False
    """Run several folds side by side. A step's arguments, but for the block, then have a leading axis of folds too."""
    skip_padding: bool = True
    """End a loop at its last real step. A GPU would have to ask the host each time, so it runs them all instead."""

    @property
    def model(self) -> Any:
        return self.task.model

    def gradients(
        self, weights: Weights, batch: Batch, seeds: UInt32[Array, "batch"] | None, controls: Controls
    ) -> tuple[Any, Any, Tally]:
        """The gradient of the mean loss over the valid cases, the new running statistics, and the batch's tally."""

        def objective(weights: Weights, batch: Batch, seeds: Array | None, controls: Controls) -> tuple[Array, Any]:
            outputs, changed, recorded = self._apply_in_training(weights, batch, seeds, controls)
            tally = self._tally(outputs, batch, controls)
            tally = tally._replace(moments=tally.cases * pack_moments(recorded, weights.get("batch_stats", {})))
            return tally.loss / jnp.maximum(self._summed(batch.valid.sum()), 1), (changed, tally)

        # Folds share no weight, so the gradient of their sum is each one's own. With `vmap` outside the gradient
        # instead, XLA would not recognise the filters' gradients, and cuDNN would take its slowest path.
        def total(params: Any) -> tuple[Array, Any]:
            losses, rest = self._each(objective)({**weights, "params": params}, batch, seeds, controls)
            return losses.sum(), rest

        gradients, (statistics, tally) = jax.grad(total, has_aux=True)(weights["params"])
        return self._summed(gradients), statistics, self._summed(tally)

    def train_step(
        self, learner: Learner, block: Block, rows: Int[Array, "batch"], step: Int[Array, ""], controls: Controls
    ) -> tuple[Learner, Tally]:
        """Samples a batch and takes one step. A step of padding alone changes nothing."""
        with jax.named_scope("sampling"):
            batch, seeds = self._each(functools.partial(self._sample, block))(rows, step, controls)
        gradients, statistics, tally = self.gradients(learner.weights, batch, seeds, controls)
        with jax.named_scope("optimiser"):
            return self._each(self._descend)(learner, gradients, statistics, tally, controls), tally

    def train(
        self, block: Block, learners: Learner, tallies: Tally, rows: Rows, controls: Controls
    ) -> tuple[Learner, Tally]:
        """Takes a step for each batch of rows. All but the block have a leading axis of folds."""

        def step(index: Array, carry: tuple[Learner, Tally], rows: Array, controls: Controls) -> tuple[Learner, Tally]:
            step_index = controls.first_step + index
            learner, latest = self.train_step(carry[0], block, rows, step_index, controls)
            is_replayed = step_index % controls.replay.stride == controls.replay.offset
            latest = latest._replace(replayed_moments=jnp.where(is_replayed[..., None, None], latest.moments, 0))
            return learner, jax.tree.map(jnp.add, carry[1], latest)

        return self._loop(step, (learners, tallies), rows, controls)

    def calibrate(
        self,
        block: Block,
        batch_stats: Any,
        tallies: Tally,
        rows: Rows,
        controls: Controls,
        weights: Weights,
        trained: Tally,
    ) -> tuple[Any, Tally]:
        """Replays the batches of `controls.replay` with fixed `weights`, and adds their moments to `tallies`.

        Returns `batch_stats` with BatchNorm's estimated from `tallies` and from the epoch's `trained` tallies. If those
        are zero, the estimate is the mean over the replayed batches.
        """

        def replay_batch(
            index: Array, carry: tuple[Any, Tally], rows: Array, controls: Controls, weights: Weights, trained: Tally
        ) -> tuple[Any, Tally]:
            (batch_stats, tally), (offset, stride, drift_scale) = carry, controls.replay
            batch, seeds = self._sample(block, rows, offset + stride * (controls.first_step + index), controls)
            *_, recorded = self._apply_in_training(weights, batch, seeds, controls)
            case_count = self._summed(batch.valid.sum())
            moment_sums = tally.moments + self._summed(batch.valid.sum() * pack_moments(recorded, batch_stats))
            tally = tally._replace(cases=tally.cases + case_count, moments=moment_sums)
            before, after = (sums / jnp.maximum(tally.cases, 1) for sums in (trained.replayed_moments, moment_sums))
            estimate = correct_drift(trained.moments / jnp.maximum(trained.cases, 1), before, after, drift_scale)
            return choose(case_count > 0, unpack_moments(estimate, recorded, batch_stats), batch_stats), tally

        def step(index: Array, *arguments: Any) -> tuple[Any, Tally]:
            return self._each(functools.partial(replay_batch, index))(*arguments)

        steps = dataclasses.replace(self, skip_padding=True)  # on a GPU too, since `rows` is mostly padding
        return steps._loop(step, (batch_stats, tallies), rows, controls, weights, trained)

    def validate(
        self, block: Block, best: Best, tallies: Tally, rows: Rows, controls: Controls, weights: Weights
    ) -> tuple[Best, Tally]:
        """Adds the rows to each fold's tally, and keeps its weights if they may be, and are, the best so far."""

        def add(tally: Tally, rows: Array, controls: Controls, weights: Weights) -> Tally:
            with jax.named_scope("sampling"):
                batch = self.task.batch(block, self._own_share(rows, PADDING), None)
            outputs = self.task.forward(weights, batch, controls.d)
            return jax.tree.map(jnp.add, tally, self._summed(self._tally(outputs, batch, controls)))

        tallies = self._loop(lambda _, *rest: self._each(add)(*rest), tallies, rows, controls, weights)
        latest = Best(weights, tallies.loss / jnp.maximum(tallies.cases, 1), controls.epoch)
        return jax.vmap(choose)(controls.may_be_best & (latest.loss < best.loss), latest, best), tallies

    def _apply_in_training(
        self, weights: Weights, batch: Batch, seeds: Array | None, controls: Controls
    ) -> tuple[Any, Any, Any]:
        """Returns the outputs, the updated running statistics, and the `BATCH_MOMENTS` collection."""
        mode = {"train": True, "valid": batch.valid, "dropout_seeds": seeds, "mutable": ["batch_stats", BATCH_MOMENTS]}
        with nn.intercept_methods(record_flax_moments):
            outputs, changed = self.task.forward(weights, batch, controls.d, **mode)
        changed = dict(changed)
        return outputs, changed, changed.pop(BATCH_MOMENTS, {})

    def _each(self, function: Callable[..., Tree]) -> Callable[..., Tree]:
        return jax.vmap(function) if self.vectorise_folds else function

    def _loop(self, step: Callable[..., Tree], carry: Tree, rows: Rows, *constants: Any) -> Tree:
        """Takes `step(index, carry, a batch's rows, *constants)` for each batch."""
        chex.assert_shape(rows, (None if self.vectorise_folds else 1, None, None))
        count = (rows != PADDING).any(axis=(0, 2)).sum() if self.skip_padding else rows.shape[1]
        if not self.vectorise_folds:
            [(carry, rows, constants)] = unstack((carry, rows, constants))
        with exact_float32(self.model.arithmetic.precision == "float32"):
            carry = jax.lax.fori_loop(0, count, lambda n, carry: step(n, carry, rows[..., n, :], *constants), carry)
        return carry if self.vectorise_folds else jax.tree.map(lambda leaf: leaf[None], carry)

    def _sample(
        self, block: Block, rows: Int[Array, "batch"], step: Int[Array, ""], controls: Controls
    ) -> tuple[Batch, UInt32[Array, "batch"]]:
        """The augmented batch, and the seeds of its dropout."""
        key = jax.random.fold_in(jax.random.wrap_key_data(controls.seed, impl="threefry2x32"), step)
        bits = self._own_share(jax.random.bits(key, (len(rows), 3)), 0)
        return self.task.batch(block, self._own_share(rows, PADDING), bits if self.augment else None), bits[:, 2]

    def _descend(self, learner: Learner, gradients: Any, statistics: Any, tally: Tally, controls: Controls) -> Learner:
        directions, state = self.task.optimiser.transformation.update(gradients, learner.optimiser)

        def descend(path: Any, value: Array, direction: Array) -> Array:
            share = controls.backbone_share if path[0].key == "backbone" else 1
            return value - controls.learning_rate * share * direction

        params = jax.tree.map_with_path(descend, learner.weights["params"], directions)
        return choose(tally.cases > 0, Learner({**learner.weights, **statistics, "params": params}, state), learner)

    def _tally(self, outputs: Any, batch: Batch, controls: Controls) -> Tally:
        losses, correct = self.task.judge(outputs, batch, controls.coarse_weight)
        return Tally(*(jnp.where(batch.valid, each, 0).sum(dtype=losses.dtype) for each in (losses, correct, 1)))

    def _summed(self, values: Tree) -> Tree:
        axis = self.model.arithmetic.batch_axis
        return jax.lax.psum(values, axis) if axis else values

    def _own_share(self, values: Array, filler: int) -> Array:
        """This device's part of a batch that is split over several."""
        axis = self.model.arithmetic.batch_axis
        if not axis:
            return values
        devices = jax.lax.axis_size(axis)
        widths = [(0, -len(values) % devices)] + [(0, 0)] * (values.ndim - 1)
        return jnp.stack(jnp.split(jnp.pad(values, widths, constant_values=filler), devices))[jax.lax.axis_index(axis)]
