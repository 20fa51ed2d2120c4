"""ResNet-18 (He et al., CVPR 2016) without its classifier, with TSM's temporal shift as an option."""

import functools
from collections.abc import Mapping
from typing import Any

import chex
import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from jaxtyping import Array, Bool, Float

from hitan_jax.model.backbone import Arithmetic
from hitan_jax.networks.convolutions import BatchNorm, Convolution, Window

STAGES, BLOCKS = 4, 2
FIRST_CHANNELS = 64
SHIFTED_SHARE = 8
FIRST_GAIN = nn.initializers.constant(0.3)
"""Of a residual branch. A small one bears SGD's first rate without a warm-up, but at zero the shift is slow to act."""

Maps = Float[Array, "frames height width channels"]

_Convolution = functools.partial(Convolution, kernel_init=nn.initializers.variance_scaling(2, "fan_out", "normal"))


def temporal_shift(maps: Maps, segments: int) -> Maps:
    """Gives each frame an eighth of its channels from the clip's next frame, and an eighth from the one before."""
    chex.assert_is_divisible(len(maps), segments)
    clips, share = maps.reshape(-1, segments, *maps.shape[1:]), maps.shape[-1] // SHIFTED_SHARE
    padded = jnp.pad(clips[..., : 2 * share], [(0, 0), (1, 1), (0, 0), (0, 0), (0, 0)])
    parts = padded[:, 2:, ..., :share], padded[:, :-2, ..., share:], clips[..., 2 * share :]
    return jnp.concatenate(parts, axis=-1).reshape(maps.shape)


class Block(nn.Module):
    channels: int
    stride: int
    shifted_segments: int | None
    arithmetic: Arithmetic

    @nn.compact
    def __call__(self, maps: Maps, valid: Bool[Array, "frames"], train: bool) -> Maps:
        branch = temporal_shift(maps, self.shifted_segments) if self.shifted_segments else maps
        branch = _Convolution(self.channels, (3, 3), self.arithmetic, self.stride, name="conv1")(branch)
        branch = BatchNorm(self.arithmetic, relu=True, name="bn1")(branch, valid, train)
        branch = _Convolution(self.channels, (3, 3), self.arithmetic, name="conv2")(branch)
        branch = BatchNorm(self.arithmetic, scale_init=FIRST_GAIN, name="bn2")(branch, valid, train)
        if self.stride > 1:
            maps = _Convolution(self.channels, (1, 1), self.arithmetic, self.stride, name="downsample_0")(maps)
            maps = BatchNorm(self.arithmetic, name="downsample_1")(maps, valid, train)
        return nn.relu(maps + branch)


class ResNet18(nn.Module):
    arithmetic: Arithmetic = Arithmetic()
    shifted_segments: int | None = None
    """The frames in each clip, if every residual branch is to start with a temporal shift."""
    first_channels: int = FIRST_CHANNELS

    @nn.compact
    def __call__(self, images: Maps, valid: Bool[Array, "frames"], train: bool) -> Maps:
        """The last maps, whose sides are a 32nd of the images'. Frames that are not `valid` count in no statistic."""
        chex.assert_shape(images, (len(valid), None, None, None))
        maps = _Convolution(self.first_channels, (7, 7), self.arithmetic, 2, name="conv1")(images)
        maps = BatchNorm(self.arithmetic, True, Window((3, 3), (2, 2), (1, 1)), name="bn1")(maps, valid, train)
        for stage, place in np.ndindex(STAGES, BLOCKS):
            channels, stride = self.first_channels << stage, 2 if stage > 0 and place == 0 else 1
            block = Block(channels, stride, self.shifted_segments, self.arithmetic, name=f"layer{stage + 1}_{place}")
            maps = block(maps, valid, train)
        return maps


def from_publisher(tensors: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """Our variables, from a state dict with the names of timm and torchvision, without its classifier."""
    leaves = {
        "bias": ("params", "bias"),
        "running_mean": ("batch_stats", "mean"),
        "running_var": ("batch_stats", "var"),
    }
    variables = {}
    for name, tensor in tensors.items():
        *modules, leaf = name.replace(".0", "_0").replace(".1", "_1").split(".")
        if leaf == "num_batches_tracked":
            continue
        collection, ours = ("params", "kernel" if tensor.ndim == 4 else "scale") if leaf == "weight" else leaves[leaf]
        variables[collection, *modules, ours] = tensor.transpose(2, 3, 1, 0) if tensor.ndim == 4 else tensor
    return traverse_util.unflatten_dict(variables)
