"""The reports' figures, as SVG."""

import io
import textwrap
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import cycle
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from jaxtyping import Bool, Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from sklearn.metrics import roc_curve

from data_pipeline.cohort import UNLABELLED
from data_pipeline.files import atomic_path
from experiments.report.page import Picture
from experiments.report.score_tables import number, title_of
from experiments.statistics.calibration import reliability
from experiments.statistics.metrics import auc, confusion, metrics_of
from experiments.statistics.predictions import Predictions

COLOURS = ("#0072b2", "#7f7f7f", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#000000")
"""Okabe and Ito's, which readers with any colour vision can tell apart."""
DASHES = ("-", ":", "--", "-.", (0, (5, 1, 1, 1, 1, 1)))
STYLE: Any = {
    "text.parse_math": False,  # a label may hold dollar signs
    "text.usetex": False,
    "svg.fonttype": "none",  # the browser draws the text, so that any script shows
    "svg.hashsalt": "hitan",
    "pdf.fonttype": 42,  # journals refuse Type 3 fonts
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}
FOR_PRINT: Any = {".pdf": {"CreationDate": None}, ".png": {}}
SQUARE = (5.0, 4.2)


def score_pictures(methods: Mapping[str, Predictions], simulated: bool) -> list[Picture]:
    """The first method's confusion matrix and calibration, and the ROC curves of all: those that the truth allows."""
    first = next(iter(methods.values()))
    labelled = first.take(first.labels != UNLABELLED)
    pictures = [confusion_picture(labelled, simulated)] if len(labelled) else []
    pictures += roc_pictures(methods, simulated)
    if len(labelled):
        said, right = labelled.probabilities.max(axis=1), labelled.predicted == labelled.labels
        pictures.append(_calibration_picture("the predicted label", said, right, "brier", labelled, simulated))
    if first.positive is not None:
        group = first.hierarchy.groups.index(first.positive)
        said, right = first.group_probabilities[:, group], first.groups == group
        pictures.append(_calibration_picture(first.positive, said, right, "group_brier", first, simulated))
    return pictures


def confusion_picture(predictions: Predictions, simulated: bool) -> Picture:
    names = [textwrap.fill(label, 14) for label in predictions.hierarchy.labels]
    counts = confusion(predictions.labels, predictions.predicted, len(names), np.ones((1, len(predictions))))[0]
    shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    with drawing(SQUARE, simulated) as (figure, svg):
        axes = figure.subplots()
        axes.pcolormesh(shares, cmap="Blues", vmin=0, vmax=1, edgecolors="white")
        for (row, column), count in np.ndenumerate(counts):
            colour = "white" if shares[row, column] > 0.55 else "black"
            axes.text(column + 0.5, row + 0.5, f"{count:.0f}", ha="center", va="center", color=colour)
        centres = np.arange(len(names)) + 0.5
        axes.set_xticks(centres, names, rotation=0 if len(names) <= 4 else 90)
        axes.set_yticks(centres, names)
        axes.set(xlabel="Predicted", ylabel="Truth", ylim=(len(names), 0))
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
    return Picture("confusion", "Confusion matrix: counts of predictions, shaded by share of the row.", svg.getvalue())


def roc_pictures(methods: Mapping[str, Predictions], simulated: bool) -> list[Picture]:
    """One for the positive group, or else one for each group against the rest. Every case's group must be known."""
    first = next(iter(methods.values()))
    names = first.hierarchy.groups
    groups = range(len(names)) if first.positive is None else [names.index(first.positive)]
    pictures = []
    for group in (group for group in groups if 0 < np.sum(first.groups == group) < len(first)):
        with drawing(SQUARE, simulated) as (figure, svg):
            axes = unit_square(figure, "1 − specificity", "Sensitivity")
            lines, titles = [], []
            for (title, method), colour, dash in zip(methods.items(), cycle(COLOURS), cycle(DASHES)):
                truth, scores = method.groups == group, method.group_probabilities[:, group]
                lines += axes.plot(*roc_curve(truth, scores)[:2], color=colour, linestyle=dash, clip_on=False)
                titles.append(f"{textwrap.fill(title, 30)} ({auc(truth, scores, np.ones((1, len(method))))[0]:.3f})")
            axes.legend(lines, titles, loc="lower right", title="AUC")
        pictures.append(Picture(f"roc-{group}", f"ROC curves for {names[group]} against the rest.", svg.getvalue()))
    return pictures


def learning_picture(histories: Sequence[Mapping[str, Sequence[float]]], simulated: bool, score: str) -> Picture:
    """`score` names what the histories' accuracy columns hold."""
    with drawing((10.0, 3.4), simulated) as (figure, svg):
        for axes, measure in zip(figure.subplots(1, 2), ("loss", "accuracy"), strict=True):
            for part, title, colour in (("train", "Training", COLOURS[0]), ("validation", "Validation", COLOURS[2])):
                for index, history in enumerate(histories):
                    axes.plot(
                        history["epoch"],
                        history[f"{part}_{measure}"],
                        color=colour,
                        linewidth=1,
                        alpha=0.75,
                        marker="." if len(history["epoch"]) < 5 else None,
                        label=None if index else title,
                    )
            axes.set(xlabel="Epoch", ylabel="Loss" if measure == "loss" else score)
            axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        figure.axes[0].legend(loc="upper right")
    return Picture("learning", "Learning curves, one line for each fold.", svg.getvalue(), wide=True)


def _calibration_picture(
    event: str,
    said: Float[np.ndarray, "rows"],
    happened: Bool[np.ndarray, "rows"],
    metric: str,
    predictions: Predictions,
    simulated: bool,
) -> Picture:
    predicted, observed = reliability(said, happened, len(set(predictions.cases)))
    with drawing(SQUARE, simulated) as (figure, svg):
        axes = unit_square(figure, f"Probability given to {event}", "Share of cases in which it was true")
        axes.plot(said, np.full(len(said), 0.015), "|", color=COLOURS[0], alpha=0.25)
        axes.plot(predicted, observed, "o-", color=COLOURS[0], clip_on=False)
        axes.text(0.03, 0.95, f"{title_of(metric)} {number(metric, metrics_of(predictions)[metric])}")
    caption = f"Calibration for {event}, in bins of equal count. Ticks mark the cases; the diagonal is ideal."
    return Picture(f"calibration-{metric}", caption, svg.getvalue())


def unit_square(figure: Figure, across: str, up: str) -> Axes:
    axes = figure.subplots()
    axes.plot([0, 1], [0, 1], color="#cccccc", linewidth=0.8)
    axes.set(xlim=(0, 1), ylim=(0, 1), xlabel=across, ylabel=up)
    return axes


@contextmanager
def drawing(
    inches: tuple[float, float], simulated: bool, stem: Path | None = None, *, private: bool = False
) -> Iterator[tuple[Figure, io.BytesIO]]:
    """Yields a figure, and the buffer that holds it as SVG once the block ends. A `stem` gets it as PDF and PNG."""
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure, svg = Figure(inches, layout="tight"), io.BytesIO()
        yield figure, svg
        if simulated:  # in the figure itself, since figures get copied out of pages
            figure.axes[-1].set_title("Simulated data", loc="right", fontsize=8, color="#a35f00")
        figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None, "Type": None, "Format": None})
        for suffix, metadata in FOR_PRINT.items() if stem else ():
            with atomic_path(Path(f"{stem}{suffix}"), private=private) as partial:
                figure.savefig(partial, dpi=300, metadata=metadata)
