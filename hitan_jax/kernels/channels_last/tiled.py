"""A 3×3 or 3×3×3 convolution of stride 1 as a differentiable JAX operation on the kernels of `tile_products`."""

import functools
import math
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from hitan_jax.kernels.channels_last import product
from hitan_jax.kernels.channels_last.plain import Window
from hitan_jax.kernels.channels_last.plans import TASKS, partial_sums, whole_vectors
from hitan_jax.kernels.channels_last.product import WIDE
from hitan_jax.kernels.channels_last.tile_products import TAPS, Tiling, tiled_forward, tiled_weight_gradient
from hitan_jax.kernels.channels_last.tiles import GRID, Side
from hitan_jax.kernels.cpu.compiler import LANES
from hitan_jax.kernels.cpu.ffi import launch
from hitan_jax.kernels.cpu.winograd import POINTS, TILE

Clips = Float[Array, "batch time height width channels"]
Filters = Float[Array, "taps 3 3 inputs outputs"]

GROUP_BYTES = 400_000
"""A group's transformed inputs and outputs should stay in the second-level cache."""
LEAST_ROWS = 64
"""Yet with fewer rows in a product, transforming its filters takes too much of the time. Twice as many are best."""
LEAST_COLUMNS = 128
"""The same for a task's outputs, and transforming its inputs."""
FILTER_BLOCK, GRADIENT_BLOCK = 128, 32
"""The weights of a filter, and of its gradient, that are transformed together."""
FILTER_ROWS = 6
"""Transforming the filters takes as long as a product of this many rows."""


def suits(maps: tuple[int, ...], weights: tuple[int, ...], window: Window) -> bool:
    """Whether it applies, and saves a third of the work. Few inputs, or maps smaller than a tile, save too little."""
    fits = window.size[-2:] == (3, 3) and set(window.stride) == {1} and math.prod(window.size[:-2]) in (1, 3)
    same_size = window.places(maps[1:-1]) == maps[1:-1]
    rows = math.prod(maps[:-3]) * _tiles(*maps[-3:-1]) + FILTER_ROWS
    return fits and same_size and weights[-2] >= 4 and 3 * GRID * rows <= 2 * TAPS * math.prod(maps[:-1])


def _tiles(height: int, width: int) -> int:
    return -(-height // TILE) * -(-width // TILE)


def _power_of_two(most: int) -> int:
    """Tasks are few and long, so their number should divide among the cores."""
    return 1 << max(1, most).bit_length() - 1


def _cut(tiles: int, frames: int, outputs: int, most_parts: int, tile_vectors: int) -> tuple[int, int, int]:
    """The tiles in a group, and into how many parts the tiles, and the vectors of `outputs`, are cut."""
    least = -(-LEAST_ROWS // frames)
    tile_parts = _power_of_two(min(most_parts, tiles // least))
    worthwhile = max(outputs * LANES // LEAST_COLUMNS, 2 // tile_parts)
    output_parts = _power_of_two(min(TASKS // tile_parts, worthwhile, -(-outputs // WIDE)))
    per_task, most = -(-tiles // tile_parts), max(GROUP_BYTES // (4 * LANES * GRID * tile_vectors), 2 * least)
    return -(-per_task // -(-per_task // most)), tile_parts, output_parts  # groups of equal size


def _launch(kernel: Any, clips: Clips, other: Array, filters: tuple[int, ...], backwards: bool = False) -> Array:
    """`filters` is their shape, in whole vectors of outputs. `backwards` reads them flipped, from outputs to inputs."""
    (batch, frames, height, width, inputs), taps, is_gradient = clips.shape, filters[0], kernel is tiled_weight_gradient
    if inputs % LANES:  # frames then fill the vectors together
        clips = whole_vectors(jnp.moveaxis(clips, 1, 3).reshape(batch, 1, height, width, -1))
    outputs, weights, tap = filters[3 if backwards else 4] // LANES, taps * inputs, math.prod(filters[3:])
    tiles, span, margin = batch * _tiles(height, width), min(WIDE, outputs), -(-(taps // 2) * inputs // LANES)
    line = clips.shape[1] * clips.shape[-1] // LANES + 2 * margin | 1  # odd distances use all sets of a cache
    most_parts = partial_sums(math.prod(filters)) if is_gradient else TASKS
    group, *parts = _cut(tiles, frames, outputs, most_parts, line + frames * span)
    block = min(weights, GRADIENT_BLOCK if is_gradient else FILTER_BLOCK)
    filter_plane, output_plane = ((rows + product.TILE) * span | 1 for rows in (block, group * frames))

    (tile, frame), (time, channel) = np.divmod(np.arange(group * frames), frames), np.divmod(np.arange(weights), inputs)
    pixels = (tile * line + margin) * LANES + (frame - taps // 2) * inputs
    in_filter = (TAPS * (taps - time) - 1) * tap + channel if backwards else TAPS * time * tap + channel * filters[4]
    table = max(len(pixels), weights) + 2 * product.TILE
    tables = pixels, np.arange(weights), np.arange(table) * span * LANES, in_filter
    strides = (-tap, filters[4]) if backwards else (tap, 1)

    plan = Tiling(tiles, group, parts[0], parts[1], line, margin, weights, block, filter_plane, *strides, table)
    source = Side(height, width, clips.shape[1], clips.shape[-1] // LANES, group * line | 1)
    target = Side(height, width, frames, outputs, output_plane)
    options = [*plan, *source, *target, *np.concatenate([np.resize(each, table) for each in tables])]
    shape = (plan.tile_parts, *filters) if is_gradient else (batch, frames, height, width, outputs * LANES)
    scratch = GRID * (1 + source.plane + target.plane) + (GRID if is_gradient else TAPS + POINTS) * filter_plane
    return launch(kernel, options, (clips, other), [shape], tasks=math.prod(parts), scratch_vectors=scratch)[0]


def _correlate(clips: Clips, weights: Filters) -> Clips:
    chex.assert_shape(weights, (None, 3, 3, clips.shape[-1], None))
    filters = whole_vectors(weights)
    return _launch(tiled_forward, clips, filters, filters.shape)[..., : weights.shape[-1]]


def _backward(saved: tuple[Clips, Filters], gradient: Clips) -> tuple[Clips, Filters]:
    (clips, weights), wide = saved, whole_vectors(gradient)
    parts = _launch(tiled_weight_gradient, clips, wide, (*weights.shape[:-1], wide.shape[-1]))
    filters = whole_vectors(whole_vectors(weights), axis=-2)
    d_clips = _launch(tiled_forward, wide, filters, filters.shape, backwards=True)
    return d_clips[..., : clips.shape[-1]], functools.reduce(jnp.add, parts)[..., : weights.shape[-1]]


correlate = jax.custom_vjp(_correlate)
correlate.defvjp(lambda *operands: (_correlate(*operands), operands), _backward)
