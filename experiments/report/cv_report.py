"""What a cross-validation shows for its finished folds: `metrics.json`, the tables and `report.html`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from data_pipeline.cohort import Cases
from data_pipeline.console import counted
from experiments.explanations import explained_cases
from experiments.registry import method_title
from experiments.report.case_sections import tested_sections
from experiments.report.choice_section import choice_section
from experiments.report.figures import learning_picture, score_pictures
from experiments.report.method_section import method_section
from experiments.report.page import Outcome, Page, Section
from experiments.report.score_tables import (
    BASELINES,
    GROUP_METRICS,
    HEADLINE,
    group_note,
    headline_tiles,
    interval_table,
    label_metrics,
    levels_note,
    mean_and_sd,
    method_table,
    number,
    title_of,
    with_interval,
)
from experiments.report.tables import Table, write_tables
from experiments.statistics.diagnostics import ResultWarning, detect_acquisition_confound, detect_constant_prediction
from experiments.statistics.predictions import Predictions
from experiments.statistics.summary import metrics_record, summarise_folds
from experiments.storage.detections import tested_cases
from experiments.storage.history import History
from experiments.storage.records import Record, write_record
from experiments.storage.run_folder import RunFolder
from experiments.wording import INTERVALS, SIMULATED, captioned, cohort_size

if TYPE_CHECKING:
    from experiments.report.detection_section import DetectionReport


def publish_run(folder: RunFolder, cases: Cases, config_warnings: Sequence[ResultWarning] = ()) -> Outcome:
    with folder.lock("folder"):
        config, methods = folder.config(), folder.gather_predictions(cases)
        summaries = {name: summarise_folds(predictions) for name, predictions in methods.items()}
        model = config["model"]
        warnings = [*_collect_result_warnings(folder, config, cases, methods), *config_warnings]
        metrics = metrics_record(summaries, model["positive"], cases.simulated, warnings)
        metrics["complete"] = len(metrics["folds"]) == config["total_folds"]
        detection = None
        if model["roi"] == "detect":
            from experiments.report.detection_section import detection_report  # needs OpenCV, unlike an .npz

            detection = detection_report(folder.path, methods[model["method"]], cases)
            metrics["detection"] = detection.metrics
        write_record(folder.path / "metrics.json", "metrics", metrics)

        titles = {name: method_title(name, model["size_unit"]) for name in methods}
        report = _Report(
            folder,
            config,
            cases,
            {titles[name]: predictions for name, predictions in methods.items()},
            {titles[name]: summary for name, summary in summaries.items()},
            detection,
            warnings,
        )
        tables = [
            *report.tables,
            *(table for section in report.choices + report.detections for table in section.tables),
        ]
        write_tables(folder.path / "tables", tables, cases.simulated)
        return Outcome(metrics, report.text(), report.page().write(folder.path))


def _collect_result_warnings(
    run_directory: RunFolder, config: Record, cases: Cases, methods: Mapping[str, Predictions]
) -> Iterator[ResultWarning]:
    settings, predictions = config["settings"], methods[config["model"]["method"]]
    folds, tested_count = np.unique(predictions.folds).tolist(), len(set(predictions.cases))
    if cases.simulated:
        yield ResultWarning("simulated", SIMULATED)
    if settings["quick"]:
        message = f"A --quick trial on {counted(len(cases), 'case')}, not the full protocol."
        if run_directory.histories(folds):
            message += f" After only {counted(settings['epochs'], 'epoch')}, the network may be undertrained."
        yield ResultWarning("quick_trial", message)
    if len(folds) < config["total_folds"]:
        yield ResultWarning("incomplete", f"Incomplete: {len(folds)} of {config['total_folds']} folds are finished.")
    elif tested_count < len(cases):
        yield ResultWarning("untested_cases", f"These splits test only {tested_count:,} of the {len(cases):,} cases.")
    if "acquisition" in methods:
        yield from detect_acquisition_confound(methods["acquisition"])
    else:
        yield ResultWarning(
            "acquisition_unchecked",
            "There is no acquisition baseline, because an earlier release wrote the cohort file or some of the folds. "
            "Differences in frame rate, duration or frame size between the labels would go undetected.",
        )
    yield from detect_constant_prediction(predictions)


class _Report:
    """The model comes first in `methods` and `summaries`, which are keyed by title."""

    def __init__(
        self,
        folder: RunFolder,
        config: Record,
        cases: Cases,
        methods: Mapping[str, Predictions],
        summaries: Mapping[str, Record],
        detection: DetectionReport | None,
        warnings: Sequence[ResultWarning],
    ) -> None:
        self.warnings = warnings
        self.config, self.cases, self.methods, self.summaries = config, cases, methods, summaries
        self.title, self.predictions = next(iter(methods.items()))
        self.summary = summaries[self.title]
        self.folds = [fold["fold"] for fold in self.summary["folds"]]
        self.histories: Sequence[History] = folder.histories(self.folds)
        self.devices = folder.devices(self.folds)
        self.explained = explained_cases(folder.path, self.folds)
        self.choices = [choice_section(folder.path, self.folds)] if config["model"]["method"] == "auto" else []
        self.detections = [detection.section] if detection else []
        self.more_text = [table.to_text() for section in self.choices for table in section.tables]
        self.more_text += [detection.text] if detection else []
        self.notes = [case.note for case in tested_cases(folder.path, self.predictions)] if detection else []
        self.tables = self._score_tables()

    def text(self) -> str:
        caption = f"Pooled over {counted(len(self.folds), 'fold')}, with 95% intervals. {group_note(self.predictions)}"
        table = method_table("", caption, self.summaries, HEADLINE, with_interval)
        return "\n".join(["\n\n".join([table.to_text(), *self.more_text]), *map(str, self.warnings)])

    def page(self) -> Page:
        by_label, by_group, pooled, by_fold = self.tables
        simulated = self.cases.simulated
        score = "Canonical correlation" if self.config["model"]["method"] == "dcca" else "Label accuracy"
        learning = [learning_picture(self.histories, simulated, score)] if self.histories else []
        settings = self.config["settings"]
        rounds = f", repeated {settings['repeats']} times" if settings["repeats"] > 1 else ""
        folds = counted(settings["folds"], "fold") + rounds
        mistakes, other_cases = tested_sections(self.predictions, self.explained, self.notes, self.config)
        return Page(
            title=f"{self.title}: cross-validation",
            subtitle=f"{cohort_size(self.cases.names, self.cases.patients)}; {folds}",
            warnings=self.warnings,
            tiles=headline_tiles(self.summaries, "pooled"),
            sections=[
                mistakes,
                Section("Scores over the folds", [*levels_note(self.cases.hierarchy), BASELINES], [by_label, by_group]),
                Section("Pooled test predictions", tables=[pooled], pictures=score_pictures(self.methods, simulated)),
                *self.choices,
                Section("Fold by fold", tables=[by_fold], pictures=learning),
                *self.detections,
                other_cases,
                method_section(self.title, self.config, self.cases, self.histories, self.devices),
            ],
        )

    def _score_tables(self) -> list[Table]:
        hierarchy, simulated, note = self.cases.hierarchy, self.cases.simulated, group_note(self.predictions)
        spread = f"mean ± SD over {len(self.folds)} folds" if len(self.folds) > 1 else "in one fold"
        by_label = captioned(f"Labels, {spread}.", simulated)
        by_group = captioned(f"Groups, {spread}. {note}", simulated)
        pooled = captioned(f"All test predictions together, with {INTERVALS}. {note}", simulated)
        shown = (*HEADLINE, "group_sensitivity", "group_specificity")
        by_fold = [
            [
                str(fold["fold"]),
                str(np.sum(self.predictions.folds == fold["fold"])),
                *(number(name, fold[name]) for name in shown),
            ]
            for fold in self.summary["folds"]
        ]
        return [
            method_table("labels", by_label, self.summaries, label_metrics(hierarchy), mean_and_sd),
            method_table("groups", by_group, self.summaries, GROUP_METRICS, mean_and_sd),
            interval_table(pooled, self.summaries, hierarchy),
            Table(
                "folds",
                captioned(f"{self.title} in each fold.", simulated),
                ["Fold", "Test cases", *map(title_of, shown)],
                by_fold,
            ),
        ]
