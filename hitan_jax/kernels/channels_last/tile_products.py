"""The CPU kernels for Winograd's F(4×4, 3×3), which takes a quarter of the products of a 3×3 or 3×3×3 convolution.

At each of the 36 points of `tiles`, one matrix product sums over channels and time. Transformed filters are four times
as large as the filters, so they are made a block at a time and never leave the cache. A task is a part of the tiles and
a part of the outputs.
"""

from typing import Any, NamedTuple

from hitan_jax.kernels.channels_last.product import WIDE, multiply, pack
from hitan_jax.kernels.channels_last.tiles import (
    GRID,
    Group,
    Side,
    gather_output_tiles,
    spread_input_tiles,
    spread_output_tiles,
)
from hitan_jax.kernels.cpu.compiler import LANES, inlined, routine
from hitan_jax.kernels.cpu.native import floats, integers
from hitan_jax.kernels.cpu.vectors import Pointer, Vector, ahead, clear, load, skip, store
from hitan_jax.kernels.cpu.winograd import POINTS, G, load_points, store_points

TAPS = 9


class Tiling(NamedTuple):
    """The options. Two `Side`s follow them, and then four tables of offsets, each `table` long."""

    tiles: int
    group: int
    tile_parts: int
    output_parts: int
    line: int
    """The vectors from one tile's transformed inputs to the next's."""
    margin: int
    """The vectors of zeros before them, which pad them in time."""
    weights: int
    """In one filter at one point."""
    block: int
    """How many of those are transformed together."""
    filter_plane: int
    """The vectors from one of their taps or points to the next."""
    tap_stride: int
    column_stride: int
    table: int


_OPTIONS, _SIDE = len(Tiling._fields), len(Side._fields)


@inlined
def _side(o: Pointer) -> Side:
    return Side(o[0], o[1], o[2], o[3], o[4])


@inlined
def _set_up(buffers: Any, scratch: int) -> tuple[Tiling, Side, Side, tuple[Pointer, ...], tuple[Pointer, ...]]:
    """The options, the tables and the scratch memory.

    The tables hold the pixels and the weights among the inputs' points, a product's rows, and the weights in a filter.
    """
    o = integers(buffers[0])
    plan = Tiling(o[0], o[1], o[2], o[3], o[4], o[5], o[6], o[7], o[8], o[9], o[10], o[11])
    source, target, first = _side(skip(o, _OPTIONS)), _side(skip(o, _OPTIONS + _SIDE)), skip(o, _OPTIONS + 2 * _SIDE)
    tables = first, skip(first, plan.table), skip(first, 2 * plan.table), skip(first, 3 * plan.table)
    inputs = ahead(floats(scratch), GRID)
    outputs = ahead(inputs, GRID * source.plane)
    clear(inputs, GRID * source.plane * LANES if plan.margin else 0)
    return plan, source, target, tables, (floats(scratch), inputs, outputs, ahead(outputs, GRID * target.plane))


