"""Enhancement representation learning (III-A.1): six convolutions and spatial pyramid pooling, frame by frame."""

import dataclasses
import importlib
from types import ModuleType
from typing import Any

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from hitan_jax.kernels.plain import Affine
from hitan_jax.model.batch_norm import Sums, batch_norm
from hitan_jax.model.layers import pytorch_uniform

CHANNELS = (8, 8, 16, 16, 32, 32)
POOLED_LAYERS = (2, 4)

_OPERATIONS = {"kernels": "cpu.operations", "plain": "plain", "packed": "packed"}


@dataclasses.dataclass(frozen=True)
class Arithmetic:
    """How the backbone is computed. It changes results by rounding only, and no weight's name or shape."""

    convolution: str = "plain"
    precision: str = "float32"
    batch_axis: str | None = None
    """The `pmap` axis over which a batch is split."""

    @property
    def operations(self) -> ModuleType:
        # Imported on use, so that a GPU machine never loads Numba.
        return importlib.import_module(f"hitan_jax.kernels.{_OPERATIONS[self.convolution]}")


class NormedConvolution(nn.Module):
    """A 3×3 convolution and its BatchNorm, which is returned for the next layer to apply as it reads."""

    inputs: int
    outputs: int
    pool: bool
    arithmetic: Arithmetic

    @nn.compact
    def __call__(
        self, maps: Any, previous: Affine | None, valid: Float[Array, "frames"], pixels: int, train: bool
    ) -> tuple[Any, Affine]:
        kernel = self.param("kernel", pytorch_uniform, (3, 3, self.inputs, self.outputs))
        gain = self.param("scale", nn.initializers.ones, (self.outputs,))

        # With a negative gain's sign moved into the filter, BatchNorm and ReLU keep the order of values. Max-pooling
        # can then come before them, and the next layer reads a quarter as much.
        sign = jnp.where(gain < 0, -1, 1).astype(gain.dtype)
        convolve = self.arithmetic.operations.convolve
        maps, total, squares = convolve(maps, previous, kernel * sign[None, None, None], valid, self.pool)
        sums = Sums(sign * total, squares, valid.sum() * pixels) if train else None
        scale, shift = batch_norm(self, gain, sums, self.arithmetic.batch_axis)
        return maps, Affine(sign * scale, shift)


class Backbone(nn.Module):
    arithmetic: Arithmetic

    def __call__(
        self, frames: Float[Array, "frames height width"], valid: Bool[Array, "frames"], train: bool
    ) -> Float[Array, "frames 672"]:
        """Features are ordered by pyramid bin, then by channel. Frames that are not `valid` count in no statistic."""
        maps, affine = self.maps(frames, valid, train)
        with jax.named_scope("spp"):
            maxima = self.arithmetic.operations.pyramid(maps, len(frames))
            return nn.relu(maxima * affine.scale[None, None] + affine.shift[None, None]).reshape(len(frames), -1)

    @nn.compact
    def maps(
        self, frames: Float[Array, "frames height width"], valid: Bool[Array, "frames"], train: bool
    ) -> tuple[Any, Affine]:
        """The last convolution's output, in the layout of `arithmetic.operations`, and its BatchNorm."""
        chex.assert_shape(frames, (len(valid), None, None))
        _, height, width = frames.shape
        chex.assert_scalar_non_negative(min(height, width) - 2 ** len(POOLED_LAYERS))
        operations = self.arithmetic.operations
        with jax.named_scope("sampling"):
            maps, affine = operations.arrange(frames.astype(self.arithmetic.precision)), None
        for number, (inputs, outputs) in enumerate(zip((1, *CHANNELS), CHANNELS, strict=False), start=1):
            layer = NormedConvolution(inputs, outputs, number in POOLED_LAYERS, self.arithmetic, name=f"conv{number}")
            maps, affine = layer(maps, affine, valid.astype(frames.dtype), height * width, train)
            if layer.pool:
                height, width = height // 2, width // 2
        assert affine is not None
        return maps, affine
