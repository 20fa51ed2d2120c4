"""CEUS-Net at work: trained on random patches of views, and applied to views in overlapping tiles."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, ClassVar

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int, Int8

from hitan_jax.model.weights import Weights
from hitan_jax.networks.ceus_net import FRAMES, STRIDE, CeusNet
from hitan_jax.runtime import choose_arithmetic, exact_float32
from hitan_jax.settings import Execution, Recipe
from hitan_jax.tasks import Task
from hitan_jax.training.optimiser import Optimiser
from hitan_jax.training.sampling import Batch, Bits, Block, batch_of, uniform

View = Int8[np.ndarray, "height width frames"]
"""Greys, less that of the tissue at large in the same frame."""

PATCH, TILE, BATCH = 128, 256, 4
LEARNING_RATE, DECAY, MOMENTUM = 1e-2, 0.995, 0.9
LARGEST_TURN, LARGEST_LOG_SCALE, OVERHANG = math.radians(20), 0.25, 16


@dataclasses.dataclass(frozen=True)
class AnnealedRmsProp(Optimiser):
    """RMSProp with momentum, whose rate falls along half a cosine."""

    @property
    def transformation(self) -> optax.GradientTransformation:
        return optax.chain(optax.scale_by_rms(DECAY, bias_correction=True), optax.ema(MOMENTUM, debias=False))

    def rate(self, recipe: Recipe, epoch: int) -> float:
        return recipe.learning_rate * (1 + math.cos(math.pi * (epoch - 1) / recipe.epochs)) / 2


@dataclasses.dataclass(frozen=True)
class DetectionTask(Task):
    """A block's `clips` are views, with the mask as one more channel. Each fills its `sizes` from the top left."""

    model: Any = dataclasses.field(default_factory=CeusNet)
    optimiser: ClassVar[Optimiser] = AnnealedRmsProp("rmsprop")

    def batch(self, block: Block, rows: Int[Array, "batch"], bits: Bits | None) -> Batch:
        """A patch of each view, mirrored, turned and scaled at random. Without `bits`, the one around the nodule."""
        chex.assert_shape(block.clips, (None, None, None, FRAMES + 1))
        views, cases = jnp.asarray(block.clips), jnp.maximum(rows, 0)
        extents = jnp.asarray(block.sizes)[cases]
        down, across = _around_nodule(views[cases, :, :, FRAMES]) if bits is None else _at_random(extents, bits)
        inside = (down >= 0) & (down < extents[:, 0, None, None]) & (across >= 0) & (across < extents[:, 1, None, None])
        patches = views.at[cases[:, None, None], down, across].get(mode="clip", wrap_negative_indices=False)
        clips = jnp.where(inside[..., None], patches[..., :FRAMES], 0)
        return batch_of(block, rows, clips)._replace(labels=inside & (patches[..., FRAMES] > 0))

    def forward(self, weights: Weights, batch: Batch, d: Int[Array, ""], **mode: Any) -> Any:
        mode.pop("dropout_seeds", None)
        return self.model.apply(weights, batch.clips, **mode)

    def judge(
        self, outputs: Float[Array, "batch height width"], batch: Batch, coarse_weight: Float[Array, ""]
    ) -> tuple[Float[Array, "batch"], Float[Array, "batch"]]:
        """Cross-entropy plus a soft Dice loss, without which small nodules count for little. The score is Dice."""
        chex.assert_equal_shape([outputs, batch.labels])
        truth = batch.labels.astype(outputs.dtype)

        def dice(marked: Array) -> Array:
            return (2 * (marked * truth).sum(axis=(1, 2)) + 1) / ((marked + truth).sum(axis=(1, 2)) + 1)

        entropy = optax.sigmoid_binary_cross_entropy(outputs, truth).mean(axis=(1, 2))
        return entropy + 1 - dice(jax.nn.sigmoid(outputs)), dice((outputs > 0).astype(outputs.dtype))


