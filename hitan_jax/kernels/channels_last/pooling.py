"""The CPU kernels for max-pooling. A task is a slab: those frames of one case that make one pooled frame."""

from typing import Any, NamedTuple

from hitan_jax.kernels.cpu.compiler import LANES, inlined
from hitan_jax.kernels.cpu.native import floats, integers
from hitan_jax.kernels.cpu.vectors import ahead, clear, if_greater, load, prefetch, store, zeros


class Axis(NamedTuple):
    length: int
    size: int
    stride: int
    padding: int
    places: int


@inlined
def _read_options(address: int) -> tuple[Axis, Axis, Axis, int]:
    """Time, height and width, and the vectors in a pixel."""
    o = integers(address)
    time, rows = Axis(o[0], o[1], o[2], o[3], o[4]), Axis(o[5], o[6], o[7], o[8], o[9])
    return time, rows, Axis(o[10], o[11], o[12], o[13], o[14]), o[15]


@inlined
def _covered(axis: Axis, place: int) -> tuple[int, int]:
    start = place * axis.stride - axis.padding
    return max(0, start), min(axis.length, start + axis.size)


@inlined
def _slab(time: Axis, task: int) -> tuple[int, int, int]:
    """A task's case, its slab, and the frames in that. The last slab of a case may be too thin to be pooled."""
    case, slab = divmod(task, -(-time.length // time.size))
    return case, slab, min(time.size, time.length - slab * time.size)


def pool_forward(buffers: Any, task: int, scratch: int) -> None:
    """(maps, signs) -> (pooled, which of its window's pixels won, each slab's sums and sums of squares)."""
    time, rows, columns, vectors = _read_options(buffers[0])
    case, slab, frames = _slab(time, task)
    maps = ahead(floats(buffers[1]), (case * time.length + slab * time.size) * rows.length * columns.length * vectors)
    signs, pooled, winners = floats(buffers[2]), floats(buffers[3]), floats(buffers[4])
    moments = ahead(floats(buffers[5]), task * 2 * vectors)
    clear(moments, 2 * vectors * LANES)
    pooled_rows, ready = rows.places if slab < time.places else 0, 0
    for row in range(pooled_rows + 1):
        top, bottom = _covered(rows, row) if row < pooled_rows else (rows.length + 0, rows.length + 0)
        # Rows are summed just before their first window, so that they are read from memory once.
        for t in range(frames):
            for y in range(t * rows.length + ready, t * rows.length + bottom):
                for vector in range(vectors):
                    total = squares = zeros(1)
                    for pixel in range(y * columns.length, (y + 1) * columns.length):
                        prefetch(ahead(maps, (pixel + rows.stride * columns.length) * vectors + vector))
                        value = load(maps, pixel * vectors + vector)
                        total, squares = total + value, squares + value * value
                    store(moments, vector, load(moments, vector) + total)
                    store(moments, vectors + vector, load(moments, vectors + vector) + squares)
        ready = bottom
        for column in range(columns.places if row < pooled_rows else 0):
            left, right = _covered(columns, column)
            at = (((case * time.places + slab) * rows.places + row) * columns.places + column) * vectors
            for vector in range(vectors):
                best, sign, winner, index = zeros(1) - 3.4e38, load(signs, vector), zeros(1), zeros(1)
                for t in range(time.size):
                    for y in range(top, bottom):
                        for x in range(left, right):
                            value = sign * load(maps, ((t * rows.length + y) * columns.length + x) * vectors + vector)
                            best, winner = if_greater(value, best, value, best), if_greater(value, best, index, winner)
                            index += 1
                store(pooled, at + vector, best)
                store(winners, at + vector, winner)


def pool_backward(buffers: Any, task: int, scratch: int) -> None:
    """(maps, signs, winners, d_pooled, d_moments) -> d_maps."""
    time, rows, columns, vectors = _read_options(buffers[0])
    (case, slab, frames), line = _slab(time, task), columns.length * vectors
    start = (case * time.length + slab * time.size) * rows.length * line
    maps, out = ahead(floats(buffers[1]), start), ahead(floats(buffers[6]), start)
    signs, winners, d_pooled = floats(buffers[2]), floats(buffers[3]), floats(buffers[4])
    d_moments = ahead(floats(buffers[5]), case * 2 * vectors)
    pooled_rows, ready = rows.places if slab < time.places else 0, 0
    for row in range(pooled_rows + 1):
        top, bottom = _covered(rows, row) if row < pooled_rows else (rows.length + 0, rows.length + 0)
        # Rows get the gradient of the two sums just before their first window, so that they are still in the cache.
        for t in range(frames):
            for pixel in range((t * rows.length + ready) * columns.length, (t * rows.length + bottom) * columns.length):
                for vector in range(vectors):
                    through_squares = 2 * load(d_moments, vectors + vector) * load(maps, pixel * vectors + vector)
                    store(out, pixel * vectors + vector, load(d_moments, vector) + through_squares)
        ready = bottom
        for column in range(columns.places if row < pooled_rows else 0):
            left, right = _covered(columns, column)
            at = (((case * time.places + slab) * rows.places + row) * columns.places + column) * vectors
            for vector in range(vectors):
                gradient, distance = load(signs, vector) * load(d_pooled, at + vector), load(winners, at + vector)
                for t in range(frames):
                    for y in range(top, bottom):
                        for x in range(left, right):
                            target = (t * rows.length + y) * line + x * vectors + vector
                            store(out, target, load(out, target) + if_greater(0.5, distance * distance, gradient, 0))
                            distance = distance - 1
