"""Which cases a report shows, and which frames of an ensemble."""

from collections.abc import Sequence

import numpy as np

from data_pipeline.cohort import UNLABELLED
from experiments.methods.interface import Frames, Rows
from experiments.statistics.predictions import Predictions

MOST_CASES = 400
"""This bounds a report's size."""


def mistakes(predictions: Predictions) -> Rows:
    """The rows whose predicted label is wrong, the most confident first."""
    wrong = np.flatnonzero((predictions.labels != UNLABELLED) & (predictions.predicted != predictions.labels))
    return wrong[np.argsort(-predictions.probabilities[wrong].max(axis=1), kind="stable")]


def most_telling(predictions: Predictions, most: int) -> Rows:
    """Up to `most` rows: the most confident mistakes, then the most confident others, taking the labels in turn.

    Mistakes leave a quarter of the room to the others, so that there are always examples of each label.
    """
    wrong = mistakes(predictions)
    by_confidence = np.argsort(-predictions.probabilities.max(axis=1), kind="stable")
    others = by_confidence[~np.isin(by_confidence, wrong)]
    called, turns = predictions.predicted[others], np.zeros(len(others), int)
    for label in np.unique(called):
        turns[called == label] = np.arange(np.sum(called == label))
    wrong = wrong[: most - min(len(others), most // 4)]
    return np.concatenate([wrong, others[np.argsort(turns, kind="stable")]])[:most]


def comparable(folds: Sequence[Frames]) -> list[Frames]:
    """The folds that sampled the same frames as the first. Those of `--model auto` may differ in T."""
    return [fold for fold in folds if np.array_equal(fold.keys, folds[0].keys)]


def combined(folds: Sequence[Frames]) -> Frames:
    """An ensemble's frames: the mean scores, and the D frames that most folds selected, ties going by that mean."""
    votes, scores = np.sum([fold.selected for fold in folds], axis=0), np.mean([fold.scores for fold in folds], axis=0)
    places = np.lexsort((-scores, -votes)).argsort(axis=1)
    return Frames(folds[0].keys, scores, places < folds[0].selected.sum(axis=1, keepdims=True))
