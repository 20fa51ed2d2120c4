"""Estimates the BatchNorm statistics of an epoch's final weights over all training cases.

The train steps already measure every training case once per epoch, but with weights that change from step to step.
Replaying a few of those batches with the final weights measures that drift, which is then added to the epoch's mean.
"""

import math
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict
from jaxtyping import Array, Float, Int

from hitan_jax.model.batch_norm import EPSILON

Moments = Float[Array, "2 channels"]
"""The means, then the variances, of all BatchNorm layers' channels. One array costs a GPU fewer kernel launches."""
Collection = dict[str, Any]

NAMES = "mean", "var"
STEPS_PER_REPLAY = 8
"""At the full learning rate. A replayed batch costs about a third of a train step."""


class ReplaySchedule(NamedTuple):
    """The replayed steps of an epoch are `offset`, `offset + stride`, and so on. The default replays every step."""

    offset: Any = 0
    stride: Any = 1
    drift_scale: Any = 1.0
    """The mean number of updates that follow a case's step, over all cases divided by over the replayed cases."""

    def select_cases(self, order: Int[np.ndarray, "cases"], batch_size: int) -> Int[np.ndarray, "replayed"]:
        return order[np.arange(len(order)) // batch_size % self.stride == self.offset]


def plan_replay(case_count: int, batch_size: int, rate_fraction: float) -> ReplaySchedule:
    """Selects the middle step of each of the epoch's equal parts.

    `rate_fraction` is the epoch's learning rate over the initial one. Weights that drift less need fewer parts.
    """
    steps = np.arange(case_count) // batch_size
    step_count = int(steps[-1]) + 1
    stride = -(-step_count // max(1, int(step_count * min(rate_fraction, 1) / STEPS_PER_REPLAY)))
    schedule = ReplaySchedule((stride - 1) // 2, stride)
    lags = step_count - steps
    return schedule._replace(drift_scale=lags.mean() / schedule.select_cases(lags, batch_size).mean())


def _get_layer_shapes(batch_stats: Collection) -> dict[tuple[str, ...], tuple[int, ...]]:
    """Returns the shape of `var` by the path of each layer that has a `mean` and a `var`, in a fixed order."""
    leaves = flatten_dict(batch_stats)
    paths = sorted(path for path in leaves if path[-1] == "var" and (*path[:-1], "mean") in leaves)
    return {path[:-1]: leaves[path].shape for path in paths}


def count_channels(batch_stats: Collection) -> int:
    return sum(map(math.prod, _get_layer_shapes(batch_stats).values()))


def pack_moments(recorded: Collection, batch_stats: Collection) -> Moments:
    """Concatenates the `recorded` `BATCH_MOMENTS`, with zeros for a layer of `batch_stats` that recorded none."""
    leaves, shapes = flatten_dict(recorded), _get_layer_shapes(batch_stats)
    parts = [leaves.get((*layer, name), jnp.zeros(shapes[layer])) for name in NAMES for layer in shapes]
    return jnp.concatenate(parts, axis=None).reshape(2, -1) if parts else jnp.zeros((2, 0))


def unpack_moments(moments: Moments, recorded: Collection, batch_stats: Collection) -> Collection:
    """Returns `batch_stats` with `moments` in the layers that are in `recorded`."""
    chex.assert_shape(moments, (2, count_channels(batch_stats)))
    leaves, recorded_paths, start = flatten_dict(batch_stats), flatten_dict(recorded), 0
    for layer, shape in _get_layer_shapes(batch_stats).items():
        stop = start + math.prod(shape)
        for name, values in zip(NAMES, moments[:, start:stop], strict=True):
            if (*layer, name) in recorded_paths:
                leaves[*layer, name] = values.reshape(shape)
        start = stop
    return jax.tree.unflatten(jax.tree.structure(batch_stats), [leaves[path] for path in sorted(leaves)])


def correct_drift(epoch: Moments, before: Moments, after: Moments, drift_scale: Float[Array, ""]) -> Moments:
    """Shifts the `epoch` moments by the replayed batches' change from `before`, in their train steps, to `after`.

    Variances change by a factor, so that they stay positive. If `epoch` equals `before` and `drift_scale` is 1, the
    result is `after`.
    """
    chex.assert_shape([epoch, before, after], (2, epoch.shape[1]))
    mean = epoch[0] + drift_scale * (after[0] - before[0])
    variance = (epoch[1] + EPSILON) * ((after[1] + EPSILON) / (before[1] + EPSILON)) ** drift_scale - EPSILON
    return jnp.stack([mean, jnp.maximum(variance, 0)])
