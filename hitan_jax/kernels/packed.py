"""`plain` as a GPU wants it: neighbouring columns are packed into channels, since 8 or 16 starve its tensor cores.

All of a layer's arithmetic is done in the packed shape. Unpacking and the next layer's packing then cancel, even under
`vmap`, which puts the folds between the packs and their channels.
"""

import functools
import math

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from hitan_jax.kernels import plain
from hitan_jax.kernels.plain import (
    PYRAMID_LEVELS,
    Affine,
    Convolved,
    Maps,
    arrange,
    concatenate,
    from_layout,
    to_layout,
)

__all__ = ["arrange", "concatenate", "convolve", "from_layout", "pyramid", "to_layout"]

Packs = Float[Array, "frames height packs pack*channels"]

_WANTED_CHANNELS = 64


def _pack(width: int, channels: int) -> int:
    """How many columns share a pack. In a row of under three packs, XLA would not recognise the filter's gradient."""
    return next((n for n in (8, 4, 2) if width % n == 0 and width >= 3 * n and n * channels <= _WANTED_CHANNELS), 1)


def convolve(
    maps: Maps,
    affine: Affine | None,
    weights: Float[Array, "3 3 inputs outputs"],
    valid: Float[Array, "frames"],
    pool: bool,
) -> Convolved:
    frames, height, width, inputs = maps.shape
    chex.assert_shape(weights, (3, 3, inputs, None))
    chex.assert_shape(valid, (frames,))
    outputs = weights.shape[-1]
    pack = _pack(width, max(inputs, outputs))
    packs = maps.reshape(frames, height, -1, pack * inputs)
    if affine is None:
        packs = jax.lax.stop_gradient(packs)
    else:
        packs = _rectify(packs, Affine(*(jnp.tile(each, pack) for each in affine)))
    raw = _correlate(packs, _banded(weights, pack).astype(maps.dtype))
    exact = raw.astype(valid.dtype)
    sums = [jnp.where(valid[:, None] > 0, each.sum(axis=(1, 2)), 0).sum(axis=0) for each in (exact, exact * exact)]
    # The barrier keeps XLA from merging the sums over frames and over columns into one slow, strided reduction.
    total, squares = (each.reshape(pack, outputs).sum(axis=0) for each in jax.lax.optimization_barrier(sums))
    if not pool:
        return Convolved(raw.reshape(frames, height, width, outputs), total, squares)
    if pack % 2:
        return Convolved(plain.max_pool(raw.reshape(frames, height, width, outputs)), total, squares)
    windows = raw[:, : height // 2 * 2].reshape(frames, height // 2, 2, width // pack, pack // 2, 2, outputs)
    return Convolved(_maximum(windows, (2, 5)).reshape(frames, height // 2, width // 2, outputs), total, squares)


def _banded(weights: Float[Array, "3 3 inputs outputs"], pack: int) -> Float[Array, "3 3 pack*inputs pack*outputs"]:
    """The same filter, between packs. It is built by masking, since the gradient of indexing is a slow scatter."""
    side, source, _, target, _, tap = np.ogrid[-1:2, :pack, :1, :pack, :1, -1:2]
    joins = side * pack + source - target == tap
    taps = weights.transpose(0, 2, 3, 1)[:, None, None, :, None]
    return jnp.where(joins[None], taps, 0).sum(axis=-1).reshape(3, 3, pack * weights.shape[2], -1)


def _correlate(packs: Packs, weights: Float[Array, "3 3 inputs outputs"]) -> Packs:
    """Pads to as many inputs as outputs. Otherwise cuDNN copies each fold's maps out, and takes them one by one."""
    inputs, outputs = weights.shape[2:]
    more_inputs, more_outputs = (0, max(0, outputs - inputs)), (0, max(0, inputs - outputs))
    square = jnp.pad(weights, [(0, 0), (0, 0), more_inputs, more_outputs])
    return plain.correlate(jnp.pad(packs, [(0, 0), (0, 0), (0, 0), more_inputs]), square)[..., :outputs]


def _rectify_backward(saved: tuple[Packs, Affine], gradient: Packs) -> tuple[Packs, Affine]:
    """Two passes read the packs anyway. Each gets a copy of `affine`, or XLA would store ReLU's mask in a third."""
    packs, affine = saved
    one, other, packs, gradient = jax.lax.optimization_barrier((affine, affine, packs, gradient))
    return jax.vjp(plain.rectify, packs, one)[1](gradient)[0], jax.vjp(plain.rectify, packs, other)[1](gradient)[1]


_rectify = jax.custom_vjp(plain.rectify)
_rectify.defvjp(lambda *operands: (plain.rectify(*operands), operands), _rectify_backward)


def _order(values: Array, axes: tuple[int, ...]) -> Array:
    """Numbers the places along `axes`, row by row."""
    kind = jnp.int8 if math.prod(values.shape[axis] for axis in axes) < 128 else jnp.int32
    order = jnp.zeros(values.shape, kind)
    for axis in axes:
        order = order * values.shape[axis] + jax.lax.broadcasted_iota(kind, values.shape, axis)
    return order


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _maximum(values: Array, axes: tuple[int, ...]) -> Array:
    """`plain.first_maximum`, in one reduction rather than three.

    Comparing four slices would also pool, but JAX 0.10's CPU back end then overwrites the maps while it reads them.
    """
    return values.max(axis=axes)


@_maximum.defjvp
def _maximum_tangent(axes: tuple[int, ...], primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    def better(one: tuple[Array, Array], other: tuple[Array, Array]) -> tuple[Array, Array]:
        stays = (one[0] > other[0]) | ((one[0] == other[0]) & (one[1] < other[1]))
        return jnp.maximum(one[0], other[0]), jnp.where(stays, one[1], other[1])

    values, order = primals[0], _order(primals[0], axes)
    worst = np.array(-np.inf, values.dtype), np.array(np.iinfo(order.dtype).max, order.dtype)
    largest, first = jax.lax.reduce((values, order), worst, better, axes)
    return largest, jnp.where(order == jnp.expand_dims(first, axes), tangents[0], 0).sum(axis=axes)


def pyramid(maps: Maps, frames: int) -> Float[Array, "frames bins channels"]:
    chex.assert_shape(maps, (frames, None, None, None))
    _, height, width, channels = maps.shape
    pack = _pack(width, channels)
    if height % max(PYRAMID_LEVELS) or width // pack % max(PYRAMID_LEVELS):
        return plain.pyramid(maps, frames)
    grids = (maps.reshape(frames, n, height // n, n, width // pack // n, pack, channels) for n in PYRAMID_LEVELS)
    return jnp.concatenate([_maximum(grid, (2, 4, 5)).reshape(frames, -1, channels) for grid in grids], axis=1)
