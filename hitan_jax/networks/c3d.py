"""C3D (Tran et al., ICCV 2015), as HiTAN's supplement sizes it. BatchNorm and the dense layers' width are ours."""

import chex
import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, UInt32

from hitan_jax.kernels.plain import pyramid
from hitan_jax.model.backbone import Arithmetic
from hitan_jax.model.base import ClipClassifier
from hitan_jax.model.descriptors import starting_at_zero
from hitan_jax.model.layers import Dropout, Linear
from hitan_jax.networks.convolutions import BatchNorm, Convolution, Maps, halving
from hitan_jax.tasks import Task
from hitan_jax.training.optimiser import Optimiser

CHANNELS = (32, 64, 128, 256)


class PooledConvolutions(nn.Module):
    """Layers of a convolution of three taps along each axis, BatchNorm, ReLU and a pooling that halves each axis."""

    channels: tuple[int, ...]
    arithmetic: Arithmetic

    @nn.compact
    def __call__(self, maps: Maps, valid: Bool[Array, "batch"], train: bool) -> Maps:
        for number, outputs in enumerate(self.channels, start=1):
            maps = Convolution(outputs, (3,) * (maps.ndim - 2), self.arithmetic, name=f"conv{number}")(maps)
            maps = BatchNorm(self.arithmetic, relu=True, pool=halving(maps), name=f"norm{number}")(maps, valid, train)
        return maps


class Backbone(PooledConvolutions):
    def __call__(
        self, clips: Float[Array, "batch time height width"], valid: Bool[Array, "batch"], train: bool
    ) -> Maps:
        chex.assert_rank(clips, 4)
        return super().__call__(clips[..., None], valid, train)


class C3D(ClipClassifier):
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
        batch, settings = len(clips), self.architecture
        chex.assert_shape(sizes, (batch, 2))
        valid = jnp.ones(batch, bool) if valid is None else valid
        dropout = Dropout(dropout_seeds, settings.dropout)
        maps = Backbone(CHANNELS, self.arithmetic, name="backbone")(clips, valid, train).astype(clips.dtype)
        features = pyramid(maps.max(axis=1), batch).reshape(batch, -1)  # each bin spans all that is left of time

        first, second = (Linear(settings.width, name=f"dense{number}") for number in (1, 2))
        hidden = first(features)
        if settings.use_size:
            hidden += starting_at_zero(settings.width, name="size")(sizes)
        hidden = dropout(nn.relu(hidden), first)
        hidden = dropout(nn.relu(second(hidden)), second)
        return Linear(self.labels, name="label_head")(hidden)


class C3DTask(Task):
    module = C3D
    optimiser = Optimiser("sgd", drop_after=10, of_epochs=30, drops_again=True)

    def backbone(self) -> nn.Module:
        return Backbone(CHANNELS, self.model.arithmetic)
