"""PyTorch's BatchNorm, from the sums that a layer's operation took to the scale and shift that apply it."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from hitan_jax.kernels.plain import Affine

MOMENTUM, EPSILON = 0.9, 1e-5
BATCH_MOMENTS = "batch_moments"
"""A Flax collection. If it is mutable in training, it receives each layer's `mean` and `var` of the batch."""


class Sums(NamedTuple):
    """Over this device's valid cases."""

    total: Float[Array, "channels"]
    squares: Float[Array, "channels"]
    pixels: Float[Array, ""]


def batch_norm(layer: nn.Module, gain: Float[Array, "channels"], sums: Sums | None, batch_axis: str | None) -> Affine:
    """Gives `layer` a bias and running statistics. In training `sums` update these, and are used in their place."""
    chex.assert_rank(gain, 1)
    bias = layer.param("bias", nn.initializers.zeros, gain.shape)
    running_mean = layer.variable("batch_stats", "mean", jnp.zeros, gain.shape)
    running_variance = layer.variable("batch_stats", "var", jnp.ones, gain.shape)
    mean, variance = running_mean.value, running_variance.value
    if sums is not None:
        chex.assert_equal_shape([gain, sums.total, sums.squares])
        total, squares, count = jax.lax.psum(sums, batch_axis) if batch_axis else sums
        count = jnp.maximum(count, 1)
        mean = total / count
        variance = jnp.maximum(squares / count - mean**2, 0)
        unbiased = variance * count / jnp.maximum(count - 1, 1)
        running_mean.value = MOMENTUM * running_mean.value + (1 - MOMENTUM) * mean
        running_variance.value = MOMENTUM * running_variance.value + (1 - MOMENTUM) * unbiased
        _record_moments(layer, {"mean": mean, "var": unbiased})
    scale = gain * jax.lax.rsqrt(variance + EPSILON)
    return Affine(scale, bias - mean * scale)


def record_flax_moments(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    """A Flax method interceptor through which an added model's `nn.BatchNorm` fills `BATCH_MOMENTS` too."""
    layer = context.module
    if (
        isinstance(layer, nn.BatchNorm)
        and context.method_name == "__call__"
        and layer.is_mutable_collection(BATCH_MOMENTS)
    ):
        inputs = inspect.signature(context.orig_method).bind(*args, **kwargs).arguments
        if not nn.merge_param("use_running_average", layer.use_running_average, inputs.get("use_running_average")):
            # Without momentum, the updated running statistics are the batch's.
            _, updated = layer.clone(momentum=0.0).apply(layer.variables, *args, **kwargs, mutable=["batch_stats"])
            _record_moments(layer, updated["batch_stats"])
    return method(*args, **kwargs)


def _record_moments(layer: nn.Module, moments: dict[str, Array]) -> None:
    if layer.is_mutable_collection(BATCH_MOMENTS) and not layer.is_initializing():
        for name, value in moments.items():
            layer.put_variable(BATCH_MOMENTS, name, value)
