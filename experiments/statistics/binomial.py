"""Exact 95% intervals for proportions with too few patients, successes or failures for a bootstrap."""

from typing import NamedTuple

import chex
import numpy as np
from jaxtyping import Bool, Int
from scipy import special

from data_pipeline.cohort import UNLABELLED
from experiments.statistics.predictions import Predictions

RowMask = Bool[np.ndarray, "rows"]


class Proportion(NamedTuple):
    """Effective counts, in independent patients. They are fractional where patients have several rows."""

    success_count: float
    failure_count: float

    def compute_interval(self, tail: float) -> tuple[float, float]:
        """Returns the Clopper-Pearson interval with probability `tail` on each side."""
        low = special.betaincinv(self.success_count, self.failure_count + 1, tail) if self.success_count else 0
        high = special.betaincinv(self.success_count + 1, self.failure_count, 1 - tail) if self.failure_count else 1
        return float(low), float(high)


def count_proportions(predictions: Predictions, patient_indices: Int[np.ndarray, "rows"]) -> dict[str, Proportion]:
    """Returns the effective counts of each defined metric that is one proportion.

    The sample size is Kish's for rows that agree perfectly within a patient: 14 of 14 gives no estimate of that
    correlation. So neither repeats nor further cines of the same patients narrow an interval.
    """
    chex.assert_shape(patient_indices, (len(predictions),))
    proportions = {}
    for name, (is_correct, in_denominator) in _get_row_masks(predictions).items():
        if in_denominator.any():
            row_counts = np.bincount(patient_indices[in_denominator])
            sample_size = row_counts.sum() ** 2 / np.square(row_counts).sum()
            fraction = is_correct[in_denominator].mean()
            proportions[name] = Proportion(sample_size * fraction, sample_size * (1 - fraction))
    return proportions


def _get_row_masks(predictions: Predictions) -> dict[str, tuple[RowMask, RowMask]]:
    """Returns, for each proportion, the rows that are correct and the rows of its denominator."""
    hierarchy, labels, groups = predictions.hierarchy, predictions.labels, predictions.groups
    label_correct, group_correct = predictions.predicted == labels, predictions.predicted_groups == groups
    has_group = (groups != UNLABELLED) & (len(hierarchy.groups) > 1)
    masks = {f"sensitivity_{name}": (label_correct, labels == index) for index, name in enumerate(hierarchy.labels)}
    masks |= {"accuracy": (label_correct, labels != UNLABELLED), "group_accuracy": (group_correct, has_group)}
    if predictions.positive is not None:  # otherwise these four are means over the groups
        positive = hierarchy.groups.index(predictions.positive)
        is_positive, predicted_positive = groups == positive, predictions.predicted_groups == positive
        denominators = {
            "group_sensitivity": is_positive,
            "group_specificity": ~is_positive,
            "group_ppv": predicted_positive,
            "group_npv": ~predicted_positive,
        }
        masks |= {name: (group_correct, has_group & mask) for name, mask in denominators.items()}
    return masks
