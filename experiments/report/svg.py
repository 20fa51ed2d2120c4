"""The elements of a figure, as SVG text. Nothing is escaped, so no text of a user's may enter them."""

import base64
import io
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import cv2
import numpy as np
from jaxtyping import Real
from PIL import Image

from experiments.report.ticks import round_ticks

PANEL, TOP = 270, 28
"""The height of a plot or picture, and the room for its title."""
TICK_STEPS = 7
Span = tuple[float, float]
Points = Real[np.ndarray, "points 2"]


@dataclass(frozen=True)
class Plot:
    left: float
    width: float
    across: Span
    up: Span

    def points(self, xs: np.ndarray, ys: np.ndarray) -> Points:
        shown = np.isfinite(ys) & (xs >= self.across[0]) & (xs <= self.across[1])
        return np.stack([self._x(xs[shown]), self._y(ys[shown])], axis=1)

    def axes(self, title: str, across: str) -> Iterator[str]:
        yield text(self.left, TOP - 10, title)
        yield f'<path d="M{self.left},{TOP}v{PANEL}h{self.width}" fill="none" stroke="#566273"/>'
        for tick in round_ticks(*self.across, TICK_STEPS):
            yield f'<path d="M{self._x(tick):.1f},{TOP + PANEL}v4" stroke="#566273"/>'
            yield text(self._x(tick), TOP + PANEL + 18, f"{tick:g}", "middle")
        for tick in round_ticks(*self.up, TICK_STEPS):
            yield f'<path d="M{self.left},{self._y(tick):.1f}h-4" stroke="#566273"/>'
            yield text(self.left - 7, self._y(tick) + 4, f"{tick:g}", "end")
        yield text(self.left + self.width / 2, TOP + PANEL + 38, across, "middle")

    def _x(self, values: np.ndarray | float) -> np.ndarray:
        return np.asarray(np.interp(values, self.across, (self.left, self.left + self.width)))

    def _y(self, values: np.ndarray | float) -> np.ndarray:
        return np.asarray(np.interp(values, self.up, (TOP + PANEL, TOP)))


def image(pixels: Image.Image, attributes: str) -> str:
    pixels.save(png := io.BytesIO(), "PNG")
    return f'<image {attributes} href="data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"/>'


def curve(points: Points, colour: str) -> str:
    """Without the points that make no visible difference, since a cohort has hundreds of pages."""
    return lines([cv2.approxPolyDP(points.astype(np.float32), 0.1, False)[:, 0]], colour) if len(points) else ""


def lines(strokes: Iterable[Points], colour: str) -> str:
    path = "".join("M" + " ".join(_places(points)) for points in strokes)
    style = f'fill="none" stroke="{colour}" stroke-width="1.8" vector-effect="non-scaling-stroke"'
    return f'<path d="{path}" {style}/>'


def dots(points: Points, colour: str, size: float) -> str:
    path = "".join(f"M{point}h0" for point in _places(points))
    return f'<path d="{path}" stroke="{colour}" stroke-width="{size:.2g}" stroke-linecap="round" opacity=".6"/>'


def _places(points: Points) -> Iterator[str]:
    return (f"{x:.1f},{y:.1f}".replace(".0", "") for x, y in points.tolist())


def text(
    x: np.ndarray | float, y: np.ndarray | float, words: str, anchor: str = "start", colour: str = "#1c2430"
) -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" fill="{colour}">{words}</text>'
