"""From a block of stored clips to a batch: frame sampling and augmentation (III-C.4), in compiled code."""

from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped, UInt32

PADDING = -1
"""In place of a case's row, fills a batch without counting in any statistic, loss or metric."""
LATEST_START = 10
TURNS = (
    lambda image: image,
    np.fliplr,
    np.flipud,
    lambda image: np.rot90(image, 1),
    lambda image: np.rot90(image, 2),
    lambda image: np.rot90(image, 3),
)


Bits = UInt32[Array, "batch 3"]
"""All that is random about each case in a step. The last column seeds its dropout."""


class Block(NamedTuple):
    """The cases that are on the device. A task leaves out the columns that it has no use for."""

    clips: Shaped[Array | np.ndarray, "cases ..."]
    """For most tasks uint8, as `[cases, key_frames, size, size]`, perhaps with channels after that."""
    sizes: Float[Array | np.ndarray, "cases 2"] | Any = None
    labels: Int[Array | np.ndarray, "cases"] | Any = None
    groups: Int[Array | np.ndarray, "cases"] | Any = None
    times: Float[Array | np.ndarray, "cases key_frames"] | Any = None


class Draws(NamedTuple):
    start: Int[Array, "batch"]
    turn: Int[Array, "batch"]


class Batch(NamedTuple):
    clips: Float[Array, "batch ..."]
    sizes: Float[Array, "batch 2"]
    labels: Int[Array, "batch ..."]
    groups: Int[Array, "batch"]
    valid: Bool[Array, "batch"]
    times: Float[Array, "batch time"] | Any = None


def draw(bits: Bits, spare_frames: int) -> Draws:
    """`spare_frames` is how many more frames a clip holds than are sampled."""
    chex.assert_shape(bits, (None, 3))
    starts = max(0, min(LATEST_START, spare_frames)) + 1
    return Draws((bits[:, 0] % starts).astype(jnp.int32), (bits[:, 1] % len(TURNS)).astype(jnp.int32))


def uniform(bits: Bits, count: int) -> Float[Array, "batch count"]:
    """More numbers in [0, 1) for each case, for a task with augmentations of its own."""
    chex.assert_shape(bits, (None, 3))
    keys = jax.random.wrap_key_data(bits[:, :2], impl="threefry2x32")
    return jax.vmap(lambda key: jax.random.uniform(key, (count,)))(keys)


def frame_indices(start: Int[Array, "batch"], key_frames: int, frames: int) -> Int[Array, "batch frames"]:
    """Spreads `frames` evenly from `start` to the last key frame, rounding halves up."""
    chex.assert_rank(start, 1)
    gaps = max(1, frames - 1)
    return start[:, None] + (2 * jnp.arange(frames)[None] * (key_frames - 1 - start[:, None]) + gaps) // (2 * gaps)


def batch_of(block: Block, rows: Int[Array, "batch"], clips: Array, times: Array | None = None) -> Batch:
    """Joins what a task has made of the rows' clips to their other columns."""
    chex.assert_equal_shape_prefix([rows, clips], 1)
    columns = jax.tree.map(lambda column: jnp.asarray(column)[jnp.maximum(rows, 0)], block[1:4])
    return Batch(clips, columns[0], columns[1], columns[2], rows != PADDING, times)


def sample(block: Block, rows: Int[Array, "batch"], frames: int, draws: Draws | None = None) -> Batch:
    """The batch of the given rows. Without `draws`, each clip is sampled from its first frame and not turned."""
    cases, key_frames, size, _, *channels = block.clips.shape
    chex.assert_shape(block.clips, (cases, key_frames, size, size, *channels))
    chex.assert_type(block.clips, jnp.uint8)
    start = jnp.zeros_like(rows) if draws is None else draws.start
    places = jnp.maximum(rows, 0)[:, None], frame_indices(start, key_frames, frames)
    clips = jnp.asarray(block.clips)[places]
    if draws is not None:
        pixels = np.arange(size * size, dtype=np.int32).reshape(size, size)
        sources = jnp.asarray(np.stack([turn(pixels).ravel() for turn in TURNS]))[draws.turn]
        flat = clips.reshape(len(rows), frames, -1, *channels)
        sources = sources.reshape(len(rows), 1, -1, *[1] * len(channels))
        clips = jnp.take_along_axis(flat, sources, axis=2, mode="promise_in_bounds").reshape(clips.shape)
    times = None if block.times is None else jnp.asarray(block.times)[places]
    return batch_of(block, rows, clips / np.float32(255), times)
