"""Temporal aggregation: NLTA (Eq. 1-3) and LGTA (Eq. 4-8)."""

from typing import NamedTuple

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from hitan_jax.model.layers import Dropout, Linear

Descriptors = Float[Array, "batch time width"]
Attention = Float[Array, "batch time time"]


class Projection(nn.Module):
    """One of U, V, P and H, with the LayerNorm and dropout that follow each."""

    biases: bool
    first_gain: float = 1.0

    @nn.compact
    def __call__(self, values: Descriptors, dropout: Dropout) -> Descriptors:
        values = Linear(values.shape[-1], use_bias=self.biases, name="linear")(values)
        gain = nn.initializers.constant(self.first_gain)
        return dropout(nn.LayerNorm(epsilon=1e-5, scale_init=gain, name="norm")(values), self)


class NonLocal(nn.Module):
    """Adds to each frame what it gathers from all frames: Eq. 1-2, and Eq. 6-7 row by row."""

    biases: bool

    @nn.compact
    def __call__(
        self, frames: Descriptors, dropout: Dropout, prior: Float[Array, "batch time"] | None = None
    ) -> tuple[Descriptors, Attention]:
        """`prior` is added to the logits of attending to each frame, so that -∞ leaves a frame out."""
        chex.assert_rank(frames, 3)
        # The paper has no 1/√d, so it goes into U's first gain, or the softmax would start saturated.
        queries = Projection(self.biases, frames.shape[-1] ** -0.5, name="U")(frames, dropout)
        keys = Projection(self.biases, name="V")(frames, dropout)
        values = Projection(self.biases, name="P")(frames, dropout)
        logits = queries @ keys.swapaxes(1, 2)
        attention = nn.softmax(logits if prior is None else logits + prior[:, None])
        return frames + Projection(self.biases, name="H")(attention @ values, dropout), attention


class NLTA(nn.Module):
    biases: bool

    @nn.compact
    def __call__(self, frames: Descriptors, dropout: Dropout) -> tuple[Float[Array, "batch width"], Attention]:
        updated, attention = NonLocal(self.biases, name="attend")(frames, dropout)
        return updated.mean(axis=1), attention


def top_d_mask(scores: Float[Array, "batch time"], d: Int[Array, ""]) -> Bool[Array, "batch time"]:
    """Marks the `d` highest scores; a tie goes to the earlier frame. `d` is traced, so changing it compiles nothing."""
    chex.assert_rank(scores, 2)
    own, other = scores[:, :, None], scores[:, None, :]
    earlier = jnp.tri(scores.shape[1], k=-1, dtype=bool)[None]
    return ((other > own) | ((other == own) & earlier)).sum(axis=-1) < d


class Selection(NamedTuple):
    scores: Float[Array, "batch time"] | None
    selected: Bool[Array, "batch time"] | None
    attention: Attention


class LGTA(nn.Module):
    """Attends from the D most telling frames to all. Every row is computed and the rest masked, so shapes are fixed."""

    biases: bool
    straight_through: bool
    reach: str = "local-global"
    """The ablations attend from the selected to the selected (`local-local`), or from all to them (`global-local`)."""

    @nn.compact
    def __call__(
        self, frames: Descriptors, guide: Float[Array, "batch width"], d: Int[Array, ""], dropout: Dropout
    ) -> tuple[Float[Array, "batch width"], Selection]:
        batch, _, width = frames.shape
        chex.assert_shape(guide, (batch, width))
        guidance = Linear(width, use_bias=self.biases, name="F")(guide)
        logits = (frames * guidance[:, None]).sum(axis=-1)
        scores = nn.softmax(logits)
        selected = top_d_mask(logits, d)  # the softmax could round distinct logits into ties
        nudge = scores - jax.lax.stop_gradient(scores) if self.straight_through else 0  # zero, with a gradient
        prior = None if self.reach == "local-global" else jnp.where(selected, nudge, -jnp.inf)
        updated, attention = NonLocal(self.biases, name="attend")(frames, dropout, prior)
        selection = Selection(scores, selected, attention)
        if self.reach == "global-local":
            return updated.mean(axis=1), selection
        return ((selected.astype(frames.dtype) + nudge)[..., None] * updated).sum(axis=1) / d, selection
