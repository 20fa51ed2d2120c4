"""The CPU kernels as differentiable JAX operations, with the interface of `plain`."""

import dataclasses
import functools
import math
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from hitan_jax.kernels.cpu.backward import convolve_backward
from hitan_jax.kernels.cpu.compiler import LANES
from hitan_jax.kernels.cpu.ffi import launch
from hitan_jax.kernels.cpu.forward import convolve_forward
from hitan_jax.kernels.cpu.layout import Frames, Maps, arrange, concatenate, from_layout, strip_tops, to_layout
from hitan_jax.kernels.cpu.plan import Plan, make_plan, ring_vectors
from hitan_jax.kernels.cpu.products import BLOCK
from hitan_jax.kernels.cpu.pyramid import pyramid_backward, pyramid_forward
from hitan_jax.kernels.cpu.stem import BLOCK_SUMS, DIFFERENCES, TAPS, window_moments
from hitan_jax.kernels.cpu.winograd import POINTS, G
from hitan_jax.kernels.plain import PYRAMID_LEVELS, Affine, Convolved, pyramid_bins

__all__ = ["arrange", "concatenate", "convolve", "from_layout", "pyramid", "to_layout"]

_UNUSED = np.zeros(0, np.float32)


def _transformed(weights: Float[Array, "rows columns source target"]) -> Array:
    """G g along each row of the filters, as `[point, rows, source, target]`. Unlike a product, it fuses."""
    left, middle, right = (weights[None, :, column] * G[:, column, None, None, None] for column in range(3))
    return left + middle + right


def _sum_of_tasks(parts: Float[Array, "tasks ..."]) -> Array:
    """One fused loop, which is ten times quicker than XLA's reduction over a leading axis."""
    return functools.reduce(jnp.add, parts)


def _ends(maps: Maps | Frames) -> Float[np.ndarray, "lanes"]:
    return maps.height - strip_tops(maps.shape)


def _start(
    maps: Maps | Frames,
    affine: Array,
    valid: Array,
    outputs: int,
    first_layer: bool,
    pool: bool,
    keep: bool,
    forward: bool,
) -> tuple[Plan, int, tuple[Any, ...]]:
    """The plan, its number of tasks, and the inputs that both passes start with."""
    filters = maps.filters if isinstance(maps, Frames) else _UNUSED
    plan, tasks = make_plan(maps.shape, outputs, first_layer, isinstance(maps, Frames), pool, keep, forward)
    return plan, tasks, (maps.values, filters, affine, _ends(maps), valid)


