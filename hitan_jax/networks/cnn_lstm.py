"""The paper's rival CNN-LSTM: two LSTM layers over the frames' descriptors."""

import dataclasses

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, UInt32

from hitan_jax.model.descriptors import Clips, DescriptorClassifier
from hitan_jax.model.layers import Dropout, Linear, pytorch_uniform
from hitan_jax.networks.convolutions import BatchNorm
from hitan_jax.runtime import on_cpu
from hitan_jax.tasks import Task
from hitan_jax.training.optimiser import Optimiser

WIDTH = 64
UNROLLED_ON_GPU = 32
"""Steps to a turn of the loop. A GPU would otherwise spend more time on the turns than on the steps."""

State = Float[Array, "batch 64"]


class LSTM(nn.Module):
    """One layer, with the gates in PyTorch's order. Flax's cells would multiply the inputs inside the loop."""

    @nn.compact
    def __call__(self, frames: Float[Array, "batch time inputs"]) -> Float[Array, "batch time 64"]:
        chex.assert_rank(frames, 3)
        recurrent = self.param("kernel", pytorch_uniform, (WIDTH, 4 * WIDTH))

        def step(carry: tuple[State, State], driven: Array) -> tuple[tuple[State, State], State]:
            hidden, cell = carry
            admit, keep, candidate, emit = jnp.split(driven + hidden @ recurrent, 4, axis=-1)
            cell = nn.sigmoid(keep) * cell + nn.sigmoid(admit) * nn.tanh(candidate)
            hidden = nn.sigmoid(emit) * nn.tanh(cell)
            return (hidden, cell), hidden

        driven = Linear(4 * WIDTH, name="input")(frames.swapaxes(0, 1))
        rest = jnp.zeros_like(driven[0, :, :WIDTH])
        _, hidden = jax.lax.scan(step, (rest, rest), driven, unroll=1 if on_cpu() else UNROLLED_ON_GPU)
        return hidden.swapaxes(0, 1)


class CNNLSTM(DescriptorClassifier):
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
        first, second = LSTM(name="lstm1"), LSTM(name="lstm2")
        valid = jnp.ones(len(clips), bool) if valid is None else valid
        descriptors = self.describe(self.features(clips, valid, train), sizes, len(clips))
        # At the recipe's rate, an offset that all frames share otherwise saturates the gates within a few steps.
        norm = BatchNorm(dataclasses.replace(self.arithmetic, convolution="plain"), name="norm")
        hidden = second(dropout(first(dropout(norm(descriptors, valid, train), self)), first))
        return Linear(self.labels, name="label_head")(hidden.mean(axis=1))


class CNNLSTMTask(Task):
    module = CNNLSTM
    optimiser = Optimiser(drop_after=10, of_epochs=40, drops_again=True)
