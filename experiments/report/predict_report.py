"""What `predict` shows: each case's probabilities and, for labelled cases that the model has not met, metrics."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from data_pipeline.console import counted
from experiments.predictor import Result
from experiments.registry import method_title
from experiments.report.case_sections import predicted_sections
from experiments.report.page import Outcome, Page, Section, Tile, settings_section
from experiments.report.predict_warnings import collect_warnings
from experiments.report.score_tables import (
    BASELINES,
    HEADLINE,
    case_table,
    group_note,
    headline_tiles,
    interval_table,
    levels_note,
    method_table,
    with_interval,
)
from experiments.report.tables import Table, write_tables
from experiments.statistics.diagnostics import ResultWarning
from experiments.statistics.predictions import Predictions
from experiments.statistics.summary import metrics_record, summarise_pooled
from experiments.storage.output_folder import OutputFolder
from experiments.storage.predictions_file import NOTE_COLUMN, PREDICTIONS
from experiments.storage.records import Record, write_record
from experiments.storage.spreadsheet import write_csv
from experiments.stored_model import StoredModel
from experiments.wording import (
    DISAGREEMENT,
    INTERVALS,
    RESEARCH_ONLY,
    WHOSE_CASE,
    captioned,
)

NOTES = {"cine": "seen in training", "patient": "patient seen in training", "no": ""}
REJECTION = (
    "A model gives confident probabilities for any input, so a case gets none if it lacks what the training cases "
    "showed, or if the detector found no nodule. `hitan check --out` draws the view and the curve that were measured."
)


def publish_prediction(
    folder: OutputFolder, model: StoredModel, result: Result, baselines: Mapping[str, Predictions]
) -> Outcome:
    config, description, predictions = folder.config(), model.description, result.predictions
    simulated = config["data"]["simulated"]
    rows = result.rows()
    write_csv(folder.path / PREDICTIONS, list(rows[0]), (list(row.values()) for row in rows))

    notes = [
        "; ".join(filter(None, pair)) for pair in zip(map(NOTES.get, result.seen), result.format_notes(), strict=True)
    ]
    detection = []
    if result.notes is not None:
        from experiments.report.detection_section import predicted_section  # slow to import

        detection = [predicted_section(result, simulated)]
    scored_indices = np.flatnonzero(~result.rejected)
    scored = predictions.take(scored_indices)
    cases = case_table(captioned("Probabilities by case.", simulated), scored, [notes[i] for i in scored_indices])
    rejected_rows = [(row["case"], row[NOTE_COLUMN]) for row in rows if not row["predicted"]]
    rejected = Table("rejected", "Cases without a prediction.", ["Case", "Note"], rejected_rows, 2)
    methods = {
        name: each.take(result.testable) for name, each in {description.method: predictions, **baselines}.items()
    }
    warnings = list(collect_warnings(config, model, result, methods))
    folds = config["settings"]["folds"]
    page = Page(
        title=f"{method_title(description.method, description.size_unit)}: predictions",
        subtitle=f"{counted(len(scored), 'case')}, scored by "
        + (f"the mean of {len(folds)} folds' models" if len(folds) > 1 else f"the model of fold {folds[0]}")
        + (f"; {len(rejected_rows):,} rejected" if rejected_rows else ""),
        warnings=warnings,
        tiles=_case_tiles(predictions) if len(scored) == len(rows) == 1 else (),
        sections=[
            *detection,
            *([Section("Cases", [WHOSE_CASE, DISAGREEMENT], [cases])] if len(scored) else []),
            settings_section(config),
        ],
    )
    metrics, texts = None, [_for_terminal(cases, scored).to_text()] if len(scored) else []
    if rejected_rows:
        texts.append("\n".join([rejected.caption, *(f"{name}: {note}" for name, note in rejected_rows)]))
    if result.testable.any():
        metrics, page, summary = _with_metrics(folder, page, methods, config, result, warnings)
        texts.append(summary)
    rejections = [Section("Rejected cases", [REJECTION], [rejected])] if rejected_rows else []
    page = replace(page, sections=[*rejections, *predicted_sections(result, notes, config), *page.sections])
    text = "\n".join(["\n\n".join(texts), *map(str, warnings), RESEARCH_ONLY])
    return Outcome(metrics, text, page.write(folder.path))


def _with_metrics(
    folder: OutputFolder,
    page: Page,
    methods: Mapping[str, Predictions],
    config: Record,
    result: Result,
    warnings: Sequence[ResultWarning],
) -> tuple[Record, Page, str]:
    from experiments.report.figures import score_pictures  # slow to import, and one unlabelled cine has no figures

    simulated, (own, *_) = config["data"]["simulated"], methods.values()
    summaries = {name: summarise_pooled(predictions) for name, predictions in methods.items()}
    metrics: Record = metrics_record(summaries, own.positive, simulated, warnings) | {
        "rejected": result.count_rejected()
    }
    has_new_id = result.testable & ~result.has_ambiguous_id
    if 0 < has_new_id.sum() < result.testable.sum():
        metrics["without_shared_ids"] = summarise_pooled(result.predictions.take(has_new_id))
    write_record(folder.path / "metrics.json", "metrics", metrics)

    titles = {name: method_title(name, config["model"]["size_unit"]) for name in methods}
    titled = {titles[name]: summary for name, summary in summaries.items()}
    if "without_shared_ids" in metrics:
        titled_subset = {f"{next(iter(titled))}, without shared ids": metrics["without_shared_ids"]}
    else:
        titled_subset = {}
    caption = captioned(f"On {counted(len(own), 'labelled case')}, with {INTERVALS}. {group_note(own)}", simulated)
    table = interval_table(caption, titled | titled_subset, own.hierarchy)
    write_tables(folder.path / "tables", [table], simulated)
    pictures = score_pictures({titles[name]: predictions for name, predictions in methods.items()}, simulated)
    text = [*levels_note(own.hierarchy), *([BASELINES] if len(methods) > 1 else [])]
    sections = [Section("Scores", text, [table], pictures), *page.sections]
    page = replace(page, sections=sections, tiles=page.tiles or headline_tiles(titled, counted(len(own), "case")))
    return metrics, page, method_table("", caption, titled | titled_subset, HEADLINE, with_interval).to_text()


def _for_terminal(cases: Table, predictions: Predictions) -> Table:
    """The page's table is too wide for one. A single case is turned on its side, and several lose most columns."""
    if len(predictions) == 1:
        name, *facts = zip(cases.header, cases.rows[0], strict=True)
        return replace(cases, header=name, rows=facts, text_columns=2)
    words = [column for column, title in enumerate(cases.header[: cases.text_columns]) if title != "Predicted group"]
    header = [*(cases.header[column] for column in words), "p(predicted)"]
    numbers = [predictions.probabilities.max(axis=1)]
    if (positive := predictions.positive) is not None:
        header.append(f"p({positive})")
        numbers.append(predictions.group_probabilities[:, predictions.hierarchy.groups.index(positive)])
    rows = [
        [*(row[column] for column in words), *(f"{value:.3f}" for value in values)]
        for row, *values in zip(cases.rows, *numbers, strict=True)
    ]
    caption = f"{cases.caption} {PREDICTIONS} has them all, with each case's cine."
    return Table(cases.name, caption, header, rows, len(words))


def _case_tiles(case: Predictions) -> list[Tile]:
    label, group, hierarchy = case.predicted[0], case.predicted_groups[0], case.hierarchy
    tiles = [
        Tile("Most probable group", hierarchy.groups[group], [f"Probability {case.group_probabilities[0, group]:.3f}"]),
        Tile("Most probable label", hierarchy.labels[label], [f"Probability {case.probabilities[0, label]:.3f}"]),
    ]
    return tiles[1:] if hierarchy.groups == hierarchy.labels else tiles
