"""A fold's trained detector, and a cohort as cropped by it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import cv2
import jax
import numpy as np

from data_pipeline.clips.crop import crop_scenes
from data_pipeline.clips.scenes import Mask, Scenes
from data_pipeline.cohort import Cohort
from data_pipeline.console import progress
from data_pipeline.errors import InputError
from data_pipeline.files import cache_folder, digest
from experiments.detection.regions import Detection, find_region
from experiments.detection.views import detector_view
from experiments.methods.fold_training import load_best
from experiments.storage.records import parsing, read_record, write_record
from hitan_jax.model.weights import Weights
from hitan_jax.networks.detection import BATCH, DetectionTask, Segmenter
from hitan_jax.settings import Execution

VERSION = 1
"""Raise this with any change to how a detector is trained or applied, since caches hold both results."""
DETECTOR, DESCRIPTION = "detector", "detector.json"


class Detector:
    def __init__(self, weights: Weights, side: int, execution: Execution | None = None) -> None:
        """`side` is the longest of the views that it learned from. Larger ones are shrunk to that."""
        self.side, self._segmenter = side, Segmenter(weights, side, execution)
        self.digest = digest(side, *(np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(weights)))

    @classmethod
    def load(cls, fold: Path) -> "Detector":
        """That of a finished fold's folder."""
        path = fold / DETECTOR / DESCRIPTION
        with parsing(path):
            side = read_record(path, "detector")["side"]
            if side not in range(1, 1025):
                raise ValueError(f"{side!r} is no view's side")
        return cls(load_best(path.parent, DetectionTask()), int(side))

    def find(self, scenes: Scenes, rows: Sequence[int], cache: Path) -> dict[int, Detection]:
        """The nodule in each of `rows`. Every method and run that has this detector shares the results."""
        key = digest(VERSION, self.digest, jax.default_backend(), [scenes.paths[row].name for row in rows])
        path = cache_folder(cache, "detections") / f"{key}.json"
        if not path.exists():
            found: list[Detection] = []
            with progress("Detecting", len(rows)) as advance:
                for start in range(0, len(rows), BATCH):
                    found += self._find(scenes, part := rows[start : start + BATCH])
                    advance(len(part))
            write_record(path, "detections", {"cases": [each.to_record() for each in found]})
        with parsing(path):
            return dict(zip(rows, map(Detection.from_record, read_record(path, "detections")["cases"]), strict=True))

    def _find(self, scenes: Scenes, rows: Sequence[int]) -> list[Detection]:
        cines = (scenes.read(row, "contrast")[0] for row in rows)
        views, sizes = zip(*((detector_view(cine, self.side), cine.shape[:0:-1]) for cine in cines), strict=True)
        maps = self._segmenter(views)
        if not all(np.isfinite(each).all() for each in maps):
            raise InputError("The detector gives values that are not finite. Its weights diverged or are damaged.")
        return [find_region(cv2.resize(each, size)) for each, size in zip(maps, sizes, strict=True)]


def cropped_by(detections: Mapping[int, Detection], scenes: Scenes, like: Cohort) -> Cohort:
    """A case without a detection keeps its own mask."""

    def mask(row: int) -> Mask:
        return detections[row].mask() if row in detections else scenes.read(row, "mask")[0]

    cohort = crop_scenes(scenes.with_masks(mask), like.cases, like.preprocessing, like.size_unit, like.cache)
    return replace(cohort, **like.get_metadata())
