"""The CPU kernels for BatchNorm's passes over the maps. A task is a part of one case's pixels.

XLA reduces a leading axis ten times more slowly, and works out a channel's gradient anew for every pixel.
"""

from typing import Any

from hitan_jax.kernels.cpu.compiler import LANES, inlined
from hitan_jax.kernels.cpu.native import floats, integers
from hitan_jax.kernels.cpu.vectors import ahead, clear, if_greater, load, store, zeros

STRETCH = 16
"""Pixels summed in registers. Short runs stay in the nearest cache, and keep rounding small."""


@inlined
def _part(buffers: Any, task: int) -> tuple[int, int, int, int]:
    """A task's case, its first and last pixel in the whole batch, and the vectors in a pixel."""
    options = integers(buffers[0])
    pixels, parts = options[0], options[2]
    case, part = divmod(task, parts)
    return case, case * pixels + pixels * part // parts, case * pixels + pixels * (part + 1) // parts, options[1] + 0


def channel_sums(buffers: Any, task: int, scratch: int) -> None:
    """(x, y, [scale, shift, floor]) -> ([case, part, (Σ y, Σ x·y), channel], y·scale).

    y counts as 0 unless x·scale + shift is above the floor. A fourth option says whether y·scale is wanted.
    """
    (_, first, last, vectors), scales = _part(buffers, task), integers(buffers[0])[3]
    xs, ys, affine = floats(buffers[1]), floats(buffers[2]), floats(buffers[3])
    out, scaled = ahead(floats(buffers[4]), task * 2 * vectors), floats(buffers[5])
    clear(out, 2 * vectors * LANES)
    for start in range(first, last, STRETCH):
        for vector in range(vectors):
            scale, shift = load(affine, vector), load(affine, vectors + vector)
            floor, total, products = load(affine, 2 * vectors + vector), zeros(1), zeros(1)
            for at in range(start * vectors + vector, min(last, start + STRETCH) * vectors, vectors):
                x = load(xs, at)
                y = if_greater(x * scale + shift, floor, load(ys, at), 0)
                total, products = total + y, products + x * y
                if scales:
                    store(scaled, at, y * scale)
            store(out, vector, load(out, vector) + total)
            store(out, vectors + vector, load(out, vectors + vector) + products)


def add_sums_gradient(buffers: Any, task: int, scratch: int) -> None:
    """(x, a gradient of x, the gradient of each case's (Σ x, Σ x²)) -> the whole gradient of x."""
    case, first, last, vectors = _part(buffers, task)
    xs, gradient, out = floats(buffers[1]), floats(buffers[2]), floats(buffers[4])
    d_sums = ahead(floats(buffers[3]), case * 2 * vectors)
    for pixel in range(first, last):
        for vector in range(vectors):
            at = pixel * vectors + vector
            through_sums = load(d_sums, vector) + 2 * load(d_sums, vectors + vector) * load(xs, at)
            store(out, at, load(gradient, at) + through_sums)
