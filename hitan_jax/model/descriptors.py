"""From frames to their descriptors G (III-A.1), which HiTAN, TCN and CNN-LSTM all start from."""

import chex
import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from hitan_jax.model.attention import Descriptors
from hitan_jax.model.backbone import Backbone
from hitan_jax.model.base import ClipClassifier
from hitan_jax.model.layers import Linear

Clips = Float[Array, "batch time height width"]
Features = Float[Array, "frames features"]


def starting_at_zero(width: int, name: str) -> nn.Dense:
    return nn.Dense(width, use_bias=False, kernel_init=nn.initializers.zeros, name=name)


class DescriptorClassifier(ClipClassifier):
    """These methods make layers of the module itself, so they are called from its compact method."""

    @nn.nowrap
    def features(
        self, clips: Clips, valid: Bool[Array, "batch"] | None, train: bool, name: str = "backbone"
    ) -> Features:
        chex.assert_rank(clips, 4)
        batch, time, *frame = clips.shape
        valid = jnp.ones(batch, bool) if valid is None else valid
        return Backbone(self.arithmetic, name=name)(clips.reshape(-1, *frame), valid.repeat(time), train)

    @nn.nowrap
    def describe(self, features: Features, sizes: Float[Array, "batch 2"], batch: int) -> Descriptors:
        chex.assert_shape(sizes, (batch, 2))
        width = self.architecture.width
        descriptors = Linear(width, name="descriptor")(features).reshape(batch, -1, width)
        if self.architecture.use_size:
            descriptors += starting_at_zero(width, "size")(sizes)[:, None]
        return descriptors