def _at_random(extents: Float[Array, "batch 2"], bits: Bits) -> tuple[Array, Array]:
    """The row and column that each pixel of a patch is taken from."""
    chex.assert_shape(extents, (len(bits), 2))
    turn, scale, mirror, *shifts = 2 * uniform(bits, 5).T[..., None, None] - 1
    turn, scale = turn * LARGEST_TURN, jnp.exp(scale * LARGEST_LOG_SCALE)
    offsets = jnp.arange(PATCH) - (PATCH - 1) / 2
    down, across = offsets[None, :, None] * scale, offsets[None, None] * jnp.where(mirror < 0, -scale, scale)
    turned = jnp.cos(turn) * down + jnp.sin(turn) * across, jnp.cos(turn) * across - jnp.sin(turn) * down
    rows, columns = (
        jnp.floor(offset + side / 2 + shift * (jnp.maximum(side - PATCH, 0) / 2 + OVERHANG)).astype(jnp.int32)
        for offset, side, shift in zip(turned, extents.T[..., None, None], shifts, strict=True)
    )
    return rows, columns


def _around_nodule(masks: Int8[Array, "batch height width"]) -> tuple[Array, Array]:
    """As `_at_random`, about the nodule's fullest row and column."""
    chex.assert_rank(masks, 3)
    rows, columns = (masks.sum(axis=axis).argmax(axis=1)[:, None] + jnp.arange(PATCH)[None] for axis in (2, 1))
    return rows[:, :, None] - PATCH // 2, columns[:, None] - PATCH // 2


@functools.partial(jax.jit, static_argnums=0)
def _probabilities(model: CeusNet, weights: Weights, tiles: Int8[Array, "batch side side frames"]) -> Array:
    with exact_float32():
        logits: Any = model.apply(weights, tiles)
    return jax.nn.sigmoid(logits)


class Segmenter:
    """Applies trained weights in full float32, to views of any size."""

    def __init__(self, weights: Weights, longest_side: int, execution: Execution | None = None) -> None:
        """Tiles shrink to the `longest_side` that views will have, where that spares work."""
        self._model = CeusNet(choose_arithmetic(dataclasses.replace(execution or Execution(), precision="float32")))
        self._weights = jax.device_put(weights)
        self.tile = min(TILE, max(PATCH, math.ceil(longest_side / STRIDE) * STRIDE))

    def __call__(self, views: Sequence[View]) -> list[Float[np.ndarray, "height width"]]:
        """Each pixel's probability of being nodule: the mean over tiles that overlap by half."""
        pieces = [
            (number, rows, columns)
            for number, view in enumerate(views)
            for rows, columns in itertools.product(*map(self._spans, view.shape[:2]))
        ]
        totals, counts = ([np.zeros(view.shape[:2], np.float32) for view in views] for _ in range(2))
        for start in range(0, len(pieces), BATCH):
            group = list(enumerate(pieces[start : start + BATCH]))
            tiles = np.zeros((BATCH, self.tile, self.tile, FRAMES), np.int8)
            for place, (number, rows, columns) in group:
                tiles[place, rows[1], columns[1]] = views[number][rows[0], columns[0]]
            results = self.on_tiles(tiles)
            for place, (number, rows, columns) in group:
                totals[number][rows[0], columns[0]] += results[place, rows[1], columns[1]]
                counts[number][rows[0], columns[0]] += 1
        return [total / count for total, count in zip(totals, counts, strict=True)]

    def on_tiles(self, tiles: Int8[np.ndarray, "batch side side frames"]) -> Float[np.ndarray, "batch side side"]:
        return np.asarray(_probabilities(self._model, self._weights, tiles))

    def _spans(self, length: int) -> list[tuple[slice, slice]]:
        """Along one axis, each tile's part of the view and that part's place in the tile."""
        if length <= self.tile:
            margin = (self.tile - length) // 2
            return [(slice(length), slice(margin, margin + length))]
        starts = [*range(0, length - self.tile, self.tile // 2), length - self.tile]
        return [(slice(start, start + self.tile), slice(None)) for start in starts]
