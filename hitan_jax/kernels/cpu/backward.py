"""The fused convolution's backward kernel, which gives the gradients of the maps and the weights in one pass."""

from typing import Any

from hitan_jax.kernels.cpu.compiler import LANES, inlined, routine
from hitan_jax.kernels.cpu.native import floats
from hitan_jax.kernels.cpu.plan import Plan, Ring, band_of, finish_border, is_read, new_ring, read_plan, row_of
from hitan_jax.kernels.cpu.products import BLOCK, convolve_row, correlate_rows
from hitan_jax.kernels.cpu.source import Source, affine_of, place_of, read_source, spread_input_row, stretch
from hitan_jax.kernels.cpu.stem import TAPS, add_filter_gradient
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
    POINTS,
    TILE,
    gather_inputs,
    load_points,
    spread_outputs,
    store_points,
)


@inlined
def _load_within(line: Pointer, column: int, width: int) -> Vector:
    return load(line, column) if column < width else zeros(1)


@inlined
def _unpool(line: Pointer, other: Pointer, pooled: Pointer, window: int, lower_row: bool) -> tuple[Vector, Vector]:
    """A window's gradient on this row's two pixels. It goes to the first of the largest, as in PyTorch."""
    left, right = load(line, 2 * window), load(line, 2 * window + 1)
    ours, theirs = maximum(left, right), maximum(load(other, 2 * window), load(other, 2 * window + 1))
    gradient = load(pooled, window)
    gradient = if_greater(ours, theirs, gradient, 0) if lower_row else if_greater(theirs, ours, 0, gradient)
    return if_greater(right, left, 0, gradient), if_greater(right, left, gradient, 0)


@inlined
def _through_moments(line: Pointer, column: int, width: int, offset: Vector, slope: Vector) -> Vector:
    return offset + slope * load(line, column) if column < width else zeros(1)


