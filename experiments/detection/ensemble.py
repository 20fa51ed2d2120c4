"""A stored run's detectors, for new cines. Each fold's classifier sees the crops of its own detector."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Bool

from data_pipeline.cohort import Cohort
from experiments.detection.detector import Detector, cropped_by
from experiments.detection.notes import FAILURES, note, shares_cine
from experiments.detection.regions import Detection


class FoldDetectors:
    def __init__(self, folds: Sequence[Path], cache: Path) -> None:
        self._detectors, self._cache = [Detector.load(fold) for fold in folds], cache

    def cropped(self, cohort: Cohort, place: int) -> Cohort:
        """With the nodules that are not drawn found by the detector at `place` among the folds."""
        assert cohort.scenes is not None
        found = self._found(cohort, place)
        return cropped_by(found, cohort.scenes, cohort) if found else cohort

    def notes(self, cohort: Cohort) -> tuple[str, ...]:
        """A doubt of any fold's detector counts."""
        folds = [self._found(cohort, place) for place in range(len(self._detectors))]
        return tuple(
            note([*sorted({found[row].doubt for found in folds}), "shared" * shared] if row in folds[0] else ["drawn"])
            for row, shared in enumerate(shares_cine(cohort.cases))
        )

    def find_failures(self, cohort: Cohort) -> Bool[np.ndarray, "folds cases"]:
        """Returns where a fold's detector found no nodule. A case that is drawn never fails."""
        failures = np.zeros((len(self._detectors), len(cohort.cases)), bool)
        for fold_index, fold_failures in enumerate(failures):
            for case_index, detection in self._found(cohort, fold_index).items():
                fold_failures[case_index] = detection.doubt in FAILURES
        return failures

    def _found(self, cohort: Cohort, place: int) -> dict[int, Detection]:
        scenes, detector = cohort.scenes, self._detectors[place]
        assert scenes is not None
        rows = cohort.derived("undrawn", lambda: [row for row in range(len(cohort.cases)) if scenes.mask(row) is None])
        return detector.find(scenes, rows, self._cache) if rows else {}
