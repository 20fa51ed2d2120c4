"""From margins to probabilities: Platt's scaling, for any number of labels."""

from dataclasses import dataclass

import chex
import numpy as np
from jaxtyping import Float
from scipy.special import log_softmax

from experiments.methods.classical.learner import Labels, Margins, products


@dataclass(frozen=True)
class Calibration:
    weights: Float[np.ndarray, "labels labels"]
    offsets: Float[np.ndarray, "labels"]

    def log_probabilities(self, margins: Margins) -> Float[np.ndarray, "cases labels"]:
        chex.assert_shape(margins, (None, len(self.offsets)))
        return log_softmax(products(margins, self.weights) + self.offsets[None], axis=1)


def calibrate(margins: Margins, labels: Labels, frequencies: Float[np.ndarray, "labels"]) -> tuple[Calibration, float]:
    """The best calibration of held-out margins, and its loss.

    Each label's own margin has one positive slope. Of three labels or more, each may also draw on the others' margins:
    no plane cuts a label that lies between two others from the rest, so its own margin says little.

    Unit normal priors hold the slope near 1, the other weights near 0, and the offsets near the labels' log
    frequencies. They decide where the cases cannot: for a label that was never held out, or a handful of easy cases.
    """
    from scipy.optimize import minimize

    count = len(frequencies)
    chex.assert_shape(margins, (len(labels), count))
    own = np.eye(count)
    truth, others = own[labels], (1 - own) * (count > 2)

    def at(point: np.ndarray) -> Calibration:
        log_slope, offsets, mixing = np.split(point, [1, 1 + count])
        weights = np.exp(log_slope.item()) * own + others * mixing.reshape(count, count)
        return Calibration(weights, np.log(frequencies) + offsets)

    def loss_and_gradient(point: np.ndarray) -> tuple[float, np.ndarray]:
        logs = at(point).log_probabilities(margins)
        errors = np.exp(logs) - truth
        by_weight = margins.T @ errors
        gradient = np.array([np.exp(point[0]) * by_weight.trace(), *errors.sum(axis=0), *(others * by_weight).flat])
        return point @ point / 2 - np.sum(truth * logs), point + gradient

    start = np.zeros(1 + count + count**2)
    best = minimize(loss_and_gradient, start, jac=True, method="L-BFGS-B", bounds=[(-20, 20)] * len(start))
    return at(best.x), float(best.fun)
