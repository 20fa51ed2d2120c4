"""How time enters the descriptors with `use_time`. None of this is in the paper."""

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from hitan_jax.model.attention import Descriptors
from hitan_jax.model.descriptors import Clips, starting_at_zero
from hitan_jax.model.layers import Linear

Times = Float[Array, "batch time"]
"""Seconds since the contrast arrived."""

PHASES, PHASE_STEP = 8, 0.75
"""Phase k lies at sinh(0.75 k) seconds: 0, 0.8, 2, 5, 10, 21, 45 and 95. Wash-in is quick, and wash-out slow."""
ZONE_EDGES = (0.6, 0.95)
"""In half-widths of the crop. At γ = 1.2 they part the nodule's centre, its rim and the gland around it."""
GREY_UNIT = 10 / 255
MOMENTUM, LEAST_VARIANCE = 0.95, 0.01
CHANGE_GAIN, CURVE_GAIN = 10.0, 2.0
"""Two layers start at zero, and the paper's schedule leaves them few steps in which to grow."""


def nearness(times: Times) -> Float[Array, "batch time phases"]:
    """The logarithm of a bell around each phase."""
    chex.assert_rank(times, 2)
    return -jnp.square(jnp.arcsinh(times)[..., None] / PHASE_STEP - jnp.arange(PHASES)[None, None])


def zone_weights(height: int, width: int) -> Float[np.ndarray, "pixels zones"]:
    """Each column averages a ring. Flips and quarter turns leave the rings as they are."""
    rows, columns = ((2 * np.arange(length) + 1) / length - 1 for length in (height, width))
    members = np.eye(len(ZONE_EDGES) + 1)[np.digitize(np.hypot(rows[:, None], columns), ZONE_EDGES).ravel()]
    return members / members.sum(axis=0)


def curve_shapes(clips: Clips, times: Times) -> Float[Array, "batch 37"]:
    """The zones' time-intensity curves: their steps from phase to phase, and their height over the outermost zone's.

    The backbone keeps maxima of speckle, which blur such small differences of brightness. Being differences, these do
    not depend on the scanner's gain.
    """
    chex.assert_shape(clips, (*times.shape, None, None))
    batch, time, height, width = clips.shape
    zones = jnp.asarray(zone_weights(height, width) / GREY_UNIT, clips.dtype)
    # Rounded to TensorFloat-32, the differences would drown.
    greys = jnp.matmul(clips.reshape(batch, time, -1), zones, precision="highest")
    curves = jnp.einsum("btp,btz->bpz", nn.softmax(nearness(times), axis=1), greys, precision="highest")
    parts = jnp.diff(curves, axis=1), curves[..., :-1] - curves[..., -1:]
    return jnp.concatenate([part.reshape(batch, -1) for part in parts], axis=1)


class RunningStandardiser(nn.Module):
    """Unlike BatchNorm it uses the running statistics in training too, since ten cases' own would be noisy."""

    batch_axis: str | None

    @nn.compact
    def __call__(
        self, values: Float[Array, "batch features"], valid: Bool[Array, "batch"], train: bool
    ) -> Float[Array, "batch features"]:
        chex.assert_shape(values, (len(valid), None))
        mean = self.variable("batch_stats", "mean", jnp.zeros, values.shape[1:])
        variance = self.variable("batch_stats", "var", jnp.ones, values.shape[1:])
        if train:
            errors = jnp.where(valid[:, None], values - mean.value[None], 0)
            sums = errors.sum(axis=0), jnp.square(errors).sum(axis=0), valid.sum()
            total, squares, count = jax.lax.psum(sums, self.batch_axis) if self.batch_axis else sums
            count = jnp.maximum(count, 1)
            mean.value += (1 - MOMENTUM) * total / count
            variance.value += (1 - MOMENTUM) * (squares / count - variance.value)
        return (values - mean.value[None]) * jax.lax.rsqrt(variance.value + LEAST_VARIANCE)[None]


class Timing(nn.Module):
    batch_axis: str | None

    @nn.compact
    def __call__(
        self, descriptors: Descriptors, times: Times, clips: Clips | None, valid: Bool[Array, "batch"], train: bool
    ) -> Descriptors:
        """`clips` is None where the network has an encoder's features, and so no brightness to follow."""
        chex.assert_shape(times, descriptors.shape[:2])
        width, phases = descriptors.shape[-1], nn.softmax(nearness(times))
        # A sum alone would cancel in the mean over frames. The product tells how the look changes from phase to phase.
        change = descriptors - descriptors.mean(axis=1, keepdims=True)
        descriptors += Linear(width, use_bias=False, name="code")(phases)
        descriptors += starting_at_zero(width, "change")(CHANGE_GAIN * phases) * change
        if clips is None:
            return descriptors
        shapes = RunningStandardiser(self.batch_axis, name="standardiser")(curve_shapes(clips, times), valid, train)
        return descriptors + starting_at_zero(width, "curves")(CURVE_GAIN * shapes)[:, None]
