"""Maps as the CPU kernels hold them, with frames side by side in vector lanes; and the ways in and out."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from hitan_jax.kernels.cpu.compiler import LANES
from hitan_jax.kernels.cpu.ffi import launch
from hitan_jax.kernels.cpu.interleave import bytes_into_lanes, into_lanes, out_of_lanes
from hitan_jax.kernels.cpu.plan import STRIPS
from hitan_jax.kernels.cpu.stem import frame_line, frames_into_lanes

# Strips need more rows at their borders, so they must save at least this share of the work.
_WORTH_STRIPS = 0.15


def _static() -> Any:
    return dataclasses.field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Maps:
    values: Float[Array, "groups rows channels width frames strips"]
    """The last two axes are the lanes."""
    height: int = _static()
    """Of a whole frame. Its strips together may have more rows."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Frames:
    """Grey frames as `stem` takes them. With `filters`, they stand for the first layer's output."""

    values: Float[Array, "groups rows+2 line lanes"]
    filters: Float[Array, "channels columns rows"] | None
    height: int = _static()
    shape: tuple[int, ...] = _static()
    """That of the `Maps` that they stand for."""


def strip_tops(shape: tuple[int, ...]) -> Float[np.ndarray, "lanes"]:
    """The row of its frame at which each lane starts."""
    return (np.arange(LANES) % shape[-1] * shape[1]).astype(np.float32)


def _shape(count: int, height: int, width: int, channels: int, pools: int) -> tuple[int, ...]:
    whole = -(-count // LANES), height, channels, width, LANES, 1
    rows = -(-height // (2**pools * STRIPS)) * 2**pools
    cut = -(-count * STRIPS // LANES), rows, channels, width, LANES // STRIPS, STRIPS
    return cut if cut[0] * rows <= (1 - _WORTH_STRIPS) * whole[0] * height else whole


def arrange(frames: Float[Array, "frames height width"]) -> Frames:
    chex.assert_rank(frames, 3)
    count, height, width = frames.shape
    groups, rows, *_, strips = shape = _shape(count, height, width, channels=1, pools=2)
    line, options = frame_line.py_func(width), (count, height, width, strips, rows)
    inputs, outputs = [jax.lax.stop_gradient(frames)], [(groups, rows + 2, line, LANES)]
    [values] = launch(frames_into_lanes, options, inputs, outputs, tasks=groups, scratch_vectors=line)
    return Frames(values, None, height, shape)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _exchange(shape: tuple[int, ...], back: bool, maps: Array) -> Array:
    """To the lanes' `shape` from whole groups of frames, or `back`. XLA's own transpose is several times slower."""
    groups, rows, channels, width, frames, strips = shape
    result = (groups * frames, strips * rows, width, channels) if back else shape
    kernel, dtype = (
        (bytes_into_lanes, np.int8) if maps.dtype == np.int8 else (out_of_lanes if back else into_lanes, np.float32)
    )
    options = rows, width, channels
    return launch(kernel, options, [maps], [result], tasks=groups * rows, scratch_vectors=LANES, dtype=dtype)[0]


_exchange.defvjp(
    lambda shape, back, maps: (_exchange(shape, back, maps), None),
    lambda shape, back, _, gradient: (_exchange(shape, not back, gradient),),
)


def to_layout(maps: Float[Array, "frames height width channels"], pools: int) -> Maps:
    """It also takes int8, which becomes float32 on the way."""
    chex.assert_rank(maps, 4)
    count, height, width, channels = maps.shape
    _, rows, *_, frames, strips = shape = _shape(count, height, width, channels, pools)
    padded = jnp.pad(maps, [(0, -count % frames), (0, strips * rows - height), (0, 0), (0, 0)])
    return Maps(_exchange(shape, False, padded), height)


def from_layout(maps: Maps, frames: int) -> Float[Array, "frames height width channels"]:
    chex.assert_axis_dimension(maps.values, 0, -(-frames * maps.shape[-1] // LANES))
    return _exchange(maps.shape, True, maps.values)[:frames, : maps.height]


def concatenate(pieces: Sequence[Maps]) -> Maps:
    return jax.tree.map(lambda *values: jnp.concatenate(values, axis=2), *pieces)
