"""What both passes of the fused convolution read: the previous layer's rows, normalised and transformed."""

from typing import Any, NamedTuple

from hitan_jax.kernels.cpu.compiler import inlined, routine
from hitan_jax.kernels.cpu.native import floats
from hitan_jax.kernels.cpu.plan import Plan, Ring, row_of
from hitan_jax.kernels.cpu.products import Stretch
from hitan_jax.kernels.cpu.stem import filter_row, frame_line, frame_rows
from hitan_jax.kernels.cpu.vectors import (
    Pointer,
    Vector,
    ahead,
    if_greater,
    load,
    maximum,
    zeros,
)
from hitan_jax.kernels.cpu.winograd import (
    TILE,
    spread_inputs,
    store_points,
)


class Source(NamedTuple):
    """What a group's convolution reads."""

    maps: Pointer
    """Or with `plan.stem`, the frames."""
    filters: Pointer
    affine: Pointer
    ends: Vector
    latest: Pointer
    """Room for a row that is computed from the frames."""


@inlined
def read_source(plan: Plan, buffers: Any, group: int, scratch: int) -> tuple[Source, Pointer]:
    """From the inputs that both passes start with. Also returns the scratch memory that is left."""
    maps, row = floats(buffers[1]), plan.inputs * plan.width
    maps = frame_rows(maps, group, plan.height, plan.width) if plan.stem else ahead(maps, group * plan.height * row)
    source = Source(maps, floats(buffers[2]), floats(buffers[3]), load(floats(buffers[4]), 0), floats(scratch))
    return source, ahead(source.latest, row)


@inlined
def place_of(plan: Plan, source: Source, row: int) -> Pointer:
    return source.latest if plan.stem else ahead(source.maps, row * plan.inputs * plan.width)


@inlined
def stretch(maps: Pointer, row: int, length: int) -> Stretch:
    return ahead(maps, row * length), length


@inlined
def stored_row(plan: Plan, source: Source, row: int) -> Stretch:
    """The memory that a row of the input is the first to read."""
    if plan.stem:
        return stretch(source.maps, row + 2, frame_line(plan.width))
    return stretch(source.maps, row, plan.inputs * plan.width)


@inlined
def affine_of(plan: Plan, source: Source, row: int, channel: int) -> tuple[Vector, Vector]:
    """A channel's scale and shift. They are zero in the lanes where this row is past the frame."""
    scale, shift = source.affine[channel], source.affine[plan.inputs + channel]
    return if_greater(source.ends, row, scale, 0), if_greater(source.ends, row, shift, 0)


@inlined
def _activated(line: Pointer, column: int, width: int, scale: Vector, shift: Vector, floor: Vector) -> Vector:
    return maximum(floor, load(line, column) * scale + shift) if column < width else zeros(1)


@routine
def spread_input_row(plan: Plan, source: Source, row: int, left: int, ring: Ring) -> None:
    """Normalises, rectifies and transforms one row of a group's maps, from column `left` on."""
    target, width = row_of(ring, row), plan.width
    row %= plan.height
    if plan.stem:
        columns = max(0, left - 1), min(width, left + TILE * ring.tiles + 1)
        filter_row(source.maps, row, width, *columns, source.filters, plan.inputs, source.latest)
    floor = zeros(1) + (-3e38 if plan.first_layer else 0.0)
    for channel in range(plan.inputs):
        line, out = ahead(place_of(plan, source, row), channel * width), ahead(target, channel * ring.line)
        scale, shift = affine_of(plan, source, row, channel)
        d4 = _activated(line, left - 1, width, scale, shift, floor) if left else zeros(1)
        d5 = _activated(line, left, width, scale, shift, floor)
        for tile in range(ring.tiles):
            d0, d1, at = d4, d5, left + TILE * tile
            d2 = _activated(line, at + 1, width, scale, shift, floor)
            d3 = _activated(line, at + 2, width, scale, shift, floor)
            d4 = _activated(line, at + 3, width, scale, shift, floor)
            d5 = _activated(line, at + 4, width, scale, shift, floor)
            store_points(out, tile, ring.plane, spread_inputs(d0, d1, d2, d3, d4, d5))
