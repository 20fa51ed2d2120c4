"""EasyMKL (Aiolli and Donini, 2015) on one RBF kernel per view, for each label against the rest."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import ClassVar

import chex
import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.spatial.distance import cdist

from experiments.methods.classical.learner import Features, Labels, Margins, Setting, against_the_rest, for_every_label

MKL_SETTINGS = tuple(
    {"gamma": gamma, "lambda": ridge} for gamma in (0.1, 0.3, 0.7, 2.0, 5.0) for ridge in (0.05, 0.3, 0.7, 1.0)
)
SCORED_AT_ONCE = 256

Kernel = Float[np.ndarray, "cases cases"]
Kernels = Float[np.ndarray, "views cases known"]
Members = Bool[np.ndarray, "cases"]


@dataclass(frozen=True)
class EasyMkl:
    known: Float[np.ndarray, "known features"]
    """The cases that it learned from."""
    views: Int[np.ndarray, "features"]
    gamma: Float[np.ndarray, "1"]
    kernel_weights: Float[np.ndarray, "problems views"]
    coefficients: Float[np.ndarray, "problems known"]
    offsets: Float[np.ndarray, "problems"]

    MOST_CASES: ClassVar[float] = 3000

    def margins(self, features: Features) -> Margins:
        chex.assert_shape(self.coefficients, (len(self.offsets), len(self.known)))
        weights = self.kernel_weights[:, :, None] * self.coefficients[:, None]
        sums = [
            np.einsum("vck,pvk->cp", np.exp(-self.gamma.item() * distances(part, self.known, self.views)), weights)
            for part in np.split(features, range(SCORED_AT_ONCE, len(features), SCORED_AT_ONCE))
        ]
        return for_every_label(np.concatenate(sums) + self.offsets[None])

    @classmethod
    def fit(
        cls, features: Features, views: Int[np.ndarray, "features"], labels: Labels, settings: Sequence[Setting]
    ) -> Iterator["EasyMkl"]:
        apart = distances(features, features, views)
        for gamma, alike in groupby(settings, lambda setting: setting["gamma"]):
            kernels = np.exp(-gamma * apart)
            for setting in alike:
                solved = [_solve(kernels, members, setting["lambda"]) for members in against_the_rest(labels)]
                yield cls(features, views, np.array([gamma]), *map(np.array, zip(*solved, strict=True)))


def distances(features: Features, known: Features, views: Int[np.ndarray, "features"]) -> Kernels:
    """Each view's mean squared difference, so that one gamma suits views of any length."""
    chex.assert_shape([features, known], (None, len(views)))
    columns = (views == view for view in np.unique(views))
    return np.stack([cdist(features[:, own], known[:, own], "sqeuclidean") / own.sum() for own in columns])


def nearest_points(kernel: Kernel, members: Members, ridge: float) -> Float[np.ndarray, "cases"]:
    """Yg for the g that minimises (1-λ) gᵀYKYg + λ‖g‖², with g ≥ 0 summing to 1 within each class.

    That is the dual of a ν-SVM on (1-λ)K + λI, up to scale, once ν is so small that its upper bounds are out of reach.
    """
    from sklearn.svm import NuSVC

    count = len(members)
    chex.assert_shape(kernel, (count, count))
    if ridge == 1:
        return np.where(members, 1 / members.sum(), -1 / (~members).sum())
    ridged = (1 - ridge) * kernel
    ridged[np.diag_indices(count)] += ridge
    svm = NuSVC(nu=1 / count, kernel="precomputed", tol=1e-7, random_state=0).fit(ridged, members)
    signed = np.zeros(count)
    signed[svm.support_] = svm.dual_coef_[0]
    return signed / signed[members].sum()


def _solve(kernels: Kernels, members: Members, ridge: float) -> tuple[np.ndarray, np.ndarray, float]:
    """Weighs the kernels, and then cuts halfway between the classes' nearest points under their weighted sum."""
    signed = nearest_points(kernels.sum(axis=0), members, ridge)
    weights = np.maximum(kernels @ signed @ signed, 1e-12)
    weights /= weights.sum()
    kernel = np.tensordot(weights, kernels, 1)
    signed = nearest_points(kernel, members, ridge)
    heights = kernel @ signed
    middle = np.abs(signed) @ heights / 2
    # One scale for every label and inner fold. The gap between the two points would not do: it can be next to nothing.
    scale = max(np.sqrt(np.mean((heights - middle) ** 2)), 1e-6)
    return weights, signed / scale, -middle / scale