@routine
def _spread_gradient_row(
    plan: Plan, outputs: Pointer, gradient: Pointer, d_moments: Pointer, ends: Vector, row: int, ring: Ring
) -> None:
    """Transforms the whole gradient of one row of raw outputs: through the pooling, and through the two sums."""
    target, width, half = row_of(ring, row), plan.width, plan.width // 2
    row %= plan.height
    valid = if_greater(ends, row, 1, 0)
    windows = half if row // 2 < plan.height // 2 else 0
    for channel in range(plan.outputs):
        line, out = ahead(outputs, (row * plan.outputs + channel) * width), ahead(target, channel * ring.line)
        other = ahead(outputs, ((row ^ 1) * plan.outputs + channel) * width)
        incoming = ahead(gradient, (row * plan.outputs + channel) * width)
        pooled = ahead(gradient, (row // 2 * plan.outputs + channel) * half)
        offset, slope = valid * d_moments[2 * channel], valid * (2 * d_moments[2 * channel + 1])
        for tile in range(plan.tiles):
            at = TILE * tile
            if plan.pool:
                g0 = g1 = g2 = g3 = zeros(1)
                if 2 * tile < windows:
                    g0, g1 = _unpool(line, other, pooled, 2 * tile, row % 2 == 1)
                if 2 * tile + 1 < windows:
                    g2, g3 = _unpool(line, other, pooled, 2 * tile + 1, row % 2 == 1)
            else:
                g0, g1 = _load_within(incoming, at, width), _load_within(incoming, at + 1, width)
                g2, g3 = _load_within(incoming, at + 2, width), _load_within(incoming, at + 3, width)
            g0 += _through_moments(line, at, width, offset, slope)
            g1 += _through_moments(line, at + 1, width, offset, slope)
            g2 += _through_moments(line, at + 2, width, offset, slope)
            g3 += _through_moments(line, at + 3, width, offset, slope)
            store_points(out, tile, ring.plane, spread_outputs(g0, g1, g2, g3))


@routine
def _gather_input_row(plan: Plan, products: Ring, source: Source, row: int, out: Pointer, d_affine: Pointer) -> None:
    """Turns one row's products into the gradient of the raw inputs, back through ReLU, scale and shift."""
    width = plan.width
    for channel in range(plan.inputs):
        line, out_line = ahead(place_of(plan, source, row), channel * width), ahead(out, channel * width)
        scale, shift = affine_of(plan, source, row, channel)
        points = ahead(products.start, channel * products.line)
        d_scale = d_shift = previous = zeros(1)
        for tile in range(plan.tiles):
            m = load_points(points, tile, products.plane)
            gradients = gather_inputs(m, previous, _load_within(points, tile + 1, plan.tiles))
            previous = m[5]
            for pixel in range(TILE):
                if TILE * tile + pixel < width:
                    x = load(line, TILE * tile + pixel)
                    gradient = if_greater(x * scale + shift, 0, gradients[pixel], 0)
                    d_scale, d_shift = d_scale + gradient * x, d_shift + gradient
                    store(out_line, TILE * tile + pixel, gradient * scale)
        store(d_affine, channel, load(d_affine, channel) + d_scale)
        store(d_affine, plan.inputs + channel, load(d_affine, plan.inputs + channel) + d_shift)


def convolve_backward(buffers: Any, task: int, scratch: int) -> None:
    """(The forward pass's inputs with the weights flipped, unpooled, d_output, d_moments) -> (d_maps, sums, d_weights).

    The last two are per task. `sums` holds the gradients of the scale, the shift and the stem's filters.
    """
    plan = read_plan(buffers[0])
    group, first, last = band_of(plan, task)
    input_row, output_row = plan.inputs * plan.width, plan.outputs * plan.width
    gradient_row = plan.outputs * (plan.width // 2) if plan.pool else output_row
    gradient_size = gradient_row * (plan.height // 2 if plan.pool else plan.height)
    padded = -(-plan.inputs // BLOCK) * BLOCK
    weight_count, sum_count = POINTS * plan.outputs * 3 * padded, (2 + TAPS * plan.stem) * plan.inputs
    source, free = read_source(plan, buffers, group, scratch)
    counted, weights = source.ends * load(floats(buffers[5]), group), floats(buffers[6])
    outputs = ahead(floats(buffers[7]), group * plan.height * output_row)
    gradient, d_moments = ahead(floats(buffers[8]), group * gradient_size), floats(buffers[9])
    d_maps = ahead(floats(buffers[10]), group * plan.height * input_row)
    d_weights = skip(floats(buffers[12]), task * weight_count)

    inputs, free = new_ring(plan, free, plan.chunk, padded, plan.tiles)
    gradients, free = new_ring(plan, free, plan.chunk + 2, plan.outputs, plan.tiles)
    products, sums = new_ring(plan, free, 1, padded, plan.tiles)
    clear(sums, sum_count * LANES)
    clear(d_weights, weight_count)
    if padded > plan.inputs:
        clear(inputs.start, plan.chunk * POINTS * inputs.plane * LANES)
    summed = first
    for row in range(first - 2, last):
        if is_read(plan, row + 1):
            _spread_gradient_row(plan, outputs, gradient, d_moments, counted, row + 1, gradients)
        finish_border(plan, gradients, row + 1)
        if row < first:
            continue
        spread_input_row(plan, source, row, 0, inputs)
        if not plan.first_layer:
            d_row = (source.latest, input_row) if plan.stem else stretch(d_maps, row, input_row)
            # Unpooling reads both rows of a window, so it is one more row ahead.
            soon = row + 2 + plan.pool
            incoming = stretch(gradient, soon // 2 if plan.pool else soon, gradient_row)
            convolve_row(gradients, row, weights, products, (stretch(outputs, soon, output_row), incoming, d_row))
            _gather_input_row(plan, products, source, row, d_row[0], sums)
            if plan.stem:
                add_filter_gradient(source.maps, row, plan.width, d_row[0], plan.inputs, ahead(sums, 2 * plan.inputs))
        if row + 1 == min(last, summed + plan.chunk):
            correlate_rows(inputs, gradients, summed, row + 1, d_weights)
            summed = row + 1
    sum_lanes(sums, sum_count, skip(floats(buffers[11]), task * sum_count))
