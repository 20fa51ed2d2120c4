"""The CPU kernel under a convolution and both of its gradients: a matrix product that reads its operands in place.

`out[row, column] = Σ left[row, term] · right[term, column]`. Rows and terms each count through four nested axes, with
a stride of their own in each array, so that patches are never copied. Columns fill the vectors.
"""

from typing import Any

from hitan_jax.kernels.cpu.compiler import LANES, REGISTERS, inlined, routine
from hitan_jax.kernels.cpu.native import floats, integers
from hitan_jax.kernels.cpu.vectors import (
    Pointer,
    Vector,
    ahead,
    load,
    load_like,
    prefetch,
    skip,
    store,
    transpose,
    zeros,
)

AXES = 4
TILE = 8
"""Rows whose sums are kept in registers together."""
WIDE = 2 if REGISTERS == 32 else 1
"""Vectors of columns whose sums are kept in registers together."""
ROW_BLOCK, TERM_BLOCK = 512, 192
"""A block's part of `right` must stay in the first-level cache, and its part of `left` in the second."""

# A task's integers. A walk is: first, last, then each axis's length, stride in `left`, and stride in the other array.
FIRST, LAST, LENGTHS, LEFT_STRIDES, OTHER_STRIDES, WALK = 0, 1, 2, 2 + AXES, 2 + 2 * AXES, 2 + 3 * AXES
LEFT, RIGHT, OUT, COLUMNS, COLUMN_STRIDE, ROWS, TERMS, TASK = 0, 1, 2, 3, 4, 5, 5 + WALK, 5 + 2 * WALK
SCRATCH_VECTORS = TERM_BLOCK * WIDE + 2 * (ROW_BLOCK + 2 * TILE + TERM_BLOCK) // LANES


@routine
def _list_offsets(walk: Pointer, first: int, count: int, left: Pointer, other: Pointer) -> None:
    """Where `count` rows or terms lie in the two arrays that they index."""
    done, inner = 0, AXES - 1
    while done < count:
        rest, in_left, in_other = first + done, 0, 0
        run = min(count - done, walk[LENGTHS + inner] - rest % walk[LENGTHS + inner])
        for axis in range(inner, -1, -1):
            rest, place = divmod(rest, walk[LENGTHS + axis])
            in_left += place * walk[LEFT_STRIDES + axis]
            in_other += place * walk[OTHER_STRIDES + axis]
        for step in range(run):
            left[done + step] = in_left + step * walk[LEFT_STRIDES + inner]
            other[done + step] = in_other + step * walk[OTHER_STRIDES + inner]
        done += run


@routine
def pack(right: Pointer, right_terms: Pointer, terms: int, stride: int, panel: Pointer, width: int) -> None:
    """Copies `width` vectors of columns, which lie `stride` apart, into a panel of `[term, column]`.

    Where columns are not neighbours, terms must be, in whole vectors.
    """
    if stride != 1:
        for vector in range(width):
            for term in range(0, terms, LANES):
                square = skip(right, vector * LANES * stride + right_terms[term])
                transpose(square, stride, ahead(panel, term * width + vector), width * LANES)
    elif width == WIDE:
        for term in range(terms):
            store(panel, term * WIDE, load_like(skip(right, right_terms[term]), 0, zeros(WIDE)))
    else:
        for term in range(terms):
            store(panel, term, load(skip(right, right_terms[term]), 0))


@inlined
def _tile(array: Pointer, at: Pointer) -> tuple[Pointer, ...]:
    """The rows of `array` at the first `TILE` offsets."""
    a, b, c, d = skip(array, at[0]), skip(array, at[1]), skip(array, at[2]), skip(array, at[3])
    return a, b, c, d, skip(array, at[4]), skip(array, at[5]), skip(array, at[6]), skip(array, at[7])


@routine
def _fetch_ahead(arrays: tuple[Pointer, ...], offsets: tuple[Pointer, ...], first: int, terms: int, width: int) -> None:
    """Asks for this tile's place in the result, and for the next tile's terms."""
    (left, _, out), (left_rows, left_terms, out_rows) = arrays, offsets
    for row in range(first, first + TILE):
        for term in range(0, terms, LANES):
            prefetch(skip(left, left_rows[row + TILE] + left_terms[term]))
        for vector in range(width):
            prefetch(ahead(skip(out, out_rows[row]), vector))


