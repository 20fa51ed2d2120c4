"""What a fold records about its training and validation cases, so that `predict` can compare new cases with them."""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from data_pipeline.cohort import Cohort
from experiments.storage.records import Record, parsing, read_record, write_record

TRAINING_RECORD = "training.json"
OUTLIER_FRACTION = 0.2
"""Up to this fraction of the training cases can be atypical without changing what the model requires."""

Ranges = dict[str, tuple[float, float]]
"""For each content statistic, its quantiles at `OUTLIER_FRACTION` and at 1 minus that."""
BOLUS_RANGES: Ranges = {
    "temporal_change": (3.0, 20.0),
    "structure": (0.8, 1.0),
    "enhancement": (0.75, 0.9),
    "pattern_change": (0.6, 1.7),
    "rise_rate": (0.1, 0.3),
    "duration_s": (50.0, 180.0),
}
"""Assumed for a model that is known to have learned from contrast studies, but recorded no ranges."""


@dataclass(frozen=True)
class TrainingRecord:
    """Exports carry all of it, so it holds no patient id, case name or image. Empty fields are unknown."""

    signatures: tuple[bytes, ...] = ()
    """Also of the cines behind the weights that the fold started from."""
    content_ranges: Ranges = field(default_factory=dict)
    frame_sizes: frozenset[tuple[int, int]] = frozenset()
    """Each (height, width) that occurs."""

    @classmethod
    def from_cohort(cls, cohort: Cohort, indices: Sequence[int], inherited: Sequence[bytes] = ()) -> "TrainingRecord":
        def select_values(column: Sequence[Any] | None) -> list[Any]:
            return [column[index] for index in indices] if column else []

        return cls(
            tuple(sorted({*select_values(cohort.signatures), *inherited} - {b""})),
            compute_ranges(select_values(cohort.content_statistics)),
            frozenset((case.frame_height, case.frame_width) for case in select_values(cohort.acquisition)),
        )

    def to_record(self) -> Record:
        return {
            "signatures": [base64.b64encode(signature).decode() for signature in self.signatures],
            "content_ranges": self.content_ranges,
            "frame_sizes": sorted(self.frame_sizes),
        }

    @classmethod
    def from_record(cls, record: Record) -> "TrainingRecord":
        """Call it inside `records.parsing`."""
        ranges = {name: (float(low), float(high)) for name, (low, high) in record["content_ranges"].items()}
        if not np.isfinite(list(ranges.values())).all():
            raise ValueError(f"`content_ranges` must be finite, not {ranges}")
        return cls(
            tuple(base64.b64decode(text, validate=True) for text in record["signatures"]),
            ranges,
            frozenset((int(height), int(width)) for height, width in record["frame_sizes"]),
        )

    def save(self, fold_directory: Path) -> None:
        write_record(fold_directory / TRAINING_RECORD, "training", self.to_record())

    @classmethod
    def load(cls, fold_directory: Path) -> "TrainingRecord":
        """Returns an empty record for a fold of release 0.3.0."""
        path = fold_directory / TRAINING_RECORD
        with parsing(path):
            return cls.from_record(read_record(path, "training")) if path.exists() else cls()


def compute_ranges(statistics: Sequence[Mapping[str, float]]) -> Ranges:
    """Leaves out a statistic that at least half of the cases lack."""
    ranges = {}
    for name in sorted(set().union(*statistics)):
        values = sorted(case[name] for case in statistics if name in case)
        if 2 * len(values) > len(statistics):
            outlier_count = int(OUTLIER_FRACTION * len(values))
            ranges[name] = values[outlier_count], values[-1 - outlier_count]
    return ranges
