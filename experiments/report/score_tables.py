"""The tables that reports share: methods against metrics, and case by case."""

from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np

from data_pipeline.cohort import UNLABELLED, Hierarchy
from experiments.report.page import Tile
from experiments.report.tables import Table
from experiments.statistics.predictions import Predictions
from experiments.storage.predictions_file import names_of
from experiments.storage.records import Record

UNDEFINED = "n/a"
TITLES = {
    "accuracy": "Label accuracy",
    "macro_precision": "Macro precision",
    "macro_recall": "Macro recall",
    "macro_f1": "Macro F1",
    "brier": "Label Brier score",
    "group_auc": "Group AUC",
    "group_accuracy": "Group accuracy",
    "group_sensitivity": "Sensitivity",
    "group_specificity": "Specificity",
    "group_ppv": "PPV",
    "group_npv": "NPV",
    "group_f1": "Group F1",
    "group_brier": "Group Brier score",
}
HEADLINE = ("accuracy", "macro_f1", "group_auc")
GROUP_METRICS = tuple(name for name in TITLES if name.startswith("group_") and name != "group_brier")
BASELINES = (
    "The baselines learn from each fold's training and validation cases. Majority label gives every case the labels' "
    "frequencies. Size alone is a logistic regression on the crop's log height and width, and Thumbnail one on the "
    "mean frame at 16×16 pixels. Acquisition, where the cohort records it, is one on how each cine was recorded, "
    "with no tissue content. A model that does not beat them has not shown that it uses perfusion."
)
_AS_FRACTIONS = ("group_auc", "brier", "group_brier")

Cell = Callable[[Record, str], str]
"""Writes one metric of one method's summary."""


def label_metrics(hierarchy: Hierarchy) -> list[str]:
    return [
        *(f"sensitivity_{label}" for label in hierarchy.labels),
        "accuracy",
        "macro_precision",
        "macro_recall",
        "macro_f1",
    ]


def title_of(metric: str) -> str:
    name = TITLES.get(metric) or f"{metric.removeprefix('sensitivity_')} sensitivity"
    return name if metric in _AS_FRACTIONS else f"{name}, %"


def number(metric: str, value: float | None) -> str:
    if value is None or np.isnan(value):
        return UNDEFINED
    return f"{value:z.3f}" if metric in _AS_FRACTIONS else f"{100 * value:z.1f}"


def mean_and_sd(summary: Record, metric: str) -> str:
    """A star marks a mean that leaves out folds in which the metric is undefined."""
    mean, sd = summary["mean"][metric], summary["std"][metric]
    star = "*" if mean is not None and any(fold[metric] is None for fold in summary["folds"]) else ""
    return number(metric, mean) + ("" if sd is None else f" ± {number(metric, sd)}") + star


def with_interval(summary: Record, metric: str) -> str:
    value, interval = summary["pooled"][metric], summary["intervals"][metric]
    bounds = "" if interval is None else f" ({number(metric, interval[0])} to {number(metric, interval[1])})"
    return number(metric, value) + bounds


def headline_tiles(summaries: Mapping[str, Record], scope: str) -> list[Tile]:
    """The first method's pooled scores, each with its interval and the best of the other methods'."""
    (_, own), *others = summaries.items()
    tiles = []
    for metric in HEADLINE:
        remarks = []
        if interval := own["intervals"][metric]:
            remarks.append(f"95% interval {number(metric, interval[0])} to {number(metric, interval[1])}")
        rivals = {name: other["pooled"][metric] for name, other in others if other["pooled"][metric] is not None}
        if rivals:
            best = max(rivals, key=rivals.__getitem__)
            remarks.append(f"Best baseline {number(metric, rivals[best])} ({best})")
        tiles.append(Tile(f"{title_of(metric)} ({scope})", number(metric, own["pooled"][metric]), remarks))
    return tiles


def method_table(name: str, caption: str, summaries: Mapping[str, Record], metrics: Sequence[str], cell: Cell) -> Table:
    """A row for each method."""
    rows = [[method, *(cell(summary, metric) for metric in metrics)] for method, summary in summaries.items()]
    if any(text.endswith("*") for row in rows for text in row[1:]):
        caption += " * Over only the folds in which it is defined."
    return Table(name, caption, ["Method", *map(title_of, metrics)], rows)


def interval_table(
    caption: str, summaries: Mapping[str, Record], hierarchy: Hierarchy, omitted: Collection[str] = ()
) -> Table:
    """A row for every metric that is not `omitted`, with its interval for each method."""
    metrics = [*label_metrics(hierarchy), "brier", *GROUP_METRICS, "group_brier"]
    metrics = [metric for metric in metrics if metric not in omitted]
    rows = [
        [title_of(metric), *(with_interval(summary, metric) for summary in summaries.values())] for metric in metrics
    ]
    return Table("intervals", caption, ["Metric", *summaries], rows)


def group_note(predictions: Predictions) -> str:
    if predictions.positive is not None:
        return f"The positive group is {predictions.positive}."
    if len(predictions.hierarchy.groups) == 1:
        return "With one group, group metrics are undefined."
    return "Group metrics are the mean of each group against the rest."


def levels_note(hierarchy: Hierarchy) -> list[str]:
    """What the tables' labels and groups are, where they differ."""
    if hierarchy.groups == hierarchy.labels:
        return []
    members = [
        f"{group} ({', '.join(np.array(hierarchy.labels)[np.array(hierarchy.parents) == index])})"
        for index, group in enumerate(hierarchy.groups)
    ]
    return [f"Each case is given a label, and the labels fall into groups: {'; '.join(members)}."]


def case_table(caption: str, predictions: Predictions, notes: Sequence[str] = (), folded: bool = False) -> Table:
    """Shows a case by its name alone, never by its patient or its file."""
    labels, groups = predictions.hierarchy.labels, predictions.hierarchy.groups
    truth = np.where(
        predictions.labels == UNLABELLED, names_of(predictions.groups, groups), names_of(predictions.labels, labels)
    )
    flags = np.where(predictions.levels_disagree(), "levels disagree", "")
    words = {
        "Case": list(predictions.cases),
        "Truth": truth.tolist(),
        "Predicted": names_of(predictions.predicted, labels),
        "Predicted group": names_of(predictions.predicted_groups, groups) if groups != labels else [],
        "Note": ["; ".join(filter(None, pair)) for pair in zip(notes or [""] * len(flags), flags, strict=True)],
    }
    shown = [(title, column) for title, column in words.items() if any(column)]
    numbers = [*zip(labels, predictions.probabilities.T, strict=True)]
    if groups != labels:
        numbers += zip(groups, predictions.group_probabilities.T, strict=True)
    columns = [*shown, *((f"p({name})", [f"{value:.3f}" for value in values]) for name, values in numbers)]
    rows = list(zip(*(column for _, column in columns), strict=True))
    return Table("cases", caption, [title for title, _ in columns], rows, len(shown), folded)
