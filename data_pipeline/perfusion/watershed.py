"""The watershed analysis of DWFN's supplement: a frame is a landscape, down which the contrast agent runs."""

import numpy as np
from jaxtyping import Int, Real, UInt8

from data_pipeline.perfusion.compiled import compiled

Heights = Real[np.ndarray, "height width"]
"""√(r² + g² + b²), or any multiple of it, such as a prepared case's `magnitude`."""
Codes = UInt8[np.ndarray, "height width"]
"""Where each cell drains: E 1, SE 2, S 4, SW 8, W 16, NW 32, N 64, NE 128, nowhere 0."""
Accumulation = Int[np.ndarray, "height width"]

DOWN = (0, 1, 1, 1, 0, -1, -1, -1)
RIGHT = (1, 1, 0, -1, -1, -1, 0, 1)


def runoff(heights: Heights, least: int = 1) -> UInt8[np.ndarray, "height width"]:
    """The runoff network: 255 where the accumulation reaches the adaptive threshold and `least`, and 0 elsewhere.

    With `least` 0 this is the supplement's rule. That marks every pixel of a real frame, where the median is 0.
    """
    upstream = accumulation(flow_directions(heights))
    return (upstream >= max(threshold(upstream), least)) * np.uint8(255)


def flow_directions(heights: Heights) -> Codes:
    """D8: the way of steepest descent, with ties to the lowest code. Nothing leaves the frame.

    Pits and flats drain nowhere. The supplement sends them in "the first direction met", which can make cycles.
    """
    walled = np.full((heights.shape[0] + 2, heights.shape[1] + 2), np.inf)
    walled[1:-1, 1:-1] = heights
    return _steepest(walled)


def accumulation(codes: Codes) -> Accumulation:
    """The number of cells upstream of each, in time linear in their count. `codes` come from `flow_directions`."""
    steps = np.zeros(256, np.int64)
    steps[1 << np.arange(8)] = np.multiply(DOWN, codes.shape[1]) + RIGHT
    return _accumulate(codes.ravel(), steps).reshape(codes.shape)


def threshold(upstream: Accumulation) -> float:
    """The lesser of half the largest accumulation and the median one."""
    at_most = np.bincount(upstream.ravel()).cumsum()  # counting is quicker than sorting
    middle = np.searchsorted(at_most, [(upstream.size + 1) // 2, upstream.size // 2 + 1])
    return min((len(at_most) - 1) / 2, float(middle.mean()))


@compiled()
def _steepest(walled: np.ndarray) -> Codes:
    codes = np.empty((walled.shape[0] - 2, walled.shape[1] - 2), np.uint8)
    for row in range(codes.shape[0]):
        for column in range(codes.shape[1]):
            steepest, code = 0.0, 0
            for way in range(8):
                drop = walled[row + 1, column + 1] - walled[row + 1 + DOWN[way], column + 1 + RIGHT[way]]
                slope = drop * (0.5**0.5 if way % 2 else 1.0)
                code = 1 << way if slope > steepest else code
                steepest = max(slope, steepest)
            codes[row, column] = code
    return codes


@compiled()
def _accumulate(codes: UInt8[np.ndarray, "cells"], steps: Int[np.ndarray, "256"]) -> Int[np.ndarray, "cells"]:
    """Each cell hands on its count once, when all that drain into it have. One that drains nowhere waits for itself."""
    cells = len(codes)
    upstream, waiting, ready = np.zeros(cells, np.int32), np.zeros(cells, np.uint8), np.empty(cells + 1, np.int32)
    for cell in range(cells):
        waiting[cell + steps[codes[cell]]] += 1
    # Cells are always written to the queue, and counted only if ready: on speckle, a branch would be a coin toss.
    done = count = 0
    for cell in range(cells):
        ready[count] = cell
        count += waiting[cell] == 0
    while done < count:
        cell = ready[done]
        below = cell + steps[codes[cell]]
        upstream[below] += upstream[cell] + 1
        waiting[below] -= 1
        ready[count] = below
        count += waiting[below] == 0
        done += 1
    return upstream