@inlined
def _share(plan: Tiling, target: Side, task: int) -> tuple[int, int, int, int]:
    """A task's first and last tile, and its first and last vector of outputs."""
    (part, piece), panels = divmod(task, plan.output_parts), -(-target.channels // WIDE)
    first, last = panels * piece // plan.output_parts, panels * (piece + 1) // plan.output_parts
    tiles = plan.tiles * part // plan.tile_parts, plan.tiles * (part + 1) // plan.tile_parts
    return tiles[0], tiles[1], first * WIDE, min(last * WIDE, target.channels)


@inlined
def _spread_inputs(
    plan: Tiling, source: Side, first: int, count: int, maps: Pointer, half_done: Pointer, points: Pointer
) -> None:
    group = Group(first, count, 0, source.channels + 0, plan.line + 0, source.channels + 0)
    spread_input_tiles(source, group, maps, half_done, ahead(points, plan.margin))


@inlined
def _spread_taps(g0: Vector, g1: Vector, g2: Vector) -> tuple[Vector, ...]:
    """G g."""
    near, far = (g0 + g2) * (-1 / 6), g0 * (1 / 24) + g2 * (1 / 6)
    return g0 * 0.25, near - g1 * (1 / 6), near + g1 * (1 / 6), far + g1 * (1 / 12), far - g1 * (1 / 12), g2


@inlined
def _gather_taps(m: tuple[Vector, ...]) -> tuple[Vector, ...]:
    """Gᵀ m."""
    near, far = (m[1] + m[2]) * (-1 / 6), m[3] + m[4]
    middle = (m[2] - m[1]) * (1 / 6) + (m[3] - m[4]) * (1 / 12)
    return near + m[0] * 0.25 + far * (1 / 24), middle, near + m[5] + far * (1 / 6)


@inlined
def _down(taps: Pointer, at: int, step: int, g: tuple[float, ...]) -> Vector:
    return g[0] * load(taps, at) + g[1] * load(taps, at + step) + g[2] * load(taps, at + 2 * step)


@routine
def _spread_filters(taps: Pointer, vectors: int, plane: int, row: int, points: Pointer) -> None:
    """From the panels of the nine taps to those of one row of points."""
    g, step = (G[row, 0], G[row, 1], G[row, 2]), 3 * plane
    for at in range(vectors):
        left, middle = _down(taps, at, step, g), _down(taps, at + plane, step, g)
        store_points(points, at, plane, _spread_taps(left, middle, _down(taps, at + 2 * plane, step, g)))


@routine
def _gather_filter(plan: Tiling, points: Pointer, half_done: Pointer, out: Pointer, adds: bool) -> None:
    """From the gradient of one vector of weights at all points, to that of its nine taps."""
    for column in range(POINTS):
        values = _gather_taps(load_points(points, column * plan.filter_plane, POINTS * plan.filter_plane))
        for row, value in enumerate(values):
            store(half_done, row * POINTS + column, value)
    for row in range(3):
        for column, value in enumerate(_gather_taps(load_points(half_done, row * POINTS, 1))):
            tap = skip(out, (3 * row + column) * plan.tap_stride)
            store(tap, 0, value + load(tap, 0) if adds else value)


def tiled_forward(buffers: Any, task: int, scratch: int) -> None:
    """(maps, filters) -> result."""
    plan, source, target, tables, (half_done, inputs, outputs, taps) = _set_up(buffers, scratch)
    pixels, weights, rows, in_filter = tables
    result, plane, span = floats(buffers[3]), plan.filter_plane + 0, min(WIDE, target.channels)
    (start, last, first_vector, last_vector), panels = _share(plan, target, task), ahead(taps, TAPS * plane)
    for first in range(start, last, plan.group):
        count = min(plan.group, last - first)
        _spread_inputs(plan, source, first, count, floats(buffers[1]), half_done, inputs)
        for vector in range(first_vector, last_vector, WIDE):
            width = min(WIDE, last_vector - vector)
            group = Group(first, count, vector, width, target.frames * span, span)
            for done in range(0, plan.weights, plan.block):
                terms, offsets = min(plan.block, plan.weights - done), (pixels, skip(weights, done), rows)
                for tap in range(TAPS):
                    filters = skip(floats(buffers[2]), tap * plan.tap_stride + vector * LANES * plan.column_stride)
                    pack(filters, skip(in_filter, done), terms, plan.column_stride + 0, ahead(taps, tap * plane), width)
                for point in range(GRID):
                    if point % POINTS == 0:
                        _spread_filters(taps, terms * width, plane, point // POINTS, panels)
                    panel = ahead(panels, point % POINTS * plane)
                    arrays = ahead(inputs, point * source.plane), panel, ahead(outputs, point * target.plane)
                    multiply(arrays, offsets, (count * target.frames, terms, done, 0), width)
            gather_output_tiles(target, group, outputs, half_done, result)


def tiled_weight_gradient(buffers: Any, task: int, scratch: int) -> None:
    """(maps, gradient of the result) -> the filters' gradient over each part of the tiles."""
    plan, source, target, tables, (half_done, inputs, outputs, d_points) = _set_up(buffers, scratch)
    pixels, weights, rows, in_filter = tables
    gradient, span = floats(buffers[2]), min(WIDE, target.channels)
    d_filters = ahead(floats(buffers[3]), task // plan.output_parts * TAPS * plan.weights * target.channels)
    start, last, first_vector, last_vector = _share(plan, target, task)
    for first in range(start, last, plan.group):
        count = min(plan.group, last - first)
        _spread_inputs(plan, source, first, count, floats(buffers[1]), half_done, inputs)
        for vector in range(first_vector, last_vector, WIDE):
            width = min(WIDE, last_vector - vector)
            group = Group(first, count, vector, width, target.frames * width, width)
            spread_output_tiles(target, group, gradient, half_done, outputs)
            for done in range(0, plan.weights, plan.block):
                block, offsets = min(plan.block, plan.weights - done), (skip(weights, done), pixels, rows)
                for point in range(GRID):
                    panel = ahead(outputs, point * target.plane)
                    arrays = ahead(inputs, point * source.plane), panel, ahead(d_points, point * plan.filter_plane)
                    multiply(arrays, offsets, (block, count * target.frames, 0, 0), width)
                for weight in range(block):
                    for part in range(width):
                        out = ahead(skip(d_filters, in_filter[done + weight]), vector + part)
                        _gather_filter(plan, ahead(d_points, weight * span + part), half_done, out, first > start)
