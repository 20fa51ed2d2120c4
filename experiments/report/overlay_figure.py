"""The figure of cases' views with their detected and drawn nodules."""

import base64
import textwrap
from collections.abc import Sequence

import numpy as np

from experiments.detection.overlays import PER_ROW
from experiments.detection.regions import Detection
from experiments.report.figures import drawing
from experiments.storage.records import Record

COLOURS = {"drawn": "#56b4e9", "detected": "#e69f00"}


def draw_overlays(cases: Sequence[tuple[str, str, Record]], simulated: bool) -> bytes:
    """An SVG of each case's overlay, above its name and a remark."""
    rows = -(-len(cases) // PER_ROW)
    with drawing((2 * PER_ROW, 2.6 * rows), simulated) as (figure, svg):
        for place, (name, remark, record) in enumerate(cases, start=1):
            axes = figure.add_subplot(rows, PER_ROW, place, xticks=[], yticks=[], frame_on=False)
            greys = np.frombuffer(base64.b64decode(record["greys"]), np.uint8).reshape(record["side"], -1)
            height, width = record["regions"]["detected"]["shape"]
            for kind, region in record["regions"].items():
                padded = np.pad(Detection.from_record(region).mask(), 1)  # closes an outline at the view's edge
                across, down = np.arange(-1, width + 1) + 0.5, np.arange(-1, height + 1) + 0.5
                axes.contour(across, down, padded, [0.5], colors=COLOURS[kind], linewidths=1.2)
            axes.imshow(greys, "gray", interpolation="none", extent=(0, width, height, 0))
            title = "".join(letter if letter.isprintable() else " " for letter in name)  # or the SVG is not valid XML
            axes.set(xlim=(0, width), ylim=(height, 0), xlabel=f"{textwrap.fill(title, 24, max_lines=2)}\n{remark}")
    return svg.getvalue()
