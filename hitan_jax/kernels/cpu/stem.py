"""The first convolution, of grey frames. Its output is never stored: computing a row again is quicker than fetching it.

Frames are `[group, row, column, lane]`, with a border of one pixel all round and lines of `frame_line` vectors.
"""

from typing import Any

import numpy as np

from hitan_jax.kernels.cpu.compiler import LANES, inlined, routine
from hitan_jax.kernels.cpu.native import floats, integers
from hitan_jax.kernels.cpu.vectors import (
    Pointer,
    Vector,
    ahead,
    clear,
    if_greater,
    load,
    skip,
    store,
    sum_lanes,
    transpose,
    zeros,
)

TAPS = 9
DIFFERENCES = np.array([[0, 1, 0], [1, -1, 0], [0, -1, 1]], np.float32)
"""Along each axis, `window_moments` takes the middle pixel and how far each neighbour is from it. Sums of products of
the pixels themselves would cancel in float32 under a filter that finds edges."""
BLOCK_SUMS = 12


@inlined
def frame_line(width: int) -> int:
    return -(-(width + 2) // LANES) * LANES


@inlined
def frame_rows(frames: Pointer, group: int, rows: int, width: int) -> Pointer:
    return ahead(frames, group * (rows + 2) * frame_line(width))


def frames_into_lanes(buffers: Any, group: int, scratch: int) -> None:
    """`[frame, row, column]` -> frames in lanes. A strip's border is its neighbours' rows, and all else is zero."""
    options = integers(buffers[0])
    count, height, width, strips, rows = options[0], options[1], options[2] + 0, options[3], options[4] + 0
    line, lines = frame_line(width), floats(scratch)
    target = frame_rows(floats(buffers[2]), group, rows, width)
    clear(lines, LANES * line)
    for row in range(rows + 2):
        for lane in range(LANES):
            frame, strip = divmod(group * LANES + lane, strips)
            y, inside = strip * rows + row - 1, skip(lines, lane * line + 1)
            if frame < count and 0 <= y < height:
                source = skip(floats(buffers[1]), (frame * height + y) * width)
                for column in range(width):
                    inside[column] = source[column]
            else:
                clear(inside, width)
        for column in range(0, line, LANES):
            transpose(skip(lines, column), line, ahead(target, row * line + column), LANES)


@inlined
def _column(window: Pointer, column: int, line: int) -> tuple[Vector, Vector, Vector]:
    return load(window, column), load(window, column + line), load(window, column + 2 * line)


@routine
def filter_row(
    frames: Pointer, row: int, width: int, left: int, right: int, filters: Pointer, channels: int, out: Pointer
) -> None:
    """Columns `left` to `right` of an output row, as `[channel, column]`. `filters` is `[channel, column, row]`."""
    line = frame_line(width)
    window = ahead(frames, row * line)
    for channel in range(channels):
        w = skip(filters, channel * TAPS)
        w0, w1, w2, w3, w4, w5, w6, w7, w8 = w[0], w[1], w[2], w[3], w[4], w[5], w[6], w[7], w[8]
        a, b, c = _column(window, left, line)
        here = a * w0 + b * w1 + c * w2
        a, b, c = _column(window, left + 1, line)
        here, following = here + a * w3 + b * w4 + c * w5, a * w0 + b * w1 + c * w2
        for column in range(left, right):
            a, b, c = _column(window, column + 2, line)
            store(out, channel * width + column, here + a * w6 + b * w7 + c * w8)
            here, following = following + a * w3 + b * w4 + c * w5, a * w0 + b * w1 + c * w2


@inlined
def _add_products(sums: tuple[Vector, ...], values: tuple[Vector, ...], factor: Vector) -> tuple[Vector, ...]:
    return sums[0] + values[0] * factor, sums[1] + values[1] * factor, sums[2] + values[2] * factor


@inlined
def _add_to(sums: Pointer, index: int, values: tuple[Vector, ...]) -> None:
    for offset in range(3):
        store(sums, index + offset, load(sums, index + offset) + values[offset])


@routine
def add_filter_gradient(frames: Pointer, row: int, width: int, gradient: Pointer, channels: int, sums: Pointer) -> None:
    """From the gradient of `filter_row`'s output, adds that of its filters to each lane's `sums`."""
    line = frame_line(width)
    window = ahead(frames, row * line)
    for channel in range(channels):
        left = middle = right = zeros(1), zeros(1), zeros(1)
        here = before = zeros(1)
        for column in range(width + 2):
            after = load(gradient, channel * width + column) if column < width else zeros(1)
            pixels = _column(window, column, line)
            left, middle = _add_products(left, pixels, after), _add_products(middle, pixels, here)
            right = _add_products(right, pixels, before)
            before, here = here, after
        _add_to(sums, channel * TAPS, left)
        _add_to(sums, channel * TAPS + 3, middle)
        _add_to(sums, channel * TAPS + 6, right)


@inlined
def _differences(line: Pointer, column: int) -> tuple[Vector, Vector, Vector]:
    middle = load(line, column + 1)
    return middle, load(line, column) - middle, load(line, column + 2) - middle


def window_moments(buffers: Any, group: int, scratch: int) -> None:
    """(frames, valid, ends) -> sums over the 3×3 windows, from which any filter's two sums follow.

    For each pair of a window's rows, the first no earlier than the second, it gives `[4, 3]`: the nine products of
    their `DIFFERENCES`, then the first one's alone.
    """
    rows, width = integers(buffers[0])[0] + 0, integers(buffers[0])[1] + 0
    line, lines = frame_line(width), floats(scratch)
    frames, sums = frame_rows(floats(buffers[1]), group, rows, width), ahead(lines, 3 * line)
    ends = load(floats(buffers[2]), group) * load(floats(buffers[3]), 0)
    clear(sums, TAPS * BLOCK_SUMS * LANES)
    for row in range(rows):
        for column in range(width + 2):
            above, middle, below = _column(ahead(frames, row * line), column, line)
            store(lines, column, if_greater(ends, row, middle, 0))
            store(lines, column + line, if_greater(ends, row, above - middle, 0))
            store(lines, column + 2 * line, if_greater(ends, row, below - middle, 0))
        for first in range(3):
            for second in range(first + 1):
                a = b = c = alone = zeros(1), zeros(1), zeros(1)
                for column in range(width):
                    x, y = _differences(lines, first * line + column), _differences(lines, second * line + column)
                    a, b, c = _add_products(a, y, x[0]), _add_products(b, y, x[1]), _add_products(c, y, x[2])
                    alone = alone[0] + x[0], alone[1] + x[1], alone[2] + x[2]
                block = (3 * first + second) * BLOCK_SUMS
                _add_to(sums, block, a)
                _add_to(sums, block + 3, b)
                _add_to(sums, block + 6, c)
                _add_to(sums, block + 9, alone)
    sum_lanes(sums, TAPS * BLOCK_SUMS, skip(floats(buffers[4]), group * TAPS * BLOCK_SUMS))
