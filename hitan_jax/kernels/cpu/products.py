"""The matrix products at each Winograd point, where nearly all of the arithmetic is."""

from hitan_jax.kernels.cpu.compiler import LANES, REGISTERS, inlined, routine
from hitan_jax.kernels.cpu.plan import Ring, row_of
from hitan_jax.kernels.cpu.vectors import (
    Pointer,
    Vector,
    add_lane_sums,
    ahead,
    load,
    load_like,
    prefetch,
    prefetch_to_write,
    skip,
    store,
    zeros,
)
from hitan_jax.kernels.cpu.winograd import POINTS

BLOCK = 4
"""Channels whose sums are kept in registers together."""
WIDE = 4 if REGISTERS == 32 else 3
"""Tiles whose sums are kept in registers together. What is left of a row is taken in threes and twos."""
LINE = 16
"""Float32 values in a cache line."""

Stretch = tuple[Pointer, int]
"""A place in memory, and a number of vectors."""


@inlined
def _part(stretch: Stretch, first: int, lines: int) -> Pointer:
    """Where these cache lines start or, if the stretch ends before they do, where its last ones do."""
    return skip(stretch[0], max(0, min(first * LINE, stretch[1] * LANES - lines * LINE)))


@inlined
def _convolve_block(
    source: Ring,
    rows: tuple[Pointer, ...],
    at: int,
    weights: Pointer,
    outputs: int,
    out: Pointer,
    zero: Vector,
    soon: tuple[Pointer, ...],
) -> None:
    a = b = c = d = zero
    for channel in range(source.channels):
        prefetch(skip(soon[0], channel * LINE))
        prefetch(skip(soon[1], channel * LINE))
        prefetch_to_write(skip(soon[2], channel * LINE))
        for tap in range(3):
            values = load_like(rows[tap], at + channel * source.line, zero)
            four = skip(weights, (tap * source.channels + channel) * outputs)
            a += values * four[0]
            b += values * four[1]
            c += values * four[2]
            d += values * four[3]
    store(out, 0, a)
    store(out, source.line, b)
    store(out, 2 * source.line, c)
    store(out, 3 * source.line, d)


@routine
def convolve_row(source: Ring, row: int, weights: Pointer, target: Ring, soon: tuple[Stretch, ...]) -> None:
    """Sums `source`'s rows around `row` over taps and channels into `target`'s only row.

    `weights` is `[point, tap, source channel, target channel]`. Meanwhile it fetches `soon`: two stretches to
    read and one to write, so that memory and arithmetic overlap.
    """
    rows = row_of(source, row - 1), row_of(source, row), row_of(source, row + 1)
    fetched, lines = 0, source.channels
    for point in range(POINTS):
        tile = 0
        while tile < source.tiles:
            left = source.tiles - tile
            taken = WIDE - 1 if left == WIDE + 1 else min(left, WIDE)  # one alone would wait on its own sums
            for channel in range(0, target.channels, BLOCK):
                at = point * source.plane + tile
                block = skip(weights, point * 3 * source.channels * target.channels + channel)
                out = ahead(target.start, point * target.plane + channel * target.line + tile)
                upcoming = (
                    _part(soon[0], fetched, lines),
                    _part(soon[1], fetched, lines),
                    _part(soon[2], fetched, lines),
                )
                fetched += lines
                if WIDE > 3 and taken == WIDE:
                    _convolve_block(source, rows, at, block, target.channels, out, zeros(WIDE), upcoming)
                elif taken == 3:
                    _convolve_block(source, rows, at, block, target.channels, out, zeros(3), upcoming)
                else:
                    _convolve_block(source, rows, at, block, target.channels, out, zeros(2), upcoming)
            tile += taken


@routine
def correlate_rows(inputs: Ring, gradients: Ring, first: int, last: int, out: Pointer) -> None:
    """Adds the weight gradient of input rows `first` to `last` to `out`, `[point, output, tap, input]`."""
    line = inputs.line
    for point in range(POINTS):
        for output in range(gradients.channels):
            for channel in range(0, inputs.channels, BLOCK):
                a0 = a1 = a2 = a3 = b0 = b1 = b2 = b3 = c0 = c1 = c2 = c3 = zeros(1)
                at_input, at_output = point * inputs.plane + channel * line, point * gradients.plane + output * line
                input_slot, slot = (first + 1) % inputs.slots, first % gradients.slots
                here = ahead(gradients.start, slot * POINTS * gradients.plane + at_output)
                slot = slot + 1 if slot + 1 < gradients.slots else 0
                below = ahead(gradients.start, slot * POINTS * gradients.plane + at_output)
                for _ in range(first, last):
                    slot = slot + 1 if slot + 1 < gradients.slots else 0
                    above, here, below = (
                        here,
                        below,
                        ahead(gradients.start, slot * POINTS * gradients.plane + at_output),
                    )
                    x = ahead(inputs.start, input_slot * POINTS * inputs.plane + at_input)
                    input_slot = input_slot + 1 if input_slot + 1 < inputs.slots else 0
                    for tile in range(inputs.tiles):
                        a, b, c = load(below, tile), load(here, tile), load(above, tile)
                        value = load(x, tile)
                        a0, b0, c0 = a0 + a * value, b0 + b * value, c0 + c * value
                        value = load(x, tile + line)
                        a1, b1, c1 = a1 + a * value, b1 + b * value, c1 + c * value
                        value = load(x, tile + 2 * line)
                        a2, b2, c2 = a2 + a * value, b2 + b * value, c2 + c * value
                        value = load(x, tile + 3 * line)
                        a3, b3, c3 = a3 + a * value, b3 + b * value, c3 + c * value
                taps = skip(out, (point * gradients.channels + output) * 3 * inputs.channels + channel)
                add_lane_sums(taps, (a0, a1, a2, a3))
                add_lane_sums(skip(taps, inputs.channels), (b0, b1, b2, b3))
                add_lane_sums(skip(taps, 2 * inputs.channels), (c0, c1, c2, c3))
