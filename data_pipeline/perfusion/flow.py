"""Lucas-Kanade optical flow between frames."""

import cv2
import numpy as np
from jaxtyping import Float, UInt8

WINDOW = 15
SPACING = 4
"""Pixels between the points that are tracked. Windows overlap so much that more points add nothing."""


def optical_flow(frames: UInt8[np.ndarray, "frames height width"]) -> Float[np.ndarray, "frames height width 2"]:
    """How far each pixel moves, right and down, from each frame to the next.

    It is zero for the last frame, and where there is nothing to track or the track leaves its window.
    """
    height, width = frames.shape[1:]
    rows, columns = -(-height // SPACING), -(-width // SPACING)
    # At the centres of equal cells, which is where `cv2.resize` takes them to be.
    grid = np.meshgrid((np.arange(columns) + 0.5) * width / columns, (np.arange(rows) + 0.5) * height / rows)
    points = np.stack(grid, axis=-1).reshape(-1, 2).astype(np.float32) - 0.5
    flow = np.zeros((*frames.shape, 2), np.float32)
    for index in range(len(frames) - 1):
        moved, found, _ = cv2.calcOpticalFlowPyrLK(
            frames[index],
            frames[index + 1],
            points,
            points.copy(),
            winSize=(WINDOW, WINDOW),
            maxLevel=1,
            criteria=(cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 10, 0.03),
        )
        shifts = moved - points
        shifts[(found.ravel() == 0) | (np.abs(shifts).max(axis=1) > WINDOW / 2)] = 0
        flow[index] = cv2.resize(shifts.reshape(rows, columns, 2), (width, height))
    return flow
