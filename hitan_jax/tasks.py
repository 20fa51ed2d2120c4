"""What the one trainer is told of a network: its module, how its batches are drawn, its loss and its optimiser."""

import dataclasses
from typing import Any, ClassVar, NamedTuple, Self

import chex
import flax.linen as nn
import optax
from jaxtyping import Array, Bool, Float, Int

from hitan_jax.model.backbone import Arithmetic
from hitan_jax.model.weights import Weights
from hitan_jax.settings import Architecture
from hitan_jax.training.optimiser import Optimiser
from hitan_jax.training.sampling import Batch, Bits, Block, draw, sample


class Verdict(NamedTuple):
    """What a classifier says of each case."""

    label_logits: Float[Array, "batch labels"]
    group_logits: Float[Array, "batch groups"] | None = None
    frame_scores: Float[Array, "batch time"] | None = None
    selected: Bool[Array, "batch time"] | None = None


@dataclasses.dataclass(frozen=True)
class Task:
    """Classifying clips by cross-entropy. A network overrides what differs. Equal tasks share compiled programs."""

    model: Any
    """A Flax module with an `arithmetic` field and `example_inputs()`, such as a `ClipClassifier`."""

    module: ClassVar[Any]
    optimiser: ClassVar[Optimiser] = Optimiser()
    backbone_halvings: ClassVar[int] = 4
    """How often `backbone()` halves a frame's height."""

    @classmethod
    def build(cls, architecture: Architecture, labels: int, groups: int) -> Self:
        return cls(cls.module(architecture, labels, groups))

    def computed_with(self, arithmetic: Arithmetic) -> Self:
        """The task as it is compiled."""
        return dataclasses.replace(self, model=self.model.clone(arithmetic=arithmetic))

    def batch(self, block: Block, rows: Int[Array, "batch"], bits: Bits | None) -> Batch:
        """The cases in `rows`, augmented at random if there are `bits`."""
        frames = self.model.architecture.frames
        return sample(block, rows, frames, None if bits is None else draw(bits, block.clips.shape[1] - frames))

    def forward(self, weights: Weights, batch: Batch, d: Int[Array, ""], **mode: Any) -> Any:
        """`mode` is empty in testing. In training it holds `train`, `valid`, `dropout_seeds` and `mutable`."""
        return self.model.apply(weights, batch.clips, batch.sizes, **mode)

    def judge(
        self, outputs: Any, batch: Batch, coarse_weight: Float[Array, ""]
    ) -> tuple[Float[Array, "batch"], Float[Array, "batch"]]:
        """Each case's loss, and the score whose mean the history shows as accuracy."""
        logits = self.verdict(outputs).label_logits
        chex.assert_shape(batch.labels, (len(logits),))
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch.labels)
        return losses, logits.argmax(axis=-1) == batch.labels

    def verdict(self, outputs: Any) -> Verdict:
        return Verdict(outputs)

    @property
    def selected_frames(self) -> int:
        """The `d` that `forward` gets, after a warm-up in which it is all frames. 0 for a network that selects none."""
        return 0

    def backbone(self) -> nn.Module | None:
        """For pre-training: a module with the weights of `model`'s `backbone`, or None for HiTAN's own.

        Its call takes `(batch.clips, batch.valid, train)` to maps of `[batch, time, height, width, channels]`.
        """
        return None
