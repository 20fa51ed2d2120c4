"""What every network that classifies clips has in common."""

from typing import Any

import flax.linen as nn
import jax

from hitan_jax.model.backbone import Arithmetic
from hitan_jax.settings import Architecture


class ClipClassifier(nn.Module):
    """Its call is `(clips, sizes, *, train=False, valid=None, dropout_seeds=None)`, and returns the labels' logits."""

    architecture: Architecture
    labels: int
    groups: int
    arithmetic: Arithmetic = Arithmetic()

    @nn.nowrap
    def example_inputs(self) -> dict[str, Any]:
        """The shapes of a call from which the weights' shapes follow."""
        clips = jax.ShapeDtypeStruct((1, self.architecture.frames, 16, 16), "f")
        return {"clips": clips, "sizes": jax.ShapeDtypeStruct((1, 2), "f")}
