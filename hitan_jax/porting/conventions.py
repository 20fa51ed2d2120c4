"""The ways in which another HiTAN can differ that no name or shape shows, and that its weights can absorb exactly."""

import math
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from hitan_jax.kernels.plain import PYRAMID_LEVELS
from hitan_jax.model.batch_norm import EPSILON
from hitan_jax.porting.layouts import Nesting, pyramid_order
from hitan_jax.porting.tensor_files import Tensors


@dataclass(frozen=True)
class Conventions:
    """The defaults are the twin's."""

    pyramid_levels: list[int] = field(default_factory=lambda: list(PYRAMID_LEVELS))
    pyramid_order: Nesting = "level, channel, bin"
    white: float = 1.0
    """The input value of a white pixel. Black is 0."""
    batch_norm_eps: float = EPSILON
    scaled_attention: bool = False
    """Whether attention logits are divided by √d."""
    update_gate: Literal["weighs new", "weighs old"] = "weighs new"
    """Eq. 12 is h = (1 - z) h + z o. Much code has z h + (1 - z) o."""
    bare_matrices: Literal["x @ W", "x @ W.T"] | None = None
    """How a matrix that is not a layer's `weight` is applied. It has no default: both are common."""
    paper_gru: bool = False
    """Vouches that a cell with the names of a stock one computes Eq. 9-12."""

    def __post_init__(self) -> None:
        if sorted(self.pyramid_levels) != sorted(PYRAMID_LEVELS):
            raise ValueError(f"pyramid_levels must be {list(PYRAMID_LEVELS)} in some order, not {self.pyramid_levels}")
        if not (0 < self.white < math.inf and 0 < self.batch_norm_eps < math.inf):
            raise ValueError("white and batch_norm_eps must be positive")

    def absorb(self, state: Tensors) -> Tensors:
        """Takes the twin's names and shapes. With the result, the twin computes what their code does with `state`."""
        if self == Conventions():  # as for all our exports, some of which have no pyramid
            return state
        theirs = pyramid_order(self.pyramid_levels, self.pyramid_order)
        changed = {
            "descriptor.weight": state["descriptor.weight"][:, np.argsort(theirs)[pyramid_order()]],
            "backbone.conv1.conv.weight": state["backbone.conv1.conv.weight"] * self.white,
        }
        for name, array in state.items():
            if name.endswith("running_var"):
                changed[name] = array + (self.batch_norm_eps - EPSILON)
            elif self.scaled_attention and ".U.norm." in name:
                changed[name] = array / math.sqrt(len(array))
            elif self.update_gate == "weighs old" and name.startswith(("gru.Wz.", "gru.Uz.")):
                changed[name] = -array  # 1 - σ(a) = σ(-a)
        return state | changed
