"""HiTAN (Wan et al., IEEE TMI 2021, Fig. 2) and its joint loss."""

from typing import Any, NamedTuple

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int, UInt32

from hitan_jax.model.attention import LGTA, NLTA, Descriptors, Selection
from hitan_jax.model.descriptors import DescriptorClassifier, Features
from hitan_jax.model.frozen import FEATURES, Probe, Standardiser
from hitan_jax.model.gru import GRU
from hitan_jax.model.layers import Dropout, Linear
from hitan_jax.model.timing import Times, Timing

Inputs = Float[Array, "batch time *frame"]
"""A frame is [height, width] of grey in [0, 1], or an encoder's features. `use_bmode` adds a last axis of two views."""


class Outputs(NamedTuple):
    """What an ablation lacks is None."""

    label_logits: Float[Array, "batch labels"]
    group_logits: Float[Array, "batch groups"] | None
    descriptors: Float[Array, "batch time width"]
    frame_scores: Float[Array, "batch time"] | None
    """A of Eq. 4."""
    selected: Bool[Array, "batch time"] | None
    global_attention: Float[Array, "batch time time"]
    """c of Eq. 1."""
    local_attention: Float[Array, "batch time time"] | None
    """The second level's. Its selected rows are C of Eq. 6."""


class HiTAN(DescriptorClassifier):
    @nn.compact
    def __call__(
        self,
        clips: Inputs,
        sizes: Float[Array, "batch 2"],
        *,
        times: Times | None = None,
        train: bool = False,
        valid: Bool[Array, "batch"] | None = None,
        d: Int[Array, ""] | None = None,
        dropout_seeds: UInt32[Array, "batch"] | None = None,
    ) -> Outputs:
        """Classifies clips, given the logarithm of each crop's height and width.

        `times` are seconds since the contrast arrived, and are read only with `use_time`. `train` normalises by the
        statistics of the `valid` cases. `d` overrides the number of selected frames. Dropout acts when it is given
        seeds.
        """
        settings = self.architecture
        dropout = Dropout(dropout_seeds, settings.dropout)
        valid = jnp.ones(len(clips), bool) if valid is None else valid
        descriptors = dropout(self._descriptors(clips, sizes, times, valid, train, dropout), self)

        def label_head(summary: Float[Array, "batch width"]) -> Float[Array, "batch labels"]:
            logits = Linear(self.labels, name="label_head")(summary)
            return logits if settings.encoder == "none" else Probe(name="probe")(clips, logits)

        overall, global_attention = NLTA(settings.biases, name="nlta")(descriptors, dropout)
        if settings.second_level == "none":
            return Outputs(label_head(overall), None, descriptors, None, None, global_attention, None)

        gru = GRU(settings.biases, name="gru")
        coarse, state = gru(overall, jnp.zeros_like(overall))
        if settings.second_level == "global-global":
            local, attention = NLTA(settings.biases, name="lgta")(descriptors, dropout)
            selection = Selection(None, None, attention)
        else:
            d = jnp.minimum(settings.selected_frames if d is None else d, clips.shape[1])
            lgta = LGTA(settings.biases, settings.selection == "straight-through", settings.second_level, name="lgta")
            local, selection = lgta(descriptors, coarse, d, dropout)
        fine, _ = gru(local, state)

        return Outputs(
            label_logits=label_head(fine),
            group_logits=Linear(self.groups, name="group_head")(coarse),
            descriptors=descriptors,
            frame_scores=selection.scores,
            selected=selection.selected,
            global_attention=global_attention,
            local_attention=selection.attention,
        )

    @nn.nowrap
    def _descriptors(
        self,
        clips: Inputs,
        sizes: Float[Array, "batch 2"],
        times: Times | None,
        valid: Bool[Array, "batch"],
        train: bool,
        dropout: Dropout,
    ) -> Descriptors:
        """The paper's, with what each variant adds."""
        settings, has_pixels = self.architecture, self.architecture.encoder == "none"

        def features(view: Inputs, name: str) -> Features:
            return self.features(view, valid, train, name) if has_pixels else Standardiser(name=name)(view, dropout)

        contrast = clips[..., 0] if settings.use_bmode else clips
        descriptors = self.describe(features(contrast, "backbone"), sizes, len(clips))
        if settings.use_bmode:
            chex.assert_axis_dimension(clips, -1, 2)
            layer = Linear(settings.width, use_bias=False, name="bmode_descriptor")
            descriptors += layer(features(clips[..., 1], "bmode_backbone")).reshape(descriptors.shape)
        if settings.use_time:
            assert times is not None, "A network with `use_time` needs `times`"
            timing = Timing(self.arithmetic.batch_axis, name="time")
            descriptors = timing(descriptors, times, contrast if has_pixels else None, valid, train)
        return descriptors

    @nn.nowrap
    def example_inputs(self) -> dict[str, Any]:
        inputs, settings = super().example_inputs(), self.architecture
        shape = inputs["clips"].shape
        frame = shape[2:] if settings.encoder == "none" else (FEATURES[settings.encoder],)
        inputs["clips"] = jax.ShapeDtypeStruct((*shape[:2], *frame, *[2] * settings.use_bmode), "f")
        return inputs | ({"times": jax.ShapeDtypeStruct(shape[:2], "f")} if settings.use_time else {})


def joint_loss(
    outputs: Outputs, labels: Int[Array, "batch"], groups: Int[Array, "batch"], coarse_weight: Float[Array, ""]
) -> Float[Array, "batch"]:
    """Eq. 13, case by case. Without a first level there is only the loss on labels."""
    chex.assert_shape([labels, groups], (len(outputs.label_logits),))
    cross_entropy = optax.softmax_cross_entropy_with_integer_labels
    fine = cross_entropy(outputs.label_logits, labels)
    return fine if outputs.group_logits is None else coarse_weight * cross_entropy(outputs.group_logits, groups) + fine
