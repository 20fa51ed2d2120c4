"""Pre-training (III-C.5): a network's backbone and a mirrored decoder learn to reconstruct the clips."""

import dataclasses
from typing import Any, Self

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from hitan_jax.kernels.plain import Affine
from hitan_jax.model.backbone import CHANNELS, POOLED_LAYERS, Arithmetic, Backbone, NormedConvolution
from hitan_jax.model.weights import Weights
from hitan_jax.networks.convolutions import BatchNorm, Convolution
from hitan_jax.tasks import Task
from hitan_jax.training.optimiser import Optimiser
from hitan_jax.training.sampling import Batch, Bits, Block

Clips = Float[Array, "batch time height width *channels"]
LEARNING_RATE = 1e-3
LEAST_CHANNELS = 16
FIRST_GREY, GREY_SPREAD = 0.25, 0.2
LEVEL_GAIN = 10.0
"""Adam moves a weight by 0.001 a step, which would leave the mean grey wrong for all of a short pre-training."""


def enlarged(maps: Float[Array, "batch *space channels"], space: tuple[int, ...]) -> Array:
    """Undoes a halving of each axis that is shorter than in `space`, whichever way an odd length was rounded."""
    chex.assert_rank(maps, len(space) + 2)
    for axis, length in enumerate(space, start=1):
        if maps.shape[axis] < length:  # on a CPU, the gradients of `repeat` and of `pad` take longer than the network
            maps = jax.lax.collapse(jnp.stack([maps, maps], axis + 1), axis, axis + 2)
        while maps.shape[axis] < length:
            maps = jnp.concatenate([maps, jax.lax.index_in_dim(maps, -1, axis)], axis)
    return maps[(slice(None), *map(slice, space))]


class _Reconstructor(nn.Module):
    classifier: Task
    """Whose backbone is trained."""
    arithmetic: Arithmetic = Arithmetic()

    @nn.nowrap
    def example_inputs(self) -> dict[str, Any]:
        return {"clips": self.classifier.model.example_inputs()["clips"]}

    @nn.nowrap
    def squared_error(self, outputs: Array, clips: Clips) -> Float[Array, "batch"]:
        """`outputs` come from a BatchNorm, at mean 0 and spread 1, and are brought to grey levels here."""
        level = LEVEL_GAIN * self.param("level", nn.initializers.zeros, ())
        errors = FIRST_GREY + level + GREY_SPREAD * outputs.astype(clips.dtype).reshape(clips.shape) - clips
        return jnp.square(errors).reshape(len(clips), -1).mean(axis=1)


class FrameAutoencoder(_Reconstructor):
    """HiTAN's six convolutions, then the same six backwards, frame by frame. Of two views it takes the contrast."""

    @nn.compact
    def __call__(self, clips: Clips, train: bool = False, valid: Bool[Array, "batch"] | None = None) -> Array:
        """Each case's mean squared error."""
        clips = clips if clips.ndim == 4 else clips[..., 0]
        batch, time, height, width = clips.shape
        frames = clips.reshape(-1, height, width)
        counted = (jnp.ones(batch, bool) if valid is None else valid).repeat(time)
        operations = self.arithmetic.operations
        maps, affine = Backbone(self.arithmetic, name="backbone").maps(frames, counted, train)

        channels, halvings = (1, *CHANNELS), len(POOLED_LAYERS)
        for number in range(len(CHANNELS), 0, -1):
            halvings -= number in POOLED_LAYERS
            space = height >> halvings, width >> halvings
            if number in POOLED_LAYERS:
                maps = operations.to_layout(enlarged(operations.from_layout(maps, len(frames)), space), 0)
            layer = NormedConvolution(
                channels[number], channels[number - 1], False, self.arithmetic, name=f"mirror{number}"
            )
            maps, affine = layer(maps, affine, counted.astype(frames.dtype), space[0] * space[1], train)
        return self.squared_error(_applied(affine, operations.from_layout(maps, len(frames))), clips)


class ClipAutoencoder(_Reconstructor):
    """Any other backbone, then a convolution for each of its halvings. These span time if the backbone's did."""

    @nn.compact
    def __call__(self, clips: Clips, train: bool = False, valid: Bool[Array, "batch"] | None = None) -> Array:
        """Each case's mean squared error."""
        valid = jnp.ones(len(clips), bool) if valid is None else valid
        backbone = self.classifier.computed_with(self.arithmetic).backbone()
        assert backbone is not None
        maps = backbone.clone(parent=self, name="backbone")(clips, valid, train)
        chex.assert_rank(maps, 5)
        size = (3 if maps.shape[1] < clips.shape[1] else 1, 3, 3)
        for halvings in reversed(range(self.classifier.backbone_halvings)):
            space = [-(-length >> halvings) for length in clips.shape[1:4]]
            maps = enlarged(maps, (max(space[0], maps.shape[1]), *space[1:]))
            outputs = max(maps.shape[-1] // 2, LEAST_CHANNELS) if halvings else clips[0, 0, 0, 0].size
            maps = Convolution(outputs, size, self.arithmetic, name=f"mirror{halvings}")(maps)
            # The kernels would pad the last layer's few channels to a whole vector.
            arithmetic = self.arithmetic if halvings else dataclasses.replace(self.arithmetic, convolution="plain")
            maps = BatchNorm(arithmetic, relu=halvings > 0, name=f"norm{halvings}")(maps, valid, train)
        return self.squared_error(maps, clips)


def _applied(affine: Affine, maps: Float[Array, "frames height width channels"]) -> Array:
    return maps * affine.scale[None, None, None] + affine.shift[None, None, None]


class Reconstruction(Task):
    optimiser = Optimiser(factor=1)

    @classmethod
    def of(cls, classifier: Task) -> Self:
        module = FrameAutoencoder if classifier.backbone() is None else ClipAutoencoder
        return cls(module(classifier.computed_with(Arithmetic())))

    def batch(self, block: Block, rows: Int[Array, "batch"], bits: Bits | None) -> Batch:
        return self.model.classifier.batch(block, rows, bits)

    def forward(self, weights: Weights, batch: Batch, d: Int[Array, ""], **mode: Any) -> Any:
        mode.pop("dropout_seeds", None)
        return self.model.apply(weights, batch.clips, **mode)

    def judge(
        self, outputs: Float[Array, "batch"], batch: Batch, coarse_weight: Float[Array, ""]
    ) -> tuple[Float[Array, "batch"], Float[Array, "batch"]]:
        """The score is the share of a clip's variance that is explained."""
        spread = batch.clips.reshape(len(outputs), -1).var(axis=1)
        return outputs, 1 - outputs / jnp.maximum(spread, 1e-4)


def with_backbone(weights: Weights, pretrained: Weights) -> Weights:
    """The classifier's `weights`, with the auto-encoder's backbone and its running statistics."""
    chex.assert_trees_all_equal_shapes(weights["params"]["backbone"], pretrained["params"]["backbone"])
    return {kind: tree | {"backbone": pretrained[kind]["backbone"]} for kind, tree in weights.items()}
