"""Simple methods that a network has to beat: the majority label, size alone, and overall look alone."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import chex
import numpy as np
from jaxtyping import Float, UInt8
from scipy.special import softmax

from data_pipeline.cohort import Cohort
from experiments.methods.interface import FoldTask, Rows, Scores
from experiments.registry import METHODS, SIMPLE_BASELINES
from experiments.storage.records import parsing, read_record, write_record
from experiments.stored_model import ModelDescription

THUMBNAIL_SIZE = 16
CASES_PER_BLOCK = 64

Features = Float[np.ndarray, "cases features"]


@dataclass(frozen=True)
class LinearModel:
    name: str
    features: Callable[[Cohort, Rows], Features]
    weights: Float[np.ndarray, "features labels"]
    offsets: Float[np.ndarray, "labels"]

    def score(self, cohort: Cohort, rows: Rows) -> Scores:
        # Not BLAS, whose rounding depends on a row's place: equal cases must tie exactly.
        logits = (self.features(cohort, rows)[:, :, None] * self.weights[None]).sum(axis=1) + self.offsets[None]
        return Scores(softmax(logits, axis=1))

    def save(self, folder: Path, **feature_parameters: object) -> None:
        record = {**feature_parameters, "weights": self.weights.tolist(), "offsets": self.offsets.tolist()}
        write_record(folder / f"{self.name}.json", "baseline", record)


@dataclass(frozen=True)
class Baseline:
    """A logistic regression on standardised features.

    It has nothing to choose on the validation cases, so it learns from them too: a weak baseline flatters a network.
    """

    name: str
    features: Callable[[Cohort, Rows], Features]
    feature_count: int
    inverse_penalty: float = 1.0

    def lacks(self, cohort: Cohort, architecture: object) -> str | None:
        return None

    def build(self, experiment: object, init: object) -> Self:
        return self

    def fit(self, cohort: Cohort, tasks: Sequence[FoldTask]) -> Iterator[tuple[FoldTask, LinearModel]]:
        features = cohort.derived(self, lambda: self.features(cohort, np.arange(len(cohort.cases))))
        for task in tasks:
            rows = np.concatenate([task.train, task.validation])
            model = self.regress(features[rows], cohort.cases.labels[rows])
            model.save(task.folder)
            yield task, model

    def load(self, folder: Path, description: ModelDescription) -> LinearModel:
        path, labels = folder / f"{self.name}.json", len(description.hierarchy.labels)
        record = read_record(path, "baseline")
        with parsing(path):
            weights = np.array(record["weights"], np.float64).reshape(self.feature_count, labels)
            return LinearModel(
                self.name, self.features, weights, np.array(record["offsets"], np.float64).reshape(labels)
            )

    def regress(self, features: Features, labels: Rows) -> LinearModel:
        from sklearn.linear_model import LogisticRegression
        from sklearn.preprocessing import StandardScaler

        chex.assert_shape(features, (len(labels), self.feature_count))
        counts = np.bincount(labels)
        if (features == features[:1]).all():
            return LinearModel(self.name, self.features, np.zeros((self.feature_count, len(counts))), np.log(counts))
        scaler = StandardScaler().fit(features)
        # scikit-learn 1.10, which needs Python 3.12, replaces C by its inverse.
        has_alpha = "alpha" in LogisticRegression().get_params()
        penalty = {"alpha": 1 / self.inverse_penalty} if has_alpha else {"C": self.inverse_penalty}
        fitted = LogisticRegression(max_iter=2000, **penalty).fit(scaler.transform(features), labels)
        weights = fitted.coef_.T / scaler.scale_[:, None]
        offsets = fitted.intercept_ - scaler.mean_ @ weights
        if len(counts) == 2:  # scikit-learn gives only the second label's logit
            weights, offsets = np.pad(weights, [(0, 0), (1, 0)]), np.pad(offsets, (1, 0))
        return LinearModel(self.name, self.features, weights, offsets)


def list_applicable_baselines(
    description: ModelDescription, fold_directories: Sequence[Path], cohort: Cohort
) -> list[str]:
    """Returns the baselines that are stored beside a run's model in all `fold_directories`, and can score `cohort`."""
    excluded = {description.method}
    if cohort.size_unit != description.size_unit:
        excluded.add("size")
    if not all((directory / "acquisition.json").exists() for directory in fold_directories):
        excluded.add("acquisition")  # the run, or its cohort file, is of release 0.3.0 or earlier
    names = (name for name in SIMPLE_BASELINES if name not in excluded)
    return [name for name in names if not METHODS[name].family.lacks(cohort, description.architecture)]


def thumbnails(clips: UInt8[np.ndarray, "cases frames size size"]) -> Features:
    """Each clip's mean frame, with each thumbnail pixel the mean of the area that it covers."""
    size = clips.shape[-1]
    chex.assert_shape(clips, (None, None, size, size))
    covered = np.eye(size).repeat(THUMBNAIL_SIZE, axis=0).reshape(THUMBNAIL_SIZE, size, size).sum(axis=1)
    # Whole numbers until the last step, so that the result does not depend on the order of the sums.
    totals = covered @ clips.sum(axis=1, dtype=np.float64) @ covered.T
    return totals.reshape(len(clips), -1) / (255 * clips.shape[1] * size**2)


def _thumbnail_features(cohort: Cohort, rows: Rows) -> Features:
    blocks = (rows[start : start + CASES_PER_BLOCK] for start in range(0, len(rows), CASES_PER_BLOCK))
    return np.concatenate([thumbnails(clips) for clips in cohort.clips.blocks(blocks)])


MAJORITY = Baseline("majority", lambda cohort, rows: np.zeros((len(rows), 0)), 0)
SIZE = Baseline("size", lambda cohort, rows: cohort.sizes[rows].astype(np.float64), 2)
THUMBNAIL = Baseline("thumbnail", _thumbnail_features, THUMBNAIL_SIZE**2, inverse_penalty=0.01)
