"""A network's update rule and the schedule of its rate. These belong to the method, where a `Recipe` is the user's."""

from dataclasses import dataclass
from typing import Literal

import optax

from hitan_jax.settings import Recipe

# With PyTorch's constants, which the papers used.
_RULES = {
    "adam": optax.scale_by_adam(),
    "sgd": optax.trace(decay=0.9),
    "rmsprop": optax.scale_by_rms(decay=0.99, eps_in_sqrt=False),
}


@dataclass(frozen=True)
class Optimiser:
    rule: Literal["adam", "sgd", "rmsprop"] = "adam"
    drop_after: int = 10
    """The epochs at the full rate, in a run of `of_epochs` or more."""
    of_epochs: int = 50
    short_run_fraction: float = 0.8
    """A shorter run drops after at most this fraction of its epochs, since most learning happens at the full rate."""
    drops_again: bool = False
    """Drop at every multiple of that epoch."""
    factor: float = 0.1
    """What a drop multiplies the rate by. 1 keeps it constant."""
    patience: int | None = None
    """Stop once this many epochs have passed without a lower validation loss."""

    @property
    def transformation(self) -> optax.GradientTransformation:
        """From gradients to directions. Its state starts at zero."""
        return _RULES[self.rule]

    def full_rate_epochs(self, epochs: int) -> int:
        if epochs >= self.of_epochs:
            return self.drop_after
        return min(self.drop_after, max(1, round(epochs * self.short_run_fraction)))

    def rate(self, recipe: Recipe, epoch: int) -> float:
        """Epochs count from 1."""
        drops = (epoch - 1) // self.full_rate_epochs(recipe.epochs)
        return recipe.learning_rate * self.factor ** (drops if self.drops_again else min(drops, 1))
