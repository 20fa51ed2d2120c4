"""The contrast view, thinned out for measuring. Pixels are picked and never mixed.

Grey is a logarithm of power, so a mean of greys, as in resizing or interpolating, reads speckle several dB too low.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
from jaxtyping import Bool, Float, UInt8

from data_pipeline.cines.base import Grey
from data_pipeline.geometry import Box
from data_pipeline.preparation.motion import reduction

UNSEEN = 0
"""Marks what is outside the view or has moved out of it. Black tissue is stored as 1."""
CLOSE_UP_PIXELS = 10_000
SURROUNDINGS = 0.7
"""How far a close-up reaches past the nodule, in radii."""


class Grid(NamedTuple):
    """Every `step`th pixel of a view, from column `x` and row `y`."""

    x: int
    y: int
    step: int
    columns: int
    rows: int

    @classmethod
    def whole(cls, shape: tuple[int, ...]) -> "Grid":
        """The middle pixels of the blocks that `motion.reduced` averages."""
        step = reduction(shape)
        return cls((step - 1) // 2, (step - 1) // 2, step, max(shape[1] // step, 1), max(shape[0] // step, 1))

    def close_up(self, mask: Bool[np.ndarray, "height width"] | None) -> "Grid":
        """The part around the nodule, or all without one, thinned further if that is large."""
        box = Box(0, 0, self.columns, self.rows)
        if mask is not None and (nodule := self.pick(mask)).any():
            tight, margin = Box.around(nodule), math.ceil(SURROUNDINGS * radius_of(nodule)) + 3
            box = box.overlap(Box(tight.x - margin, tight.y - margin, tight.w + 2 * margin, tight.h + 2 * margin))
        stride = math.ceil(math.sqrt(box.area / CLOSE_UP_PIXELS))
        x, y = self.x + box.x * self.step, self.y + box.y * self.step
        return Grid(x, y, self.step * stride, -(-box.w // stride), -(-box.h // stride))

    def pick(self, view: np.ndarray) -> np.ndarray:
        return view[..., self.y :: self.step, self.x :: self.step][..., : self.rows, : self.columns]

    @property
    def to_view(self) -> Float[np.ndarray, "3 3"]:
        return np.array([[self.step, 0, self.x], [0, self.step, self.y], [0, 0, 1]], np.float64)


def radius_of(region: Bool[np.ndarray, "height width"]) -> float:
    """That of a disc of the same area."""
    return math.sqrt(np.count_nonzero(region) / math.pi)


def held_still(
    frames: Sequence[Grey], transforms: Float[np.ndarray, "frames 3 3"], area: Bool[np.ndarray, "h w"], grid: Grid
) -> UInt8[np.ndarray, "frames rows columns"]:
    """The tissue at `grid` of the reference frame, out of `frames` on the whole grid of a view with this `area`."""
    whole = Grid.whole(area.shape)
    shown = whole.pick(area).astype(np.uint8)
    moves = np.linalg.inv(whole.to_view) @ transforms @ grid.to_view
    size, nearest = (grid.columns, grid.rows), cv2.INTER_NEAREST | cv2.WARP_INVERSE_MAP
    return np.stack(
        [
            cv2.warpAffine(cv2.max(frame, shown) * shown, move[:2], size, flags=nearest)
            for frame, move in zip(frames, moves, strict=True)
        ]
    )
