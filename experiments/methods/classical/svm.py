"""A linear SVM for each label against the rest."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

import chex
import numpy as np
from jaxtyping import Float, Int

from experiments.methods.classical.learner import (
    Features,
    Labels,
    Margins,
    Setting,
    against_the_rest,
    for_every_label,
    products,
)

SVM_SETTINGS = tuple({"C": c} for c in (0.1, 0.3, 1.0, 3.0, 10.0))


@dataclass(frozen=True)
class LinearSvm:
    weights: Float[np.ndarray, "features problems"]
    offsets: Float[np.ndarray, "problems"]

    MOST_CASES: ClassVar[float] = np.inf

    def margins(self, features: Features) -> Margins:
        chex.assert_shape(self.weights, (features.shape[1], len(self.offsets)))
        return for_every_label(products(features, self.weights) + self.offsets[None])

    @classmethod
    def fit(
        cls, features: Features, views: Int[np.ndarray, "features"], labels: Labels, settings: Sequence[Setting]
    ) -> Iterator["LinearSvm"]:
        from sklearn.svm import LinearSVC

        for setting in settings:
            # Both sides weigh the same, or a rare label's best margin would be -1 everywhere.
            options = {**setting, "class_weight": "balanced", "dual": False, "tol": 1e-10, "random_state": 0}
            fitted = [LinearSVC(**options).fit(features, members) for members in against_the_rest(labels)]
            yield cls(np.hstack([svm.coef_.T for svm in fitted]), np.hstack([svm.intercept_ for svm in fitted]))
