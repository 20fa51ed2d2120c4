"""A convolution and its two gradients as tasks of `strided_product`."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from hitan_jax.errors import HitanError
from hitan_jax.kernels.channels_last.plain import Window
from hitan_jax.kernels.channels_last.product import AXES, ROW_BLOCK, TILE, WIDE
from hitan_jax.kernels.cpu.compiler import LANES

Shape = tuple[int, ...]
Axis = tuple[int, int, int]
"""A length, its stride in the left operand, and its stride in the result (for rows) or the right one (for terms)."""

TASKS = 16
"""About this many. It is fixed, so that no sum depends on the number of cores."""
SMALL_FILTER = 2**17
"""Up to this many weights, every task of a weight gradient can afford a copy of its own."""


class Product(NamedTuple):
    rows: Sequence[Axis]
    terms: Sequence[Axis]
    columns: int
    left: int = 0
    right: int = 0
    out: int = 0
    """With `left` and `right`, where the first row and term lie."""
    column_stride: int = 1
    """In the right operand. In the result, columns are neighbours."""


def whole_vectors(values: Array, axis: int = -1) -> Array:
    """Pads the channels with zeros. The kernels work on whole vectors of them."""
    widths = [(0, 0)] * values.ndim
    widths[axis] = 0, -values.shape[axis] % LANES
    return jnp.pad(values, widths)


def partial_sums(weights: int) -> int:
    """Into how many parts the sum over pixels may be cut, if each needs its own copy of the weights' gradient."""
    return max(1, TASKS * SMALL_FILTER // max(weights, SMALL_FILTER))


def forward(padded: Shape, result: Shape, window: Window) -> list[list[int]]:
    """Rows are the pixels of the result, and terms the weights of one filter."""
    pixels, weights = _pixels_and_weights(padded, result, window)
    return list(_tasks(Product(pixels, weights, result[-1])))


def weight_gradient(padded: Shape, result: Shape, window: Window) -> tuple[list[list[int]], int]:
    """`forward` with rows and terms exchanged. Also returns the number of partial sums that it leaves."""
    pixels, weights = _pixels_and_weights(padded, result, window)
    parts = max(1, min(partial_sums(_count(weights) * result[-1]), _count(pixels) // ROW_BLOCK))
    return list(_tasks(Product(weights, pixels, result[-1]), parts)), parts


def gradient_padding(maps: Shape, result: Shape, window: Window) -> list[tuple[int, int]]:
    """The zeros that `input_gradient` reads around the gradient of the result."""
    return [
        ((size - 1 - pad) // stride, max(0, (length - 1 + pad) // stride + 1 - places))
        for length, places, size, stride, pad in zip(maps[1:-1], result[1:-1], *window, strict=True)
    ]


def input_gradient(maps: Shape, padded_result: Shape, window: Window) -> list[list[int]]:
    """Pixels a stride apart meet the same taps, and make one product."""
    source, target = _strides(padded_result), _strides(maps)
    filters = _strides((*window.size, maps[-1], padded_result[-1]))
    tasks: list[list[int]] = []
    for phases in itertools.product(*map(range, window.stride)):
        rows, terms, left, right, out = [(maps[0], source[0], target[0])], [], 0, 0, 0
        for axis, (phase, size, stride, pad) in enumerate(zip(phases, *window, strict=True)):
            place, tap = divmod(phase + pad, stride)
            rows.append((len(range(phase, maps[axis + 1], stride)), source[axis + 1], stride * target[axis + 1]))
            terms.append((len(range(tap, size, stride)), -source[axis + 1], stride * filters[axis]))
            left += (place + (size - 1 - pad) // stride) * source[axis + 1]
            right, out = right + tap * filters[axis], out + phase * target[axis + 1]
        terms.append((padded_result[-1], 1, 1))
        tasks += _tasks(Product(rows, terms, maps[-1], left, right, out, column_stride=padded_result[-1]))
    return tasks


def _pixels_and_weights(padded: Shape, result: Shape, window: Window) -> tuple[list[Axis], list[Axis]]:
    source, size = _strides(padded), (*window.size, padded[-1])
    steps = [stride * step for stride, step in zip(source, (1, *window.stride), strict=False)]
    pixels = zip(result[:-1], steps, _strides(result), strict=False)
    return list(pixels), list(zip(size, source[1:], _strides((*size, result[-1])), strict=False))


def _strides(shape: Shape) -> list[int]:
    if math.prod(shape) > np.iinfo(np.int32).max:
        raise HitanError(f"Maps of shape {shape} are too large for the CPU kernels. Lower --size or --batch-size.")
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _count(axes: Iterable[Axis]) -> int:
    return math.prod(length for length, _, _ in axes)


def _cuts(count: int, pieces: int, unit: int) -> Iterator[tuple[int, int]]:
    units = -(-count // unit)
    return itertools.pairwise(sorted({min(count, units * piece // pieces * unit) for piece in range(pieces + 1)}))


def _walk(axes: Sequence[Axis]) -> list[int]:
    """The longest runs come from leaving out the axes of length one."""
    kept = [axis for axis in axes if axis[0] > 1]
    return [value for column in zip(*[(1, 0, 0)] * (AXES - len(kept)), *kept, strict=True) for value in column]


def _tasks(product: Product, parts: int = 1) -> Iterator[list[int]]:
    """Each of the `parts` of the terms has a result of its own. Few rows are not cut, since all share one packing."""
    rows, terms, columns = _count(product.rows), _count(product.terms), product.columns
    row_pieces = max(1, min(TASKS // parts, rows // (ROW_BLOCK // 2)))
    for part in range(parts):
        for row_range in _cuts(rows, row_pieces, TILE):
            for first, last in _cuts(columns, max(1, TASKS // (parts * row_pieces)), WIDE * LANES):
                right, out = product.right + first * product.column_stride, product.out + part * rows * columns + first
                head = product.left, right, out, last - first, product.column_stride
                term_range = terms * part // parts, terms * (part + 1) // parts
                yield [*head, *row_range, *_walk(product.rows), *term_range, *_walk(product.terms)]
