"""Spatial pyramid pooling's forward and backward kernels. A task is one group of frames."""

import math
from typing import Any

from hitan_jax.kernels.cpu.compiler import LANES, inlined
from hitan_jax.kernels.cpu.native import floats, integers
from hitan_jax.kernels.cpu.vectors import Pointer, ahead, clear, if_greater, load, maximum, skip, store, zeros

LEAST = -3e38


@inlined
def _five(options: Any) -> tuple[int, int, int, int, int]:
    return options[0] + 0, options[1] + 0, options[2] + 0, options[3] + 0, options[4] + 0


@inlined
def _search_row(line: Pointer, row: int, column_of_bins: Any, bin_rows: Pointer, found: Pointer) -> None:
    """Updates each bin's (maximum, its row, its column) in `found`, in the lanes where the bin holds this row."""
    left, right, first, end, step = _five(column_of_bins)
    largest, place = load(line, left), zeros(1) + left
    for column in range(left + 1, right):
        place = if_greater(load(line, column), largest, column, place)
        largest = maximum(load(line, column), largest)
    for index in range(first, end, step):
        top, bottom, best = load(bin_rows, 2 * index), load(bin_rows, 2 * index + 1), ahead(found, 3 * index)
        inside, before = if_greater(top, row, LEAST, if_greater(bottom, row, largest, LEAST)), load(best, 0)
        store(best, 0, maximum(inside, before) + 0 * inside)  # a NaN must stay one
        store(best, 1, if_greater(inside, before, row, load(best, 1)))
        store(best, 2, if_greater(inside, before, place, load(best, 2)))


def pyramid_forward(buffers: Any, group: int, scratch: int) -> None:
    """(maps, each bin's rows in each lane) -> (each bin's maximum, the offset in its group at which it first stands).

    Both are `[frame, bin, channel]`, and the offsets are really integers. After the sizes, the options hold the number
    of columns of bins, and for each one its left and right edge and the range of its bins.
    """
    options = integers(buffers[0])
    height, channels, width, strips, bins = _five(options)
    maps, found = ahead(floats(buffers[1]), group * height * channels * width), floats(scratch)
    maxima, offsets = floats(buffers[3]), integers(buffers[4])
    for channel in range(channels):
        for index in range(3 * bins):
            store(found, index, zeros(1) + (0 if index % 3 else LEAST))
        for row in range(height):
            for index in range(options[5]):
                line = ahead(maps, (row * channels + channel) * width)
                _search_row(line, row, skip(options, 6 + 5 * index), floats(buffers[2]), found)
        for frame in range(LANES // strips):
            for index in range(bins):
                best, lane = ahead(found, 3 * index), frame * strips
                for other in range(lane + 1, lane + strips):
                    lane = other if best[other] > best[lane] or math.isnan(best[other]) else lane
                row, column = int(best[LANES + lane]), int(best[2 * LANES + lane])
                at = ((group * LANES // strips + frame) * bins + index) * channels + channel
                maxima[at], offsets[at] = best[lane], ((row * channels + channel) * width + column) * LANES + lane


def pyramid_backward(buffers: Any, group: int, scratch: int) -> None:
    """(offsets, d_maxima) -> d_maps. The options are a group's numbers of values and of maxima."""
    values, maxima = integers(buffers[0])[0], integers(buffers[0])[1]
    d_maps, offsets, gradients = skip(floats(buffers[3]), group * values), integers(buffers[1]), floats(buffers[2])
    clear(d_maps, values)
    for at in range(group * maxima, (group + 1) * maxima):
        d_maps[offsets[at]] += gradients[at]
