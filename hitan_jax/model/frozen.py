"""What HiTAN gains when it reads a frozen encoder's features. Both parts are fitted to a fold, not trained."""

import chex
import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from hitan_jax.model.layers import Dropout

FEATURES = {"dinov2-small": 768, "resnet18": 512}
FEATURE_DROPOUT = 0.5
"""There are several times more features than training cases."""


class Standardiser(nn.Module):
    """Stands in the backbone's place."""

    @nn.compact
    def __call__(
        self, features: Float[Array, "batch time features"], dropout: Dropout
    ) -> Float[Array, "frames features"]:
        chex.assert_rank(features, 3)
        batch, _, count = features.shape
        mean = self.variable("batch_stats", "mean", jnp.zeros, (count,)).value
        scale = self.variable("batch_stats", "scale", jnp.ones, (count,)).value
        # One pattern for a whole clip, or its similar frames would fill each other's gaps.
        kept = Dropout(dropout.seeds, FEATURE_DROPOUT)(jnp.ones((batch, 1, count), features.dtype), self)
        return ((features - mean[None, None]) * scale[None, None] * kept).reshape(-1, count)


class Probe(nn.Module):
    """Blends the network's logits with those of a logistic regression on a clip's mean features.

    Its `share` is 0 until training is over, so the network learns, and its epoch is chosen, on its own.
    """

    @nn.compact
    def __call__(
        self, features: Float[Array, "batch time features *views"], logits: Float[Array, "batch labels"]
    ) -> Float[Array, "batch labels"]:
        chex.assert_equal_shape_prefix([features, logits], 1)
        means = features.mean(axis=1).reshape(len(features), -1)
        kernel = self.variable("batch_stats", "kernel", jnp.zeros, (means.shape[1], logits.shape[1])).value
        bias = self.variable("batch_stats", "bias", jnp.zeros, logits.shape[1:]).value
        share = self.variable("batch_stats", "share", jnp.zeros, (1,)).value[0]
        return (1 - share) * logits + share * (means @ kernel + bias[None])
