"""The paper's rivals that see one moment from each of a few segments of a clip.

They are TSN (Wang et al., ECCV 2016) and TSM (Lin, Gan and Han, ICCV 2019). `Architecture.frames` is the number of
segments, and `width` the channels of the ResNet's last stage.
"""

from typing import Any, ClassVar

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, UInt32

from hitan_jax.model.backbone import Arithmetic
from hitan_jax.model.base import ClipClassifier
from hitan_jax.model.descriptors import starting_at_zero
from hitan_jax.model.layers import Dropout, Linear
from hitan_jax.networks.flow import optical_flow
from hitan_jax.networks.resnet import STAGES, ResNet18
from hitan_jax.tasks import Task
from hitan_jax.training.optimiser import Optimiser
from hitan_jax.training.sampling import Batch, Bits, Block, batch_of, draw, sample, uniform

STREAMS = {"frame": slice(0, 1), "difference": slice(1, 2), "flow": slice(2, 4)}
"""The channels of TSN's input that each of its ResNets reads."""
LARGEST_FLOW = 1 / 12
"""As a share of the frame. Flow is cut there and scaled to ±1, as TSN cuts it at 20 of about 256 pixels."""

Clips = Float[Array, "batch segments height width *channels"]


class Streams(nn.Module):
    """A ResNet-18 for each kind of input: one with the shift for TSM, and three without it for TSN."""

    shifted: bool
    width: int
    arithmetic: Arithmetic

    @nn.compact
    def __call__(self, clips: Clips, valid: Bool[Array, "batch"], train: bool) -> Float[Array, "batch segments h w c"]:
        chex.assert_shape(clips, (len(valid), None, None, None, *([] if self.shifted else [4])))
        batch, segments, height, width = clips.shape[:4]
        frames, valid = clips.reshape(batch * segments, height, width, -1), valid.repeat(segments)
        settings = self.arithmetic, segments if self.shifted else None, max(1, self.width >> (STAGES - 1))
        maps = jnp.concatenate(
            [
                ResNet18(*settings, name=name)(frames[..., STREAMS[name]], valid, train)
                for name in (["frame"] if self.shifted else STREAMS)
            ],
            axis=-1,
        )
        return maps.reshape(batch, segments, *maps.shape[1:])


class SegmentNetwork(ClipClassifier):
    shifted: ClassVar[bool]

    @nn.nowrap
    def streams(self, **options: Any) -> Streams:
        return Streams(self.shifted, self.architecture.width, self.arithmetic, **options)

    @nn.nowrap
    def example_inputs(self) -> dict[str, Any]:
        inputs = super().example_inputs()
        return inputs | {"clips": jax.ShapeDtypeStruct(inputs["clips"].shape + (() if self.shifted else (4,)), "f")}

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
        """The mean of the scores of all segments and streams."""
        chex.assert_shape(sizes, (len(clips), 2))
        maps = self.streams(name="backbone")(clips, jnp.ones(len(clips), bool) if valid is None else valid, train)
        features = Dropout(dropout_seeds, self.architecture.dropout)(maps.mean(axis=(2, 3), dtype=sizes.dtype), self)
        if self.architecture.use_size:
            features += starting_at_zero(features.shape[-1], "size")(sizes)[:, None]
        # The head is linear, so one layer on the streams side by side is the sum of a layer on each.
        return Linear(self.labels, name="label_head")(features.mean(axis=1)) / (1 if self.shifted else len(STREAMS))


class TSN(SegmentNetwork):
    shifted = False


class TSM(SegmentNetwork):
    shifted = True


def snippets(block: Block, rows: Int[Array, "batch"], bits: Bits | None, segments: int, length: int) -> Clips:
    """`length` key frames in a row from each segment, as a last axis: its middle ones, or with `bits` any, turned."""
    key_frames = block.clips.shape[1]
    within = jnp.full((len(rows), segments), 0.5) if bits is None else uniform(bits, segments)
    starts = ((jnp.arange(segments)[None] + within) * max(1, key_frames - length + 1) / segments).astype(int)
    keys = jnp.minimum(starts[..., None] + jnp.arange(length)[None, None], key_frames - 1).reshape(len(rows), -1)
    chosen = Block(jnp.asarray(block.clips)[jnp.maximum(rows, 0)[:, None], keys])
    frames = sample(chosen, jnp.arange(len(rows)), keys.shape[1], None if bits is None else draw(bits, 0)).clips
    return jnp.moveaxis(frames.reshape(len(rows), segments, length, *frames.shape[2:]), 2, -1)


class SegmentTask(Task):
    optimiser = Optimiser("sgd", drops_again=True)
    backbone_halvings = STAGES + 1

    def backbone(self) -> nn.Module:
        return self.model.streams(parent=None)


class TSMTask(SegmentTask):
    module = TSM

    def batch(self, block: Block, rows: Int[Array, "batch"], bits: Bits | None) -> Batch:
        return batch_of(block, rows, snippets(block, rows, bits, self.model.architecture.frames, 1)[..., 0])


class TSNTask(SegmentTask):
    module = TSN

    def batch(self, block: Block, rows: Int[Array, "batch"], bits: Bits | None) -> Batch:
        """The flow is computed after the clip is flipped or turned, so its vectors turn too."""
        pairs = snippets(block, rows, bits, self.model.architecture.frames, 2)
        first, second, size = pairs[..., :1], pairs[..., 1:], pairs.shape[2]
        flow = optical_flow(first.reshape(-1, size, size), second.reshape(-1, size, size)).reshape(pairs.shape)
        channels = first, second - first, jnp.clip(flow / (LARGEST_FLOW * size), -1, 1)
        return batch_of(block, rows, jnp.concatenate(channels, axis=-1))
