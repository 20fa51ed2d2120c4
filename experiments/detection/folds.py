"""Detection inside a cross-validation: each fold's crops, and how its detector did on the test cases."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Int

from data_pipeline.cohort import Cohort
from experiments.detection.detector import DESCRIPTION, DETECTOR, Detector, cropped_by
from experiments.detection.drawings import DrawnScenes
from experiments.detection.notes import TWO_NODULES, note, shares_cine
from experiments.detection.overlays import PER_ROW, overlay
from experiments.detection.regions import box_iou, dice
from experiments.detection.training import train_detectors
from experiments.methods.interface import FoldTask, Model
from experiments.settings.experiment import Experiment
from experiments.statistics.predictions import score_cases
from experiments.storage.detections import FoldRecord, Tested
from experiments.storage.records import read_record
from experiments.wording import some_of
from experiments.writer import say_once


def detect_in_folds(
    cohort: Cohort, tasks: Sequence[FoldTask], experiment: Experiment
) -> Iterator[tuple[FoldTask, Cohort]]:
    """Each fold, with every case cropped by that fold's detector. Every process of a job must take part."""
    scenes, cases = DrawnScenes.of(cohort), cohort.cases
    assert cohort.cache is not None
    sharers = [name for name, shares in zip(cases.names, shares_cine(cases), strict=True) if shares]
    if sharers:
        advice = f"The detector finds one nodule in each: {TWO_NODULES}, and --roi given."
        say_once(f"{some_of(sharers)} share cines. {advice}")
    detectors = train_detectors(scenes, tasks, experiment.detector, experiment.execution, cohort.cache)
    for task in tasks:
        found = detectors[task.index].find(scenes.unmarked, range(len(cases)), cohort.cache)
        yield task, cropped_by(found, scenes.unmarked, cohort)


def keep_detection_scores(
    folder: Path, drawn: Cohort, detected: Cohort, test: Int[np.ndarray, "test"], model: Model
) -> None:
    """Stores how the detections match the drawings, and what the same classifier makes of the drawings' crops."""
    scenes, names, shared = DrawnScenes.of(drawn), drawn.cases.names, shares_cine(drawn.cases)
    assert detected.cache is not None
    detector = Detector.load(folder)
    found = detector.find(scenes.unmarked, range(len(names)), detected.cache)  # read back from the cache

    def judged(row: int) -> Tested:
        case = Tested(names[row], note([found[row].doubt, "shared" * shared[row]]))
        if kind := scenes.drawings[row]:
            masks = found[row].mask(), scenes.truth(row)
            case.box_iou, case.dice = box_iou(*masks), dice(*masks) if kind == "mask" else None
        return case

    tested = {row: judged(row) for row in test.tolist()}
    ranked = sorted((row for row in tested if scenes.drawings[row]), key=lambda row: tested[row].box_iou or 0)
    if ranked:
        for row, scores in zip(ranked, score_cases(model, drawn, np.array(ranked), folder).labels, strict=True):
            tested[row].by_drawing = scores.tolist()
    for row in {*ranked[:PER_ROW], *ranked[-PER_ROW:]}:
        tested[row].overlay = overlay(scenes.unmarked, row, found[row].mask(), scenes.truth(row))
    learned_from = read_record(folder / DETECTOR / DESCRIPTION, "detector")["cases"]
    FoldRecord(detector.digest, learned_from, list(tested.values())).save(folder)
