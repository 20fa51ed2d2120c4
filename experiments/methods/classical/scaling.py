"""Bringing features to one scale, and filling in those that are missing."""

from dataclasses import dataclass

import chex
import numpy as np
from jaxtyping import Float

from experiments.methods.classical.learner import Features

FURTHEST = 5.0
"""In standard deviations. One wild value must not outvote all of a case's other features."""


@dataclass(frozen=True)
class Scaler:
    mean: Float[np.ndarray, "features"]
    gain: Float[np.ndarray, "features"]
    """One over the standard deviation; zero for a feature that never varied, of which nothing was learned."""

    @classmethod
    def fit(cls, features: Features) -> "Scaler":
        known = np.ma.masked_invalid(features)
        mean, deviation = known.mean(axis=0).filled(0), known.std(axis=0).filled(0)
        varies = deviation > 1e-9 * np.maximum(np.abs(mean), 1)
        return cls(mean, varies / np.where(varies, deviation, 1))

    def __call__(self, features: Features) -> Features:
        """A missing value becomes the mean."""
        chex.assert_shape(features, (None, len(self.mean)))
        centred = np.where(np.isfinite(features), features - self.mean[None], 0)
        return (centred * self.gain[None]).clip(-FURTHEST, FURTHEST)
