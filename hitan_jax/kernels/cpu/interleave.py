"""The kernels that put frames side by side in vector lanes, and take them out again."""

from typing import Any

from hitan_jax.kernels.cpu.compiler import LANES, inlined
from hitan_jax.kernels.cpu.native import floats, integers, signed_bytes
from hitan_jax.kernels.cpu.vectors import Pointer, ahead, load, skip, store, transpose


@inlined
def _row(options: Any, task: int, apart: Pointer, together: Pointer) -> tuple[Pointer, int, Pointer, int, int]:
    """A task's row in the first lane's frame, the step to the next lane's, its row of vectors, and their shape."""
    rows, width, channels = options[0] + 0, options[1] + 0, options[2] + 0
    (group, row), length = divmod(task, rows), width * channels
    return (
        skip(apart, (group * LANES * rows + row) * length),
        rows * length,
        ahead(together, task * length),
        width,
        channels,
    )


@inlined
def _next(column: int, channel: int, channels: int) -> tuple[int, int]:
    return (column, channel + 1) if channel + 1 < channels else (column + 1, 0)


@inlined
def _into_lanes(options: Any, task: int, source: Pointer, target: Pointer, square: Pointer) -> None:
    apart, step, together, width, channels = _row(options, task, source, target)
    column = channel = 0
    for start in range(0, width * channels, LANES):
        count = min(LANES, width * channels - start)
        if count == LANES:
            transpose(skip(apart, start), step, square, LANES)
        else:
            for index in range(count * LANES):
                square[index] = apart[start + index // LANES + index % LANES * step]
        for index in range(count):
            store(together, channel * width + column, load(square, index))
            column, channel = _next(column, channel, channels)


def into_lanes(buffers: Any, task: int, scratch: int) -> None:
    """`[group, lane, row, column, channel]` -> `[group, row, channel, column, lane]`. A task is a row."""
    _into_lanes(integers(buffers[0]), task, floats(buffers[1]), floats(buffers[2]), floats(scratch))


def bytes_into_lanes(buffers: Any, task: int, scratch: int) -> None:
    _into_lanes(integers(buffers[0]), task, signed_bytes(buffers[1]), floats(buffers[2]), floats(scratch))


def out_of_lanes(buffers: Any, task: int, scratch: int) -> None:
    apart, step, together, width, channels = _row(integers(buffers[0]), task, floats(buffers[2]), floats(buffers[1]))
    square, column, channel = floats(scratch), 0, 0
    for start in range(0, width * channels, LANES):
        count = min(LANES, width * channels - start)
        for index in range(count):
            store(square, index, load(together, channel * width + column))
            column, channel = _next(column, channel, channels)
        if count == LANES:
            transpose(square, LANES, skip(apart, start), step)
        else:
            for index in range(count * LANES):
                apart[start + index // LANES + index % LANES * step] = square[index]
