"""How a convolution is cut into tasks, and each task's scratch memory into rings of rows.

Maps are `[group, row, channel, column, lane]`, and a task is a band of rows of one group. A lane holds a frame or,
where frames are too few to fill the lanes, one of a frame's `STRIPS` horizontal strips. The last strips may
reach past the frame: `ends` is the number of each lane's rows that do not, and the rest count as zeros.
"""

from typing import NamedTuple

from hitan_jax.kernels.cpu.compiler import LANES, inlined, routine
from hitan_jax.kernels.cpu.native import integers
from hitan_jax.kernels.cpu.vectors import Pointer, ahead, clear, load, shift_lanes, store
from hitan_jax.kernels.cpu.winograd import POINTS, TILE

STRIPS = 4
BANDS = 2
CHUNK_BYTES = 200_000
"""The backward pass keeps two rings of about this size, which must stay in a core's second-level cache."""
SPAN_BYTES = 550_000
"""So must the forward pass's two rings together. It takes longer rows in spans of columns."""


class Plan(NamedTuple):
    height: int
    width: int
    inputs: int
    outputs: int
    strips: int
    first_layer: int
    """The input is frames: it is not normalised, and needs no gradient."""
    stem: int
    """The input is the first layer's output, which is computed from the frames row by row."""
    pool: int
    keep_unpooled: int
    band: int
    """Rows per task; even, so that no pooling window is split."""
    chunk: int
    """Rows whose weight gradient is summed in registers."""
    tiles: int
    """Tiles in a ring's row."""
    line: int
    """Vectors between two channels in a ring. Long lines are padded, or all would fall into the same cache sets."""


class Ring(NamedTuple):
    """The latest transformed rows, as `[slot, point, channel, tile]`. Strides count vectors."""

    start: Pointer
    slots: int
    channels: int
    tiles: int
    line: int
    plane: int


def make_plan(
    shape: tuple[int, ...], outputs: int, first_layer: bool, stem: bool, pool: bool, keep: bool, forward: bool
) -> tuple[Plan, int]:
    """The plan for maps of this shape, and its number of tasks."""
    groups, height, inputs, width, _, strips = shape
    tiles = max(2, -(-width // TILE))
    if forward:
        tiles = min(tiles, max(2, SPAN_BYTES // (POINTS * (3 * inputs + outputs) * LANES * 4)))
    line = tiles if tiles <= 16 else tiles | 1
    band = 2 * -(-height // (2 * BANDS))
    chunk = max(1, min(band, CHUNK_BYTES // (POINTS * outputs * line * LANES * 4)))
    plan = Plan(height, width, inputs, outputs, strips, first_layer, stem, pool, keep, band, chunk, tiles, line)
    return plan, groups * -(-height // band)


def ring_vectors(plan: Plan, slots: int, channels: int) -> int:
    return slots * POINTS * _plane.py_func(plan, channels)


@inlined
def _plane(plan: Plan, channels: int) -> int:
    return channels * plan.line + 1  # odd, so that the six points fall into different cache sets


@inlined
def read_plan(address: int) -> Plan:
    o = integers(address)
    return Plan(o[0], o[1], o[2], o[3], o[4], o[5], o[6], o[7], o[8], o[9], o[10], o[11], o[12])


@inlined
def band_of(plan: Plan, task: int) -> tuple[int, int, int]:
    """A task's group, its first row, and the row after its last."""
    group, band = divmod(task, -(-plan.height // plan.band))
    return group, band * plan.band, min(plan.height, (band + 1) * plan.band)


@inlined
def new_ring(plan: Plan, start: Pointer, slots: int, channels: int, tiles: int) -> tuple[Ring, Pointer]:
    """A ring at `start`, and the scratch memory after it."""
    plane = _plane(plan, channels)
    return Ring(start, slots, channels, tiles + 0, plan.line + 0, plane), ahead(start, slots * POINTS * plane)


@inlined
def row_of(ring: Ring, row: int) -> Pointer:
    return ahead(ring.start, (row + 1) % ring.slots * POINTS * ring.plane)


@inlined
def is_read(plan: Plan, row: int) -> bool:
    """Whether a row comes from the maps, at `row % height`. Beyond a whole frame there are only zeros."""
    return 0 <= row < plan.height or plan.strips > 1


@routine
def finish_border(plan: Plan, ring: Ring, row: int) -> None:
    """Makes the row just above or below a lane's own: zeros, or the facing row of the strip in the next lane."""
    if 0 <= row < plan.height:
        return
    target = row_of(ring, row)
    if plan.strips == 1:
        return clear(target, POINTS * ring.plane * LANES)
    for index in range(POINTS * ring.plane):
        facing = load(target, index)
        store(target, index, shift_lanes(facing, -1, STRIPS) if row < 0 else shift_lanes(facing, 1, STRIPS))
