"""Writing `predictions.csv`."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from data_pipeline.cohort import UNLABELLED, Hierarchy
from data_pipeline.errors import InputError
from experiments.statistics.predictions import NO_FOLD, Predictions
from experiments.storage.spreadsheet import write_csv

PREDICTIONS = "predictions.csv"
NOTE_COLUMN = "note"
SEEN_COLUMN = "seen_in_training"
SHARED_ID_COLUMN = "patient_id_in_training"


def write_predictions(path: Path, predictions: Predictions, extra: Mapping[str, Sequence[object]]) -> None:
    """Probabilities keep every digit, so that metrics computed from the file equal the reported ones."""
    columns = {**columns_of(predictions), **extra}
    write_csv(path, list(columns), zip(*columns.values(), strict=True))


def columns_of(predictions: Predictions) -> dict[str, list[Any]]:
    labels, groups = predictions.hierarchy.labels, predictions.hierarchy.groups
    label_columns, group_columns = probability_columns(predictions.hierarchy)
    coarse = [] if predictions.coarse is None else _to_columns(predictions.coarse)
    return {
        "case": list(predictions.cases),
        "patient": list(predictions.patients),
        "cine": list(predictions.cines),
        "fold": ["" if fold == NO_FOLD else fold for fold in predictions.folds.tolist()],
        "label": names_of(predictions.labels, labels),
        "predicted": names_of(predictions.predicted, labels),
        **dict(zip(label_columns, _to_columns(predictions.probabilities), strict=True)),
        "group": names_of(predictions.groups, groups),
        "predicted_group": names_of(predictions.predicted_groups, groups),
        **dict(zip(group_columns, _to_columns(predictions.group_probabilities), strict=True)),
        **{f"coarse_{group}": column for group, column in zip(groups, coarse, strict=False)},
    }


def _to_columns(probabilities: Float[np.ndarray, "rows classes"]) -> list[list[float | str]]:
    """A rejected case's probabilities are NaN, and become empty cells."""
    return [["" if math.isnan(value) else value for value in column] for column in probabilities.T.tolist()]


def probability_columns(hierarchy: Hierarchy) -> tuple[list[str], list[str]]:
    """The columns of the labels' probabilities and of the groups'."""
    of_labels = [f"p_{label}" for label in hierarchy.labels]
    of_groups = [f"p_group_{group}" for group in hierarchy.groups]
    if shared := sorted({*of_labels} & {*of_groups}):
        raise InputError(f"A label and a group would share the column {shared[0]} in {PREDICTIONS}. Rename one.")
    return of_labels, of_groups


def names_of(indices: Int[np.ndarray, "rows"], names: Sequence[str]) -> list[str]:
    return ["" if index == UNLABELLED else names[index] for index in indices]
