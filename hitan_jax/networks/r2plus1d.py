"""R(2+1)D (Tran et al., CVPR 2018), as HiTAN's supplement sizes it. The stem's width and the head are ours."""

import chex
import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, UInt32

from hitan_jax.model.backbone import Arithmetic
from hitan_jax.model.base import ClipClassifier
from hitan_jax.model.descriptors import starting_at_zero
from hitan_jax.model.layers import Linear
from hitan_jax.networks.convolutions import BatchNorm, Convolution, Maps
from hitan_jax.tasks import Task
from hitan_jax.training.optimiser import Optimiser

STEM, CHANNELS = 32, (32, 64, 128, 256)


def middle_channels(inputs: int, outputs: int) -> int:
    """As many as give the two factors the weights of one 3×3×3 filter, rounded down to whole vectors of 16."""
    return 27 * inputs * outputs // (9 * inputs + 3 * outputs) // 16 * 16


class Factored(nn.Module):
    """A 3×3×3 convolution of stride 2 as one within frames and one across them, with BatchNorm and ReLU between."""

    outputs: int
    arithmetic: Arithmetic

    @nn.compact
    def __call__(self, maps: Maps, valid: Bool[Array, "batch"], train: bool) -> Maps:
        chex.assert_rank(maps, 5)
        middle = middle_channels(maps.shape[-1], self.outputs)
        maps = Convolution(middle, (1, 3, 3), self.arithmetic, (1, 2, 2), name="spatial")(maps)
        maps = BatchNorm(self.arithmetic, relu=True, name="norm")(maps, valid, train)
        return Convolution(self.outputs, (3, 1, 1), self.arithmetic, (2, 1, 1), name="temporal")(maps)


class Backbone(nn.Module):
    arithmetic: Arithmetic

    @nn.compact
    def __call__(
        self, clips: Float[Array, "batch time height width"], valid: Bool[Array, "batch"], train: bool
    ) -> Maps:
        chex.assert_rank(clips, 4)
        maps = Convolution(STEM, (1, 7, 7), self.arithmetic, (1, 2, 2), name="conv0")(clips[..., None])
        maps = BatchNorm(self.arithmetic, relu=True, name="norm0")(maps, valid, train)
        for number, outputs in enumerate(CHANNELS, start=1):
            maps = Factored(outputs, self.arithmetic, name=f"conv{number}")(maps, valid, train)
            maps = BatchNorm(self.arithmetic, relu=True, name=f"norm{number}")(maps, valid, train)
        return maps


class R2Plus1D(ClipClassifier):
    @nn.compact
    def __call__(
        self,
        clips: Float[Array, "batch time height width"],
        sizes: Float[Array, "batch 2"],
        *,
        train: bool = False,
        valid: Bool[Array, "batch"] | None = None,
        dropout_seeds: UInt32[Array, "batch"] | None = None,
    ) -> Float[Array, "batch labels"]:
        chex.assert_shape(sizes, (len(clips), 2))
        valid = jnp.ones(len(clips), bool) if valid is None else valid
        maps = Backbone(self.arithmetic, name="backbone")(clips, valid, train)
        features = maps.astype(clips.dtype).mean(axis=(1, 2, 3))
        if self.architecture.use_size:
            features += starting_at_zero(CHANNELS[-1], name="size")(sizes)
        return Linear(self.labels, name="label_head")(features)


class R2Plus1DTask(Task):
    module = R2Plus1D
    backbone_halvings = 1 + len(CHANNELS)
    # After 12 of its 40 epochs next to nothing is left of the rate, so only a run shorter than that drops sooner.
    optimiser = Optimiser("sgd", drop_after=4, of_epochs=12, drops_again=True)

    def backbone(self) -> nn.Module:
        return Backbone(self.model.arithmetic)
