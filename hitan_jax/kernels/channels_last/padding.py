"""The CPU kernel that pads a network's input with zeros. A task is one case."""

from typing import Any

from hitan_jax.kernels.cpu.native import floats, integers
from hitan_jax.kernels.cpu.vectors import clear, skip


def pad_clip(buffers: Any, case: int, scratch: int) -> None:
    """The options are the frames, rows and values in a row; the same after padding; and the zeros before each."""
    o = integers(buffers[0])
    frames, height, width, all_frames, all_rows, all_columns = o[0], o[1], o[2], o[3], o[4], o[5]
    clip = skip(floats(buffers[1]), case * frames * height * width)
    padded = skip(floats(buffers[2]), case * all_frames * all_rows * all_columns)
    clear(padded, all_frames * all_rows * all_columns)
    for t in range(frames):
        for y in range(height):
            line = skip(padded, ((t + o[6]) * all_rows + y + o[7]) * all_columns + o[8])
            for x in range(width):
                line[x] = clip[(t * height + y) * width + x]
