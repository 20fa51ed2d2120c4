"""A reconstruction of DWFN. Only its supplement is at hand, which gives the inputs and the training but no layers."""

from collections.abc import Iterator
from typing import Any

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt8, UInt32

from hitan_jax.model.base import ClipClassifier
from hitan_jax.model.descriptors import starting_at_zero
from hitan_jax.model.layers import Dropout, Linear
from hitan_jax.networks.c3d import PooledConvolutions
from hitan_jax.settings import Architecture
from hitan_jax.tasks import Task
from hitan_jax.training.optimiser import Optimiser
from hitan_jax.training.sampling import Batch, Bits, Block, batch_of, uniform

Planes = Float[Array, "batch size size planes"]
"""A case is a stack of pictures, whose kinds `plane_kinds` lists. They are stored as uint8."""

CHANNELS = (16, 32, 64, 128)
CONTRAST, RUNOFF, RIGHTWARD, DOWNWARD, BMODE = range(5)
NO_FLOW, LEVELS_PER_PIXEL = 128, 16
"""How a flow is stored in a byte."""
LARGEST_SHIFT = LARGEST_ZOOM = 0.05


def plane_kinds(architecture: Architecture) -> Int[np.ndarray, "planes"]:
    """Frame by frame the contrast, its runoff map and the two parts of its flow; then one B-mode picture."""
    moving = [CONTRAST, RUNOFF, RIGHTWARD, DOWNWARD] if architecture.use_watershed else [CONTRAST]
    return np.array([*moving * architecture.frames, *[BMODE] * architecture.use_bmode])


class DWFN(ClipClassifier):
    """A 3D branch on the contrast view and a 2D one on the B-mode view, whose mean features are concatenated."""

    @nn.nowrap
    def example_inputs(self) -> dict[str, Any]:
        planes = jax.ShapeDtypeStruct((1, 16, 16, len(plane_kinds(self.architecture))), "f")
        return super().example_inputs() | {"clips": planes}

    @nn.compact
    def __call__(
        self,
        clips: Planes,
        sizes: Float[Array, "batch 2"],
        *,
        train: bool = False,
        valid: Bool[Array, "batch"] | None = None,
        dropout_seeds: UInt32[Array, "batch"] | None = None,
    ) -> Float[Array, "batch labels"]:
        batch, settings, kinds = len(sizes), self.architecture, plane_kinds(self.architecture)
        chex.assert_shape(clips, (batch, None, None, len(kinds)))
        valid = jnp.ones(batch, bool) if valid is None else valid

        def branch(name: str, maps: Array) -> Float[Array, "batch channels"]:
            maps = PooledConvolutions(CHANNELS, self.arithmetic, name=name)(maps, valid, train)
            return maps.astype(clips.dtype).reshape(batch, -1, CHANNELS[-1]).mean(axis=1)

        moving = clips[..., : np.sum(kinds != BMODE)].reshape(*clips.shape[:3], settings.frames, -1)
        features = [branch("backbone", jnp.moveaxis(moving, 3, 1))]
        if settings.use_bmode:
            features.append(branch("bmode_backbone", clips[..., -1:]))
        hidden = Linear(settings.width, name="fusion")(jnp.concatenate(features, axis=1))
        if settings.use_size:
            hidden += starting_at_zero(settings.width, name="size")(sizes)
        return Linear(self.labels, name="label_head")(Dropout(dropout_seeds, settings.dropout)(nn.relu(hidden), self))


def warp(
    planes: Planes, kinds: Int[np.ndarray, "planes"], zoom: Float[Array, "batch 2"], shift: Float[Array, "batch 2"]
) -> Planes:
    """Zooms about the centre, where a negative zoom mirrors, then shifts by a share of the size.

    Both are (down, right). Interpolation is linear, with zeros outside, but a runoff map takes the nearest pixel. It
    then stays binary as it is in testing. A flow is a distance, so it is zoomed too.
    """
    batch, size, _, _ = planes.shape
    chex.assert_shape(planes, (batch, size, size, len(kinds)))
    chex.assert_shape([zoom, shift], (batch, 2))
    centre = (size - 1) / 2
    sources = centre + (jnp.arange(size)[None, None] - centre - size * shift[..., None]) / zoom[..., None]
    cases, warped = jnp.arange(batch)[:, None, None], jnp.zeros_like(planes)
    for rows, row_shares in _neighbours(sources[:, 0, :, None], size, kinds):
        for columns, column_shares in _neighbours(sources[:, 1, None, :], size, kinds):
            corner = jnp.asarray(planes).at[cases, rows, columns].get(mode="promise_in_bounds")
            warped += corner * row_shares * column_shares
    factors = jnp.select([kinds[None] == DOWNWARD, kinds[None] == RIGHTWARD], [zoom[:, :1], zoom[:, 1:]], 1.0)
    return warped * factors[:, None, None]


def _neighbours(
    places: Float[Array, "batch rows columns"], size: int, kinds: Int[np.ndarray, "planes"]
) -> Iterator[tuple[Int[Array, "batch rows columns"], Float[Array, "batch rows columns planes"]]]:
    """The pixel on each side of every place, and its share in each plane, which is zero beyond the picture."""
    before = jnp.floor(places)
    onward = (places - before)[..., None]
    onward = jnp.where((kinds == RUNOFF)[None, None, None], onward >= 0.5, onward)
    for pixels, shares in (before, 1 - onward), (before + 1, onward):
        within = pixels.clip(0, size - 1)
        yield within.astype(jnp.int32), jnp.where((pixels == within)[..., None], shares, 0)


class DWFNTask(Task):
    """The supplement's section 4."""

    module = DWFN
    optimiser = Optimiser("adam", factor=1, patience=20)

    def batch(self, block: Block, rows: Int[Array, "batch"], bits: Bits | None) -> Batch:
        chex.assert_type(block.clips, jnp.uint8)
        stored, kinds = jnp.asarray(block.clips)[jnp.maximum(rows, 0)], plane_kinds(self.model.architecture)
        # Each branch's planes are made apart, so that the compiler need not join them only to part them again.
        moving = np.sum(kinds != BMODE)
        parts = [_drawn(stored[..., part], kinds[part], bits) for part in (slice(moving), slice(moving, None))]
        return batch_of(block, rows, jnp.concatenate(parts, axis=-1))


def _drawn(
    stored: UInt8[Array, "batch size size planes"], kinds: Int[np.ndarray, "planes"], bits: Bits | None
) -> Planes:
    zero = np.where(np.isin(kinds, (RIGHTWARD, DOWNWARD)), NO_FLOW, 0).astype(np.float32)
    planes = (stored - zero[None, None, None]) / 255
    if bits is None or len(kinds) == 0:
        return planes
    side, scale, shift = jnp.split(2 * uniform(bits, 4) - 1, [1, 2], axis=1)
    zoom = 1 + LARGEST_ZOOM * scale
    return warp(planes, kinds, jnp.hstack([zoom, jnp.where(side < 0, -zoom, zoom)]), LARGEST_SHIFT * shift)
