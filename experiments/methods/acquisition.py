"""The acquisition baseline: a logistic regression on how each case was recorded, with no tissue content."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

import numpy as np

from data_pipeline.acquisition import Acquisition
from data_pipeline.cohort import Cohort
from experiments.methods.baselines import Baseline, Features, LinearModel
from experiments.methods.interface import FoldTask, Rows
from experiments.storage.records import parsing, read_record
from experiments.stored_model import ModelDescription

NAME = "acquisition"
LOG_OFFSETS = {
    "duration_s": 1.0,
    "frame_rate": 0.0,
    "frame_count": 0.0,
    "frame_height": 0.0,
    "frame_width": 0.0,
    "view_height": 0.0,
    "view_width": 0.0,
    "mm_per_pixel": 0.0,
    "overlay_fraction": 1e-4,
}
"""The numeric fields of `Acquisition`, in the order of stored weights. Each feature is log(value + offset)."""
LOG_DECIMALS = 4
"""Standardising would otherwise amplify the rounding error of a frame rate that all cases share."""
MIN_CATEGORY_CASES, MAX_CATEGORIES = 3, 32


@dataclass(frozen=True)
class AcquisitionEncoder:
    """Imputation and one-hot encoding, fitted on one fold's training and validation cases."""

    medians: tuple[float, ...]
    """For each of `LOG_OFFSETS`, the feature value that replaces a missing one."""
    categories: tuple[str, ...]
    """Any other category encodes as zeros."""

    @classmethod
    def fit(cls, acquisitions: Sequence[Acquisition]) -> Self:
        known_values = (column[np.isfinite(column)] for column in _compute_log_values(acquisitions).T)
        medians = tuple(float(np.median(values)) if len(values) else 0.0 for values in known_values)
        counts = Counter(category for acquisition in acquisitions for category in _list_categories(acquisition))
        frequent = (category for category, count in counts.most_common(MAX_CATEGORIES) if count >= MIN_CATEGORY_CASES)
        return cls(medians, tuple(sorted(frequent)))

    def encode(self, cohort: Cohort, rows: Rows) -> Features:
        """Returns the imputed numeric features, an indicator of each missing one, and an indicator of each category."""
        acquisitions = _select_acquisitions(cohort, rows)
        values = _compute_log_values(acquisitions)
        is_missing = ~np.isfinite(values)
        one_hot = [[name in names for name in self.categories] for names in map(_list_categories, acquisitions)]
        return np.hstack([np.where(is_missing, self.medians, values), is_missing, one_hot])

    def create_baseline(self) -> Baseline:
        return Baseline(NAME, self.encode, 2 * len(LOG_OFFSETS) + len(self.categories))


class AcquisitionBaseline:
    def lacks(self, cohort: Cohort, architecture: object) -> str | None:
        if cohort.acquisition is None:
            return "needs each cine's acquisition parameters, which this .npz lacks. Run `hitan prepare` again."
        return None

    def build(self, experiment: object, init: object) -> Self:
        return self

    def fit(self, cohort: Cohort, tasks: Sequence[FoldTask]) -> Iterator[tuple[FoldTask, LinearModel]]:
        for task in tasks:
            rows = np.concatenate([task.train, task.validation])
            encoder = AcquisitionEncoder.fit(_select_acquisitions(cohort, rows))
            model = encoder.create_baseline().regress(encoder.encode(cohort, rows), cohort.cases.labels[rows])
            model.save(task.folder, **asdict(encoder))
            yield task, model

    def load(self, directory: Path, description: ModelDescription) -> LinearModel:
        path = directory / f"{NAME}.json"
        record = read_record(path, "baseline")
        with parsing(path):
            medians = np.array(record["medians"], np.float64).reshape(len(LOG_OFFSETS))
            encoder = AcquisitionEncoder(tuple(medians), tuple(map(str, record["categories"])))
        return encoder.create_baseline().load(directory, description)


def _select_acquisitions(cohort: Cohort, rows: Rows) -> list[Acquisition]:
    assert cohort.acquisition is not None, "`lacks` rejects a cohort without acquisition parameters"
    return [cohort.acquisition[row] for row in rows]


def _compute_log_values(acquisitions: Sequence[Acquisition]) -> Features:
    """Returns NaN for a field that is None."""
    values = np.array([[getattr(acquisition, name) for name in LOG_OFFSETS] for acquisition in acquisitions], float)
    return np.log(values + np.array([*LOG_OFFSETS.values()])[None]).round(LOG_DECIMALS)


def _list_categories(acquisition: Acquisition) -> tuple[str, ...]:
    """Frame size and rate identify a scanner, whose effect need not be monotonic in either."""
    return (
        f"codec={acquisition.codec}",
        f"frame_size={acquisition.frame_width}x{acquisition.frame_height}",
        f"frame_rate={acquisition.frame_rate or 0:.0f}",
    )


ACQUISITION = AcquisitionBaseline()
