"""A fold's `explanations.json`."""

import base64
import math
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from data_pipeline.cohort import Cohort
from experiments.explanations.building import explain
from experiments.explanations.case import ExplainedCase, Points
from experiments.explanations.choosing import MOST_CASES, most_telling
from experiments.methods.interface import Rows, Scores
from experiments.statistics.predictions import from_scores
from experiments.storage.records import Record, parsing, read_record, write_record
from experiments.storage.run_folder import RunFolder
from experiments.stored_model import fold_folder

EXPLANATIONS = "explanations.json"
FEWEST_PER_FOLD = 16


def keep_explanations(folder: Path, cohort: Cohort, rows: Rows, scores: Scores) -> None:
    """Stores a fold's test cases in its `folder`: all of them, or the fold's share of those that a report shows."""
    if scores.frames is None:
        return
    predictions = from_scores(cohort.cases, rows, scores, None)
    share = max(math.ceil(MOST_CASES * len(rows) / len(cohort.cases)), FEWEST_PER_FOLD)
    cases = explain(cohort, rows, predictions, scores.frames, most_telling(predictions, share))
    write_record(folder / EXPLANATIONS, "explanations", {"cases": [_to_record(case) for case in cases]}, private=True)


def explained_cases(run: Path, folds: Sequence[int] | None = None) -> list[ExplainedCase]:
    """What the finished folds of a run folder hold. A fold need not hold any."""
    cases = []
    for fold in RunFolder(run).finished_folds() if folds is None else folds:
        if (path := fold_folder(run, fold) / EXPLANATIONS).exists():
            with parsing(path):
                cases += [_from_record(case, fold) for case in read_record(path, "explanations")["cases"]]
    return cases


def read_view_curves(fold_directory: Path) -> list[np.ndarray]:
    """Returns the whole view's brightness over time for each explained case, if this user can read the file."""
    if not os.access(path := fold_directory / EXPLANATIONS, os.R_OK):
        return []
    with parsing(path):
        curves = [case["view_curve"] for case in read_record(path, "explanations")["cases"]]
        return [np.array(curve, np.float64)[:, 1] for curve in curves if curve]


def _to_record(case: ExplainedCase) -> Record:
    record = {name: value for name, value in vars(case).items() if name != "fold"}
    return record | {
        **{name: record[name].tolist() for name in ("scores", "selected", "shown")},
        **{name: record[name].round(3).tolist() for name in ("at", "crop_curve", "view_curve")},
        "jpegs": [base64.b64encode(jpeg).decode() for jpeg in case.jpegs],
        "outlines": [outline.round(3).tolist() for outline in case.outlines],
    }


def _from_record(record: Record, fold: int) -> ExplainedCase:
    def points(values: list[list[float]]) -> Points:
        return np.array(values, np.float64).reshape(-1, 2)

    at, scores, selected = np.array([record[name] for name in ("at", "scores", "selected")], np.float64)
    shown, jpegs = zip(*zip(record["shown"], record["jpegs"], strict=True), strict=True)
    return ExplainedCase(
        name=str(record["name"]),
        fold=fold,
        label=record["label"],
        predicted=record["predicted"],
        confidence=float(record["confidence"]),
        axis=record["axis"],
        at=at,
        scores=scores,
        selected=selected.astype(bool),
        shown=np.arange(len(at))[list(shown)],
        jpegs=tuple(base64.b64decode(jpeg, validate=True) for jpeg in jpegs),
        aspect=float(record["aspect"]),
        outlines=tuple(map(points, record["outlines"])),
        crop_curve=points(record["crop_curve"]),
        view_curve=points(record["view_curve"]),
    )
