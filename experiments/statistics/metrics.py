"""The papers' metrics, for many weightings of the cases at once, which is what resampling needs.

A value that is undefined, such as the sensitivity for a label that no case has, is NaN.
"""

import chex
import numpy as np
from jaxtyping import Bool, Float, Int

from data_pipeline.cohort import UNLABELLED
from experiments.statistics.predictions import Predictions

Weights = Float[np.ndarray, "draws rows"]
Values = Float[np.ndarray, "draws"]


def metrics_of(predictions: Predictions) -> dict[str, float]:
    values = weighted_metrics(predictions, np.ones((1, len(predictions))))
    return {name: float(value[0]) for name, value in values.items()}


def weighted_metrics(predictions: Predictions, weights: Weights) -> dict[str, Values]:
    """Every metric for each row of `weights`. A weight of n counts a case n times."""
    chex.assert_shape(weights, (None, len(predictions)))
    return {**_label_metrics(predictions, weights), **_group_metrics(predictions, weights)}


def confusion(
    truth: Int[np.ndarray, "rows"], predicted: Int[np.ndarray, "rows"], classes: int, weights: Weights
) -> Float[np.ndarray, "draws truth predicted"]:
    chex.assert_equal_shape([truth, predicted, weights[0]])
    cells = _one_hot(truth, classes)[:, :, None] & _one_hot(predicted, classes)[:, None, :]
    return (weights @ cells.reshape(len(truth), classes**2)).reshape(-1, classes, classes)


def auc(is_positive: Bool[np.ndarray, "rows"], scores: Float[np.ndarray, "rows"], weights: Weights) -> Values:
    """The chance that a positive case outscores a negative one, with ties counted as half."""
    chex.assert_equal_shape([is_positive, scores, weights[0]])
    order = np.argsort(scores)
    _, tie_starts = np.unique(scores[order], return_index=True)
    positives = np.add.reduceat((weights * is_positive)[:, order], tie_starts, axis=1)
    negatives = np.add.reduceat((weights * ~is_positive)[:, order], tie_starts, axis=1)
    beaten = negatives.cumsum(axis=1) - negatives / 2
    return _ratio((positives * beaten).sum(axis=1), positives.sum(axis=1) * negatives.sum(axis=1))


def _label_metrics(predictions: Predictions, weights: Weights) -> dict[str, Values]:
    names = predictions.hierarchy.labels
    right, actual, called = _counts(predictions.labels, predictions.predicted, len(names), weights)
    sensitivity = _ratio(right, actual)
    # As in scikit-learn, a label that occurs but is never predicted has precision 0. Skipping it would reward silence.
    precision = np.where((called == 0) & (actual > 0), 0.0, _ratio(right, called))
    return {
        "accuracy": _ratio(right.sum(axis=1), actual.sum(axis=1)),
        "macro_precision": _mean_of_defined(precision),
        "macro_recall": _mean_of_defined(sensitivity),
        "macro_f1": _mean_of_defined(_ratio(2 * right, actual + called)),
        "brier": _brier(predictions.labels, predictions.probabilities, weights),
        **{f"sensitivity_{name}": sensitivity[:, index] for index, name in enumerate(names)},
    }


def _group_metrics(predictions: Predictions, weights: Weights) -> dict[str, Values]:
    """Those of the positive group, or with more than two groups the mean of each against the rest."""
    names, truth = predictions.hierarchy.groups, predictions.groups
    weights = weights * ((truth != UNLABELLED) & (len(names) > 1))  # a single group leaves nothing to get right
    right, actual, called = _counts(truth, predictions.predicted_groups, len(names), weights)
    total = actual.sum(axis=1, keepdims=True)
    rightly_rejected = total - actual - called + right
    aucs = [auc(truth == group, predictions.group_probabilities[:, group], weights) for group in range(len(names))]
    per_group = {
        "group_auc": np.stack(aucs, axis=1),
        "group_sensitivity": _ratio(right, actual),
        "group_specificity": _ratio(rightly_rejected, total - actual),
        "group_ppv": _ratio(right, called),
        "group_npv": _ratio(rightly_rejected, total - called),
        "group_f1": _ratio(2 * right, actual + called),
    }
    shown = slice(None) if predictions.positive is None else [names.index(predictions.positive)]
    return {
        "group_accuracy": _ratio(right.sum(axis=1), total[:, 0]),
        **{name: _mean_of_defined(values[:, shown]) for name, values in per_group.items()},
        "group_brier": _brier(truth, predictions.group_probabilities, weights),
    }


def _counts(
    truth: Int[np.ndarray, "rows"], predicted: Int[np.ndarray, "rows"], classes: int, weights: Weights
) -> tuple[Float[np.ndarray, "draws classes"], ...]:
    """For each class, the cases that were got right, that have it, and that were called it."""
    cells = confusion(truth, predicted, classes, weights)
    return cells.diagonal(axis1=1, axis2=2), cells.sum(axis=2), cells.sum(axis=1)


def _brier(
    truth: Int[np.ndarray, "rows"], probabilities: Float[np.ndarray, "rows classes"], weights: Weights
) -> Values:
    """Summed over the classes, and halved for two, which gives the usual binary score."""
    classes, known = probabilities.shape[1], truth != UNLABELLED
    errors = np.square(probabilities - _one_hot(truth, classes)).sum(axis=1) / (2 if classes == 2 else 1)
    return _ratio((weights * (errors * known)).sum(axis=1), (weights * known).sum(axis=1))


def _one_hot(indices: Int[np.ndarray, "rows"], classes: int) -> Bool[np.ndarray, "rows classes"]:
    return indices[:, None] == np.arange(classes)[None, :]


def _ratio(above: Float[np.ndarray, "*shape"], below: Float[np.ndarray, "*shape"]) -> Float[np.ndarray, "*shape"]:
    return np.divide(above, below, out=np.full(above.shape, np.nan), where=below > 0)


def _mean_of_defined(values: Float[np.ndarray, "draws classes"]) -> Values:
    return _ratio(np.nansum(values, axis=1), np.isfinite(values).sum(axis=1))
