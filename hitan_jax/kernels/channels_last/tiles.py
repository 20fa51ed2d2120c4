"""Maps to and from the 36 points of Winograd's F(4×4, 3×3).

A tile is 4×4 pixels of one case, through all its frames. A group of tiles is transformed at a time, and stays in the
cache as `[point, tile, frame, channel]`: with all of its inputs, but with only one panel's width of its outputs.
"""

from typing import NamedTuple

from hitan_jax.kernels.cpu.compiler import inlined, routine
from hitan_jax.kernels.cpu.vectors import Pointer, Vector, ahead, load, prefetch, store, zeros
from hitan_jax.kernels.cpu.winograd import (
    POINTS,
    TILE,
    gather_outputs,
    load_points,
    spread_inputs,
    spread_outputs,
    store_points,
)

GRID = POINTS**2


class Side(NamedTuple):
    """A convolution's inputs or outputs. Channels and all distances are counted in vectors."""

    height: int
    width: int
    frames: int
    channels: int
    plane: int
    """From one point to the next."""


class Group(NamedTuple):
    """Some channels of some tiles, and where among a point's values they lie."""

    first: int
    tiles: int
    first_channel: int
    channels: int
    tile_step: int
    frame_step: int


@inlined
def _corner(side: Side, tile: int) -> tuple[int, int, int]:
    """A tile's case, top and left."""
    rest, column = divmod(tile, -(-side.width // TILE))
    case, row = divmod(rest, -(-side.height // TILE))
    return case, TILE * row, TILE * column


@inlined
def _frame(side: Side, maps: Pointer, case: int, t: int, channel: int) -> Pointer:
    return ahead(maps, (case * side.frames + t) * side.height * side.width * side.channels + channel)


@inlined
def _pixel(side: Side, frame: Pointer, y: int, x: int) -> Vector:
    inside = 0 <= y < side.height and 0 <= x < side.width
    return load(frame, (y * side.width + x) * side.channels) if inside else zeros(1)


@inlined
def _fetch_ahead(side: Side, frame: Pointer, top: int, left: int) -> None:
    """Asks for a later tile's pixels, so that memory and arithmetic overlap. With one frame, the next is too soon."""
    left += TILE if side.frames > 1 else 2 * TILE
    for y in range(top, top + TILE):
        for x in range(left, left + TILE):
            prefetch(ahead(frame, (y * side.width + x) * side.channels))


@routine
def spread_input_tiles(side: Side, group: Group, maps: Pointer, half_done: Pointer, points: Pointer) -> None:
    for tile in range(group.tiles):
        case, top, x = _corner(side, group.first + tile)
        for t in range(side.frames):
            for vector in range(group.channels):
                frame = _frame(side, maps, case, t, vector)
                _fetch_ahead(side, frame, top + 1, x + 1)
                for row in range(POINTS):
                    y = top + row - 1
                    a, b, c = _pixel(side, frame, y, x - 1), _pixel(side, frame, y, x), _pixel(side, frame, y, x + 1)
                    d, e = _pixel(side, frame, y, x + 2), _pixel(side, frame, y, x + 3)
                    store_points(
                        half_done, row * POINTS, 1, spread_inputs(a, b, c, d, e, _pixel(side, frame, y, x + 4))
                    )
                at = tile * group.tile_step + t * group.frame_step + vector
                for column in range(POINTS):
                    a, b, c, d, e, f = load_points(half_done, column, POINTS)
                    store_points(points, at + column * side.plane, POINTS * side.plane, spread_inputs(a, b, c, d, e, f))


@routine
def spread_output_tiles(side: Side, group: Group, maps: Pointer, half_done: Pointer, points: Pointer) -> None:
    for tile in range(group.tiles):
        case, top, x = _corner(side, group.first + tile)
        for t in range(side.frames):
            for vector in range(group.channels):
                frame = _frame(side, maps, case, t, group.first_channel + vector)
                _fetch_ahead(side, frame, top, x)
                for row in range(TILE):
                    a, b = _pixel(side, frame, top + row, x), _pixel(side, frame, top + row, x + 1)
                    c, d = _pixel(side, frame, top + row, x + 2), _pixel(side, frame, top + row, x + 3)
                    store_points(half_done, row * POINTS, 1, spread_outputs(a, b, c, d))
                at = tile * group.tile_step + t * group.frame_step + vector
                for column in range(POINTS):
                    a, b, c, d, _, _ = load_points(half_done, column, POINTS)
                    store_points(points, at + column * side.plane, POINTS * side.plane, spread_outputs(a, b, c, d))


@routine
def gather_output_tiles(side: Side, group: Group, points: Pointer, half_done: Pointer, maps: Pointer) -> None:
    for tile in range(group.tiles):
        case, top, left = _corner(side, group.first + tile)
        for t in range(side.frames):
            for vector in range(group.channels):
                at = tile * group.tile_step + t * group.frame_step + vector
                for column in range(POINTS):
                    values = gather_outputs(load_points(points, at + column * side.plane, POINTS * side.plane))
                    for row, value in enumerate(values):
                        store(half_done, row * POINTS + column, value)
                frame = _frame(side, maps, case, t, group.first_channel + vector)
                _fetch_ahead(side, frame, top, left)
                for row in range(min(TILE, side.height - top)):
                    for column, value in enumerate(gather_outputs(load_points(half_done, row * POINTS, 1))):
                        if left + column < side.width:
                            store(frame, ((top + row) * side.width + left + column) * side.channels, value)
