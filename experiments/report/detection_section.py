"""What reports say of the detector: its scores on a run's test folds, and its outlines on new cines."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING

import numpy as np

from data_pipeline.cohort import Cases
from data_pipeline.console import counted
from experiments.detection import notes
from experiments.detection.overlays import PER_ROW, overlay
from experiments.methods.interface import Scores
from experiments.report.overlay_figure import draw_overlays
from experiments.report.page import Picture, Section
from experiments.report.score_tables import HEADLINE, UNDEFINED, group_note, method_table, with_interval
from experiments.report.tables import Table
from experiments.statistics.predictions import Predictions, from_scores
from experiments.statistics.summary import summarise_pooled
from experiments.storage.detections import DETECTION, Tested, fold_records, tested_cases
from experiments.storage.records import Record, parsing
from experiments.wording import INTERVALS, captioned

if TYPE_CHECKING:
    from experiments.predictor import Result

TITLE = "Finding the nodule"
GOOD_IOU = 0.5
MOST_PREDICTED_OVERLAYS = 4 * PER_ROW
ONE_NODULE = f"The detector reports one nodule in each cine, whether it holds none or several: {notes.TWO_NODULES}."
PICTURE = "Each picture is the mean of the key frames, coarse on purpose so that text in the view cannot be read."


@dataclass(frozen=True)
class DetectionReport:
    metrics: Record
    """For `metrics.json`, under `detection`."""
    section: Section
    text: str
    """For the terminal."""


def detection_report(run: Path, predictions: Predictions, cases: Cases) -> DetectionReport:
    """Of the finished folds of a run with `--roi detect`, whose model made `predictions`."""
    with parsing(run / "fold_*" / DETECTION):
        tested = tested_cases(run, predictions)
        folds = {
            fold: {**_scores(each.tested), "learned_from": each.learned_from}
            for fold, each in fold_records(run, predictions.folds).items()
        }
        metrics = {"folds": [{"fold": fold, **each} for fold, each in folds.items()], "pooled": _scores(tested)}
        tables = [_score_table(metrics, cases.simulated)]
        if crops := _classified_both_ways(tested, predictions, cases):
            metrics |= {"with_detections": crops["Detections"], "with_drawings": crops["Drawn nodules"]}
            caption = (
                f"The same classifiers on the {counted(crops['Detections']['cases'], 'drawn test case')}, "
                f"cropped each way, with {INTERVALS}. {group_note(predictions)}"
            )
            table = method_table("crops", captioned(caption, cases.simulated), crops, HEADLINE, with_interval)
            tables.append(replace(table, header=["Cropped by", *table.header[1:]]))
        remarks = notes.summary([each.note for each in tested])
        pictures = _best_and_worst(tested, cases.simulated)
    text = "\n\n".join(table.to_text() for table in tables)
    if remarks:
        rows = [*dict.fromkeys((each.case, each.note) for each in tested if each.note)]
        tables.append(Table("detection-notes", "Cases with a note", ["Case", "Note"], rows, 2, folded=True))
    method = (
        "In each fold, a CEUS-Net learned from some of the training cases' drawn nodules, and every case was cropped "
        "by what it found. Drawings of validation and test cases reach no prediction. The classifiers learned from "
        "detections, so one that learns from drawings (--roi given) may score otherwise on them."
    )
    return DetectionReport(
        metrics, Section(TITLE, [method, ONE_NODULE, *remarks], tables, pictures), "\n".join([text, *remarks])
    )


def predicted_section(result: "Result", simulated: bool) -> Section:
    """The outlines to check by eye, for a `Result` that has `notes`. Cases with a note come first."""
    scenes, names = result.cohort.scenes, result.predictions.cases
    assert scenes is not None and result.notes is not None
    detected = {row: note for row, note in enumerate(result.notes) if note != notes.NOTES["drawn"]}
    shown = sorted(detected, key=lambda row: not detected[row])[:MOST_PREDICTED_OVERLAYS]
    masks = {row: scenes.mask(row) for row in shown}
    cases = [
        (names[row], "has a note" if detected[row] else "", overlay(scenes, row, mask))
        for row, mask in masks.items()
        if mask is not None
    ]
    caption = f"The nodule as the first fold's detector found it, in {len(cases)} of {counted(len(names), 'case')}."
    pictures = [Picture("detections", f"{caption} {PICTURE}", draw_overlays(cases, simulated), True)] if cases else []
    return Section(TITLE, [ONE_NODULE, *notes.summary(result.notes)], pictures=pictures)


def _scores(tested: Sequence[Tested]) -> Record:
    boxes = [each.box_iou for each in tested if each.box_iou is not None]
    masks = [each.dice for each in tested if each.dice is not None]
    return {
        "drawn": len({each.case for each in tested if each.box_iou is not None}),  # repeats test a case again
        "dice": fmean(masks) if masks else None,
        "box_iou": fmean(boxes) if boxes else None,
        "box_iou_at_least_half": fmean(iou >= GOOD_IOU for iou in boxes) if boxes else None,
    }


def _score_table(metrics: Record, simulated: bool) -> Table:
    def cells(scores: Record) -> list[str]:
        formats = {"drawn": "{:,}", "dice": "{:.3f}", "box_iou": "{:.3f}", "box_iou_at_least_half": "{:.1%}"}
        return [UNDEFINED if scores[name] is None else form.format(scores[name]) for name, form in formats.items()]

    rows = [[str(fold["fold"]), f"{fold['learned_from']:,}", *cells(fold)] for fold in metrics["folds"]]
    header = ["Fold", "Cases learned from", "Drawn test cases", "Dice", "Box IoU", f"Box IoU ≥ {GOOD_IOU}"]
    caption = "Detections against drawn nodules on the test folds, as means over cases. Dice leaves out drawn boxes."
    return Table("detection", captioned(caption, simulated), header, [*rows, ["All", "", *cells(metrics["pooled"])]])


def _classified_both_ways(tested: Sequence[Tested], predictions: Predictions, cases: Cases) -> dict[str, Record]:
    drawn = np.array([each.by_drawing is not None for each in tested])
    if not drawn.any():
        return {}
    by_detection, places = predictions.take(drawn), {name: row for row, name in enumerate(cases.names)}
    scores = Scores(np.array([each.by_drawing for each in tested if each.by_drawing is not None]))
    by_drawing = from_scores(cases, np.array([places[n] for n in by_detection.cases]), scores, predictions.positive)
    return {
        "Detections": summarise_pooled(by_detection),
        "Drawn nodules": summarise_pooled(replace(by_drawing, folds=by_detection.folds)),
    }


def _best_and_worst(tested: Sequence[Tested], simulated: bool) -> list[Picture]:
    ranked = sorted((each for each in tested if each.overlay), key=lambda each: each.box_iou or 0)
    cases = [(each.case, f"box IoU {each.box_iou:.2f}", each.overlay or {}) for each in ranked]
    worst = min(PER_ROW, (len(cases) + 1) // 2)
    caption = "The {} detections by box IoU: detected in orange, drawn in blue. " + PICTURE
    return [
        Picture(f"{kind}-detections", caption.format(kind), draw_overlays(shown, simulated), wide=True)
        for kind, shown in {"worst": cases[:worst], "best": cases[worst:][::-1][:PER_ROW]}.items()
        if shown
    ]