def _forward(
    first_layer: bool, pool: bool, maps: Maps | Frames, affine: Array, weights: Array, valid: Array, keep: bool = True
) -> tuple[tuple[Array, Array], tuple[Any, ...]]:
    groups, *_, frames, strips = maps.shape
    outputs = weights.shape[-1]
    plan, tasks, inputs = _start(maps, affine, valid, outputs, first_layer, pool, keep, True)
    unpooled, pooled, moments = launch(
        convolve_forward,
        plan,
        (*inputs, _transformed(weights)),
        (
            (groups if keep else 0, plan.height, outputs, plan.width, frames, strips),
            (groups if pool else 0, plan.height // 2, outputs, plan.width // 2, frames, strips),
            (tasks, outputs, 2),
        ),
        tasks=tasks,
        scratch_vectors=ring_vectors(plan, 3, plan.inputs)
        + ring_vectors(plan, 1, outputs)
        + (plan.inputs + 1) * plan.width
        + 2 * outputs,
    )
    return (pooled if pool else unpooled, moments.sum(axis=0)), (maps, affine, weights, valid, unpooled)


def _backward(first_layer: bool, pool: bool, saved: tuple[Any, ...], gradients: tuple[Array, Array]) -> tuple[Any, ...]:
    maps, affine, weights, valid, unpooled = saved
    plan, tasks, inputs = _start(maps, affine, valid, weights.shape[-1], first_layer, pool, True, False)
    padded = -(-plan.inputs // BLOCK) * BLOCK
    flipped = _UNUSED if first_layer else _transformed(weights[::-1].swapaxes(2, 3))
    d_values, sums, d_weights = launch(
        convolve_backward,
        plan,
        (*inputs, flipped, unpooled, *gradients),
        (
            (0,) if first_layer or plan.stem else maps.shape,
            (tasks, 2 + TAPS * plan.stem, plan.inputs),
            (tasks, POINTS, plan.outputs, 3, padded),
        ),
        tasks=tasks,
        scratch_vectors=ring_vectors(plan, plan.chunk + 1, padded)
        + ring_vectors(plan, plan.chunk + 2, plan.outputs)
        + plan.inputs * (2 + TAPS + plan.width),
    )
    d_weights = jnp.tensordot(G.T, _sum_of_tasks(d_weights), 1)[..., : plan.inputs].transpose(2, 0, 3, 1)
    d_affine, d_filters = jnp.split(sums.sum(axis=0), [2])
    if plan.stem:
        d_maps = dataclasses.replace(maps, values=None, filters=d_filters.reshape(maps.filters.shape))
    else:
        d_maps = None if first_layer else Maps(d_values, maps.height)
    return d_maps, d_affine, d_weights, None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _convolve(
    first_layer: bool, pool: bool, maps: Maps | Frames, affine: Array, weights: Array, valid: Array
) -> tuple[Array, Array]:
    return _forward(first_layer, pool, maps, affine, weights, valid, keep=not pool)[0]


_convolve.defvjp(_forward, _backward)


def _stem(frames: Frames, weights: Float[Array, "3 3 1 outputs"], valid: Float[Array, "lanes"]) -> Convolved:
    """Leaves the convolution to the next layer. Its two sums follow from those of the frames' windows."""
    groups, rows, _, width, *lanes = frames.shape
    outputs = weights.shape[-1]
    chex.assert_is_divisible(outputs, BLOCK)
    [sums] = launch(
        window_moments,
        (rows, width),
        (frames.values, valid, _ends(frames)),
        [(groups, 3, 3, 4, 3)],
        tasks=groups,
        scratch_vectors=3 * frames.values.shape[2] + TAPS * BLOCK_SUMS,
    )
    sums = _sum_of_tasks(sums)
    # A pair of two different rows stands for its mirror image too.
    products = (sums[:, :, :3] * (2 - np.eye(3, dtype="f"))[..., None, None]).transpose(0, 2, 1, 3).reshape(TAPS, TAPS)
    on_differences = np.linalg.inv(np.kron(DIFFERENCES, DIFFERENCES)).T @ weights.reshape(TAPS, outputs)
    total = sums[:, 0, 3].ravel() @ on_differences
    squares = (products @ on_differences * on_differences).sum(axis=0)
    shape = groups, rows, outputs, width, *lanes
    return Convolved(Frames(frames.values, weights[:, :, 0].T, frames.height, shape), total, squares)


def convolve(
    maps: Maps | Frames,
    affine: Affine | None,
    weights: Float[Array, "3 3 inputs outputs"],
    valid: Float[Array, "frames"],
    pool: bool,
) -> Convolved:
    groups, rows, inputs, *_, strips = maps.shape
    valid = jnp.pad((valid > 0).astype(valid.dtype).repeat(strips), (0, -len(valid) * strips % LANES))
    chex.assert_shape(valid, (groups * LANES,))
    chex.assert_is_divisible(rows, 2 if pool and strips > 1 else 1)
    chex.assert_shape(weights, (3, 3, inputs, None))
    if isinstance(maps, Frames) and maps.filters is None:
        assert affine is None and not pool, "Arranged frames are neither normalised nor pooled at first"
        return _stem(maps, weights, valid)
    if affine is not None:
        chex.assert_shape(list(affine), (inputs,))
    scale_and_shift = jnp.stack(affine or (jnp.ones(inputs), jnp.zeros(inputs)))
    # The kernels take channels in whole blocks. Other counts cost a copy.
    outputs, spare = weights.shape[-1], 0 if affine is None else -inputs % BLOCK
    if spare:
        maps = Maps(jnp.pad(maps.values, [(0, spare if axis == 2 else 0) for axis in range(6)]), maps.height)
    scale_and_shift = jnp.pad(scale_and_shift, [(0, 0), (0, spare)])
    weights = jnp.pad(weights, [(0, 0), (0, 0), (0, spare), (0, -outputs % BLOCK)])
    values, moments = _convolve(affine is None, pool, maps, scale_and_shift, weights, valid)
    result = Maps(values[:, :, :outputs], maps.height // 2 if pool else maps.height)
    return Convolved(result, moments[:outputs, 0], moments[:outputs, 1])


def _pyramid_forward(shape: tuple[int, ...], height: int, values: Array) -> tuple[Array, Array]:
    groups, rows, channels, width, frames, strips = shape
    bins = np.array(pyramid_bins(height, width))
    in_lanes = (bins[:, :2, None] - strip_tops(shape)).astype(np.float32)
    options, first = [rows, channels, width, strips, len(bins), sum(PYRAMID_LEVELS)], 0
    for level in PYRAMID_LEVELS:
        for top in range(first, first + level):
            options += [*bins[top, 2:], top, first + level**2, level]
        first += level**2
    results = [(groups * frames, len(bins), channels)] * 2
    maxima, offsets = launch(
        pyramid_forward, options, (values, in_lanes), results, tasks=groups, scratch_vectors=3 * len(bins)
    )
    return maxima, offsets


def _pyramid_backward(shape: tuple[int, ...], height: int, offsets: Array, gradient: Array) -> tuple[Array]:
    options = math.prod(shape[1:]), offsets.size // shape[0]
    return (launch(pyramid_backward, options, (offsets, gradient), (shape,), tasks=shape[0])[0],)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _pyramid(shape: tuple[int, ...], height: int, values: Array) -> Array:
    return _pyramid_forward(shape, height, values)[0]


_pyramid.defvjp(_pyramid_forward, _pyramid_backward)


def pyramid(maps: Maps, frames: int) -> Float[Array, "frames bins channels"]:
    chex.assert_axis_dimension(maps.values, 0, -(-frames * maps.shape[-1] // LANES))
    return _pyramid(maps.shape, maps.height, maps.values)[:frames]
