"""The figures of a sweep and of the paper. Each is also saved as PDF and PNG, to print."""

import textwrap
from collections.abc import Mapping, Sequence
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float
from sklearn.metrics import roc_auc_score, roc_curve

from experiments.explanations.case import ExplainedCase
from experiments.report.figures import COLOURS, DASHES, SQUARE, drawing, unit_square
from experiments.report.page import Picture
from experiments.report.score_tables import title_of
from experiments.statistics.predictions import Predictions
from experiments.storage.records import Record

WIDE = (5.6, 3.8)
FRAME_INCHES = 1.05


def curve_picture(
    stem: Path, caption: str, setting: str, runs: Mapping[Any, Record], dotted: Sequence[str] = ()
) -> Picture:
    """Macro F1 with its SD over the folds against a setting's values, and the means of the `dotted` metrics."""
    numeric = all(isinstance(value, int | float) and not isinstance(value, bool) for value in runs)
    values = sorted(runs) if numeric else list(runs)
    places = values if numeric else range(len(values))

    def column(scope: str, metric: str) -> Float[np.ndarray, "values"]:
        return 100 * np.array([runs[value][scope][metric] for value in values], float)

    with drawing(WIDE, runs[values[0]]["simulated"], stem) as (figure, svg):
        axes, line = figure.subplots(), "-" if numeric else "none"
        mean, spread = column("mean", "macro_f1"), column("std", "macro_f1")
        handles: list[Any] = [axes.errorbar(places, mean, spread, color="black", marker="o", ls=line, capsize=3)]
        for metric, colour, marker in zip(dotted, cycle(COLOURS), cycle("s^vD")):
            handles += axes.plot(places, column("mean", metric), color=colour, marker=marker, ms=4, ls=":" * numeric)
        names = ["Macro F1 ± SD", *(textwrap.shorten(title_of(metric).removesuffix(", %"), 40) for metric in dotted)]
        axes.legend(handles, names, fontsize=8, ncols=2, loc="upper center", bbox_to_anchor=(0.5, -0.18))
        axes.set(xlabel=setting, ylabel="Mean over the folds, %")
        if numeric and min(values) > 0 and max(values) >= 50 * min(values):
            axes.set_xscale("log")
        elif not numeric or all(isinstance(value, int) for value in values):
            axes.set_xticks(places, map(str, values))
    return Picture(stem.name, caption, svg.getvalue())


def mean_roc(predictions: Predictions) -> tuple[Float[np.ndarray, "points"], Float[np.ndarray, "points"], float]:
    """The mean of each label's ROC curve against the rest, and the area under it."""
    labels = np.unique(predictions.labels)
    pairs = [(predictions.labels == label, predictions.probabilities[:, label]) for label in labels]
    curves = [roc_curve(*pair)[:2] for pair in pairs]
    # Just before and after each corner, since the curves rise vertically there.
    corners = np.unique(np.concatenate([across for across, _ in curves]))
    across = np.stack([corners - 1e-9, corners + 1e-9], axis=1).ravel()
    up = np.mean([np.interp(across, *curve) for curve in curves], axis=0)
    return across.clip(0, 1), up, float(np.mean([roc_auc_score(*pair) for pair in pairs]))


def mean_roc_picture(stem: Path, caption: str, runs: Mapping[str, Predictions], simulated: bool) -> Picture:
    with drawing(SQUARE, simulated, stem) as (figure, svg):
        axes = unit_square(figure, "1 − specificity", "Sensitivity")
        for (title, predictions), colour, dash in zip(runs.items(), cycle(COLOURS), cycle(DASHES)):
            across, up, area = mean_roc(predictions)
            axes.plot(across, up, color=colour, linestyle=dash, clip_on=False, label=f"{title} ({area:.3f})")
        axes.legend(loc="lower right", title="Mean AUC")
    return Picture(stem.name, caption, svg.getvalue())


def frames_picture(stem: Path, caption: str, cases: Sequence[ExplainedCase], simulated: bool) -> Picture:
    """A row of selected frames for each case, with the nodule outlined."""
    columns = max(len(case.shown) for case in cases)
    inches = FRAME_INCHES * columns + 1.4, (FRAME_INCHES + 0.2) * len(cases) + 0.3
    with drawing(inches, simulated, stem, private=True) as (figure, svg):
        grid = figure.add_gridspec(len(cases), columns)
        for place, case in reversed(list(enumerate(cases))):  # the last axes get the mark of simulated data
            row = [figure.add_subplot(grid[place, column]) for column in range(columns)]
            for axes, picture, at in zip(row, case.pictures(), case.at[case.shown], strict=False):
                axes.imshow(picture, cmap="gray", vmin=0, vmax=255, extent=(0, 1, 1, 0), aspect=1 / case.aspect)
                for outline in case.outlines:
                    axes.fill(*outline.T, fill=False, edgecolor="white", linestyle=":", linewidth=0.9)
                axes.set(xticks=[], yticks=[], xlim=(0, 1), ylim=(1, 0))
                axes.set_xlabel(f"{at:.1f} s" if case.axis == "seconds" else f"{case.axis} {at:.0f}", fontsize=8)
                axes.spines[:].set_visible(False)
            wrong = [] if case.predicted == case.label else [f"called {case.predicted}"]
            lines = (textwrap.fill(text, 16, max_lines=2) for text in (str(case.label), case.name, *wrong))
            row[0].set_ylabel("\n".join(lines), rotation=0, ha="right", va="center", fontsize=8)
    return Picture(stem.name, caption, svg.getvalue(), wide=True)
