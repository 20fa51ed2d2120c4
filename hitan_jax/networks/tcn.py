"""The paper's rival TCN: causal, dilated convolutions over the frames' descriptors (Bai et al., arXiv:1803.01271)."""

import chex
import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, UInt32

from hitan_jax.model.descriptors import Clips, DescriptorClassifier
from hitan_jax.model.layers import Dropout, Linear
from hitan_jax.tasks import Task
from hitan_jax.training.optimiser import Optimiser

WIDTH = 64
DILATIONS = (1, 2, 4)


class CausalBlock(nn.Module):
    """Two convolutions, each over a frame and the one `dilation` before it, and a shortcut."""

    dilation: int

    @nn.compact
    def __call__(self, frames: Float[Array, "batch time inputs"], dropout: Dropout) -> Float[Array, "batch time 64"]:
        chex.assert_rank(frames, 3)
        values = frames
        for name in "conv1", "conv2":
            # As a matrix product, since XLA's convolutions are slow inside a loop on a CPU.
            earlier = jnp.pad(values, ((0, 0), (self.dilation, 0), (0, 0)))[:, : -self.dilation]
            convolution = Linear(WIDTH, name=name)
            values = dropout(nn.relu(convolution(jnp.concatenate([earlier, values], axis=-1))), convolution)
        return nn.relu(values + (frames if frames.shape[-1] == WIDTH else Linear(WIDTH, name="shortcut")(frames)))


class CausalStack(nn.Module):
    @nn.compact
    def __call__(self, frames: Float[Array, "batch time inputs"], dropout: Dropout) -> Float[Array, "batch time 64"]:
        for number, dilation in enumerate(DILATIONS, start=1):
            frames = CausalBlock(dilation, name=f"block{number}")(frames, dropout)
        return frames


class TCN(DescriptorClassifier):
    @nn.compact
    def __call__(
        self,
        clips: Clips,
        sizes: Float[Array, "batch 2"],
        *,
        train: bool = False,
        valid: Bool[Array, "batch"] | None = None,
        dropout_seeds: UInt32[Array, "batch"] | None = None,
    ) -> Float[Array, "batch labels"]:
        dropout = Dropout(dropout_seeds, self.architecture.dropout)
        descriptors = dropout(self.describe(self.features(clips, valid, train), sizes, len(clips)), self)
        return Linear(self.labels, name="label_head")(CausalStack(name="tcn")(descriptors, dropout).mean(axis=1))


class TCNTask(Task):
    module = TCN
    optimiser = Optimiser(drop_after=12, of_epochs=40)