@inlined
def _multiply(
    arrays: tuple[Pointer, ...], offsets: tuple[Pointer, ...], block: tuple[int, ...], zero: Vector, width: int
) -> None:
    left, panel, out = arrays
    left_rows, left_terms, out_rows = offsets
    rows, terms, earlier_terms, far = block
    for row in range(0, rows, TILE):
        if far:
            _fetch_ahead(arrays, offsets, row, terms, width)
        r0, r1, r2, r3, r4, r5, r6, r7 = _tile(left, skip(left_rows, row))
        s0 = s1 = s2 = s3 = s4 = s5 = s6 = s7 = zero
        for term in range(terms):
            values, place = load_like(panel, term * width, zero), left_terms[term]
            s0, s1 = s0 + values * r0[place], s1 + values * r1[place]
            s2, s3 = s2 + values * r2[place], s3 + values * r3[place]
            s4, s5 = s4 + values * r4[place], s5 + values * r5[place]
            s6, s7 = s6 + values * r6[place], s7 + values * r7[place]
        targets = _tile(out, skip(out_rows, row))
        if earlier_terms:  # all are read before any is written, since a row may stand twice
            s0, s1 = s0 + load_like(targets[0], 0, zero), s1 + load_like(targets[1], 0, zero)
            s2, s3 = s2 + load_like(targets[2], 0, zero), s3 + load_like(targets[3], 0, zero)
            s4, s5 = s4 + load_like(targets[4], 0, zero), s5 + load_like(targets[5], 0, zero)
            s6, s7 = s6 + load_like(targets[6], 0, zero), s7 + load_like(targets[7], 0, zero)
        for index, sums in enumerate((s0, s1, s2, s3, s4, s5, s6, s7)):
            store(targets[index], 0, sums)


@routine
def multiply(arrays: tuple[Pointer, ...], offsets: tuple[Pointer, ...], block: tuple[int, ...], width: int) -> None:
    """Multiplies `(left, panel, out)`, where the panel is `width` vectors wide. After earlier terms, it adds to `out`.

    `offsets` list the rows in `left`, the terms in `left` and the rows in `out`. Rows are read and written in whole
    tiles, so their lists must go on for `2 * TILE` more. `block` counts the rows, the terms and the earlier terms, and
    says whether `left` and `out` are yet to come into the cache.
    """
    if width == WIDE:
        _multiply(arrays, offsets, block, zeros(WIDE), WIDE)
    else:
        _multiply(arrays, offsets, block, zeros(1), 1)


def strided_product(buffers: Any, task: int, scratch: int) -> None:
    """(left, right) -> out. The options hold `TASK` integers for each task."""
    own, panel = skip(integers(buffers[0]), task * TASK), floats(scratch)
    left, right = skip(floats(buffers[1]), own[LEFT]), skip(floats(buffers[2]), own[RIGHT])
    out, row_walk, term_walk = skip(floats(buffers[3]), own[OUT]), skip(own, ROWS), skip(own, TERMS)
    left_terms = skip(integers(scratch), TERM_BLOCK * WIDE * LANES)
    right_terms, out_rows = skip(left_terms, TERM_BLOCK), skip(left_terms, 2 * TERM_BLOCK)
    left_rows, columns, stride = skip(out_rows, ROW_BLOCK + 2 * TILE), own[COLUMNS], own[COLUMN_STRIDE] + 0
    for first_row in range(row_walk[FIRST], row_walk[LAST], ROW_BLOCK):
        rows = min(ROW_BLOCK, row_walk[LAST] - first_row)
        _list_offsets(row_walk, first_row, rows, left_rows, out_rows)
        for spare in range(rows, rows + 2 * TILE):  # these store what the last row stores
            left_rows[spare], out_rows[spare] = left_rows[rows - 1], out_rows[rows - 1]
        # Without any term, one pass still writes the zeros.
        for first_term in range(term_walk[FIRST], max(term_walk[LAST], term_walk[FIRST] + 1), TERM_BLOCK):
            terms = min(TERM_BLOCK, term_walk[LAST] - first_term)
            _list_offsets(term_walk, first_term, terms, left_terms, right_terms)
            for column in range(0, columns, WIDE * LANES):
                width = min(WIDE, (columns - column) // LANES)
                block = rows, terms, first_term - term_walk[FIRST], 0 + (column == 0)
                pack(skip(right, column * stride), right_terms, terms, stride, panel, width)
                multiply((left, panel, skip(out, column)), (left_rows, left_terms, out_rows), block, width)
