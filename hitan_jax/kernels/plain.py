"""The backbone's two operations in plain JAX: the specification of the CPU kernels and of `packed`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

Maps = Float[Array, "frames height width channels"]

PYRAMID_LEVELS = (4, 2, 1)


class Affine(NamedTuple):
    """A BatchNorm, reduced to what it does to each channel."""

    scale: Float[Array, "channels"]
    shift: Float[Array, "channels"]


class Convolved(NamedTuple):
    maps: Any
    """In the layout of the module that made them."""
    total: Float[Array, "channels"]
    squares: Float[Array, "channels"]


def arrange(frames: Float[Array, "frames height width"]) -> Maps:
    """Lays out grey frames, which get no gradient, for two or more `convolve`s of which the first does not pool."""
    chex.assert_rank(frames, 3)
    return jax.lax.stop_gradient(frames[..., None])


def to_layout(maps: Float[Array, "frames height width channels"], pools: int) -> Maps:
    """`arrange` for any channels, with a gradient. The maps will be pooled at most `pools` times in that layout."""
    chex.assert_rank(maps, 4)
    return maps


def from_layout(maps: Maps, frames: int) -> Float[Array, "frames height width channels"]:
    """The inverse of `to_layout`."""
    chex.assert_shape(maps, (frames, None, None, None))
    return maps


def concatenate(pieces: Sequence[Maps]) -> Maps:
    """Joins the pieces' channels."""
    return jnp.concatenate(pieces, axis=-1)


def _conv(maps: Maps, weights: Float[Array, "height width inputs outputs"]) -> Maps:
    layout = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(maps, weights, (1, 1), ((1, 1), (1, 1)), dimension_numbers=layout)


def _conv_backward(saved: tuple[Maps, Array], gradient: Maps) -> tuple[Maps, Array]:
    """Inside a loop, XLA's CPU back end is quick in one layout only, and about 20 times slower in autodiff's.

    So both gradients are written in that layout, behind barriers that keep the transposes from being folded back in.
    """
    maps, weights = saved
    flipped, by_channel, as_filter = jax.lax.optimization_barrier(
        (weights[::-1, ::-1].swapaxes(2, 3), maps.swapaxes(0, 3), gradient.transpose(1, 2, 0, 3))
    )
    return _conv(gradient, flipped), jax.lax.optimization_barrier(_conv(by_channel, as_filter)).transpose(1, 2, 0, 3)


_conv_on_cpu = jax.custom_vjp(_conv)
_conv_on_cpu.defvjp(lambda *operands: (_conv(*operands), operands), _conv_backward)


def correlate(maps: Maps, weights: Float[Array, "3 3 inputs outputs"]) -> Maps:
    chex.assert_shape(weights, (3, 3, maps.shape[-1], None))
    return (_conv_on_cpu if jax.default_backend() == "cpu" else _conv)(maps, weights)


def rectify(maps: Maps, affine: Affine) -> Maps:
    chex.assert_shape(list(affine), maps.shape[-1:])
    return jax.nn.relu(maps * affine.scale[None, None, None] + affine.shift[None, None, None]).astype(maps.dtype)


def convolve(
    maps: Maps,
    affine: Affine | None,
    weights: Float[Array, "3 3 inputs outputs"],
    valid: Float[Array, "frames"],
    pool: bool,
) -> Convolved:
    """Applies the previous layer's BatchNorm and ReLU, convolves, and optionally max-pools by 2×2.

    Also returns each channel's sum and sum of squares before pooling, over the frames where `valid` is 1, in float32.
    Without `affine` the maps are the frames themselves, which get no gradient.
    """
    chex.assert_shape(maps, (len(valid), None, None, weights.shape[2]))
    maps = jax.lax.stop_gradient(maps) if affine is None else rectify(maps, affine)
    raw = correlate(maps, weights.astype(maps.dtype))
    counted = jnp.where(valid[:, None, None, None] > 0, raw.astype(valid.dtype), 0)
    # Summing within each frame first keeps float32's rounding small.
    total, squares = (values.sum(axis=(1, 2)).sum(axis=0) for values in (counted, counted**2))
    return Convolved(max_pool(raw) if pool else raw, total, squares)


def max_pool(maps: Maps) -> Maps:
    """A tie goes to the first pixel, as in PyTorch. This has a far quicker gradient than `reduce_window`."""
    frames, height, width, channels = maps.shape
    windows = maps[:, : height // 2 * 2, : width // 2 * 2].reshape(frames, height // 2, 2, width // 2, 2, channels)
    return first_maximum(windows, (2, 4))


def first_maximum(values: Array, axes: tuple[int, int]) -> Array:
    """The maximum over rows and columns, whose gradient goes to the first place that holds it."""
    rows, columns = (jax.lax.broadcasted_iota(jnp.int32, values.shape, axis) for axis in axes)
    order = rows * values.shape[axes[1]] + columns
    largest = jax.lax.stop_gradient(values).max(axis=axes, keepdims=True)
    first = jnp.where(values < largest, jnp.iinfo(jnp.int32).max, order).min(axis=axes, keepdims=True)
    return jnp.where(order == first, values, 0).sum(axis=axes)


def bin_edges(length: int, level: int) -> list[tuple[int, int]]:
    """PyTorch's adaptive bins, which overlap where `level` does not divide `length`."""
    return [(index * length // level, -(-(index + 1) * length // level)) for index in range(level)]


def pyramid_bins(height: int, width: int) -> list[tuple[int, int, int, int]]:
    """Each bin's top, bottom, left and right: level by level, then row by row."""
    return [
        (*rows, *columns) for n in PYRAMID_LEVELS for rows in bin_edges(height, n) for columns in bin_edges(width, n)
    ]


def pyramid(maps: Maps, frames: int) -> Float[Array, "frames bins channels"]:
    """The maximum in each bin of the spatial pyramid."""
    chex.assert_shape(maps, (frames, None, None, None))
    _, height, width, channels = maps.shape
    if height % max(PYRAMID_LEVELS) == width % max(PYRAMID_LEVELS) == 0:  # equal bins: one reduction per level
        grids = (maps.reshape(frames, n, height // n, n, width // n, channels) for n in PYRAMID_LEVELS)
        return jnp.concatenate([first_maximum(grid, (2, 4)).reshape(frames, -1, channels) for grid in grids], axis=1)
    bins = pyramid_bins(height, width)
    return jnp.stack([first_maximum(maps[:, a:b, c:d], (1, 2)) for a, b, c, d in bins], axis=1)
