"""A method's metrics as `metrics.json` holds them: fractions, with null for what is undefined."""

import math
import statistics
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from typing import Any

import numpy as np

from experiments.statistics.bootstrap import intervals_of
from experiments.statistics.diagnostics import ResultWarning
from experiments.statistics.metrics import metrics_of
from experiments.statistics.predictions import Predictions


def summarise_pooled(predictions: Predictions) -> dict[str, Any]:
    return {
        "cases": len(set(predictions.cases)),
        "patients": len(set(predictions.patients)),
        "pooled": _with_nulls(metrics_of(predictions)),
        "intervals": intervals_of(predictions),
    }


def summarise_folds(predictions: Predictions) -> dict[str, Any]:
    """Adds each fold's metrics, and their mean and sample SD over the folds where they are defined."""
    folds = {
        int(fold): metrics_of(predictions.take(predictions.folds == fold)) for fold in np.unique(predictions.folds)
    }
    pooled = summarise_pooled(predictions)
    defined = {name: [fold[name] for fold in folds.values() if not math.isnan(fold[name])] for name in pooled["pooled"]}
    return {
        "folds": [{"fold": index, **_with_nulls(fold)} for index, fold in folds.items()],
        "mean": {name: statistics.fmean(values) if values else None for name, values in defined.items()},
        "std": {name: statistics.stdev(values) if len(values) > 1 else None for name, values in defined.items()},
        **pooled,
    }


def metrics_record(
    summaries: Mapping[str, dict[str, Any]],
    positive: str | None,
    simulated: bool,
    warnings: Iterable[ResultWarning] = (),
) -> dict[str, Any]:
    """The first method's summary, with the others' under `baselines`."""
    (method, own), *baselines = summaries.items()
    header = {"method": method, "positive": positive, "simulated": simulated}
    return {**header, "warnings": [asdict(warning) for warning in warnings], **own, "baselines": dict(baselines)}


def or_null(value: float) -> float | None:
    return None if math.isnan(value) else float(value)


def _with_nulls(values: dict[str, float]) -> dict[str, float | None]:
    return {name: or_null(value) for name, value in values.items()}
