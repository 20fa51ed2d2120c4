"""The fused convolution's forward kernel. `plain.convolve` defines what it computes.

A task streams its rows through rings that stay in the core's own cache.
"""

from typing import Any

from hitan_jax.kernels.cpu.compiler import LANES, inlined, routine
from hitan_jax.kernels.cpu.native import floats
from hitan_jax.kernels.cpu.plan import Plan, Ring, band_of, finish_border, is_read, new_ring, read_plan
from hitan_jax.kernels.cpu.products import convolve_row
from hitan_jax.kernels.cpu.source import read_source, spread_input_row, stored_row, stretch
from hitan_jax.kernels.cpu.vectors import (
    Pointer,
    Vector,
    ahead,
    clear,
    if_greater,
    load,
    maximum,
    skip,
    store,
    sum_lanes,
    zeros,
)
from hitan_jax.kernels.cpu.winograd import (
    TILE,
    gather_outputs,
    load_points,
)


@inlined
def _store_within(line: Pointer, column: int, width: int, value: Vector) -> Vector:
    """Stores `value` and returns it, or returns zero past the end of the line."""
    if column >= width:
        return zeros(1)
    store(line, column, value)
    return value


@inlined
def _pool_into(line: Pointer, column: int, width: int, value: Vector, lower_row: bool) -> None:
    if column < width:
        store(line, column, maximum(load(line, column), value) if lower_row else value)


@routine
def _gather_output_row(
    plan: Plan, products: Ring, row: int, left: int, ends: Vector, out: Pointer, pooled: Pointer, moments: Pointer
) -> None:
    """Turns one row's products into outputs, pools them, and adds to each lane's two sums up to its end."""
    width, half = plan.width, plan.width // 2
    pooling = plan.pool and row // 2 < plan.height // 2
    for channel in range(plan.outputs):
        line, pooled_line = ahead(out, channel * width * plan.keep_unpooled), ahead(pooled, channel * half)
        total = squares = zeros(1)
        for tile in range(products.tiles):
            at = left + TILE * tile
            y = gather_outputs(load_points(products.start, channel * products.line + tile, products.plane))
            y0, y1 = _store_within(line, at, width, y[0]), _store_within(line, at + 1, width, y[1])
            y2, y3 = _store_within(line, at + 2, width, y[2]), _store_within(line, at + 3, width, y[3])
            total += (y0 + y1) + (y2 + y3)
            squares += (y0 * y0 + y1 * y1) + (y2 * y2 + y3 * y3)
            if pooling:
                _pool_into(pooled_line, at // 2, half, maximum(y0, y1), row % 2 == 1)
                _pool_into(pooled_line, at // 2 + 1, half, maximum(y2, y3), row % 2 == 1)
        store(moments, 2 * channel, load(moments, 2 * channel) + if_greater(ends, row, total, 0))
        store(moments, 2 * channel + 1, load(moments, 2 * channel + 1) + if_greater(ends, row, squares, 0))


def convolve_forward(buffers: Any, task: int, scratch: int) -> None:
    """(maps, the stem's filters, [scale, shift], ends, valid, weights) -> (unpooled, pooled, moments).

    The last is each task's `[channel, (sum, sum of squares)]`.
    """
    plan = read_plan(buffers[0])
    group, first, last = band_of(plan, task)
    output_row, pooled_row = plan.outputs * plan.width, plan.outputs * (plan.width // 2)
    source, free = read_source(plan, buffers, group, scratch)
    counted, weights = source.ends * load(floats(buffers[5]), group), floats(buffers[6])
    unpooled = ahead(floats(buffers[7]), group * plan.height * output_row)
    pooled = ahead(floats(buffers[8]), group * (plan.height // 2) * pooled_row)

    moments, discarded = free, ahead(free, 2 * plan.outputs)
    clear(moments, 2 * plan.outputs * LANES)
    for left in range(0, plan.width, TILE * plan.tiles):
        tiles = max(2, min(plan.tiles, -((left - plan.width) // TILE)))
        inputs, free = new_ring(plan, ahead(discarded, plan.width), 3, plan.inputs, tiles)
        products, free = new_ring(plan, free, 1, plan.outputs, tiles)
        for row in range(first - 2, last):
            if is_read(plan, row + 1):
                spread_input_row(plan, source, row + 1, left, inputs)
            finish_border(plan, inputs, row + 1)
            if row >= first:
                out = stretch(unpooled, row, output_row) if plan.keep_unpooled else (discarded, plan.width + 0)
                pooled_out = stretch(pooled, row // 2, pooled_row * plan.pool)
                soon = stored_row(plan, source, row + 2), pooled_out, out if plan.keep_unpooled else pooled_out
                convolve_row(inputs, row, weights, products, soon)
                _gather_output_row(plan, products, row, left, counted, out[0], pooled_out[0], moments)
    sum_lanes(moments, 2 * plan.outputs, skip(floats(buffers[9]), task * 2 * plan.outputs))
