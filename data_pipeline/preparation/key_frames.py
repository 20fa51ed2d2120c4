"""The key-frame rules that choose their frames during the decoding pass: `bolus` and `histogram`."""

import heapq
from collections import deque
from collections.abc import Callable

import cv2
import numpy as np
from jaxtyping import Bool, Float, Int

from data_pipeline.cines.base import Frame, evenly
from data_pipeline.preparation.arrival import Series, warp_times

Flags = Bool[np.ndarray, "frames"]

HALF_WINDOW = 2
LEAD_S = 2.0
"""The first key frame precedes the whole view's arrival by this time, since a nodule may enhance before the gland."""
GRID_DOUBLING_S = 8.0
"""The candidate grid's period first doubles this long after the first key frame, then after twice as long again."""
LONG_CINE_EXTENT = 3.2
"""From this extent of the warped axis, about 4 minutes, key frames are far enough apart for a grid of half the rate."""
MAX_ARRIVAL_ERROR_S, MAX_ARRIVAL_LATENCY_S = 4.0, 15.0
"""How far the arrival estimated from part of a cine may be from the final one, and how late it may be detected."""
MAX_BUFFERED_PIXELS = 48 * 1920 * 1080
"""Of all key frames together. Five times as many frames are buffered; beyond this, a second pass is used."""


def select_bolus_frames(times: Series | None, usable: Flags, arrival: float, count: int) -> Int[np.ndarray, "count"]:
    """Returns usable frames from just before `arrival` to the end, densest in the wash-in; even if `arrival` is NaN.

    Frames are taken from a coarse grid where that has enough, so that `BolusFrameBuffer` need not hold every frame.
    """
    if times is None or np.isnan(arrival):
        indices = _filter_candidates(usable, _get_even_candidates(len(usable), count), count)
        return indices[evenly(len(indices), count)]
    elapsed = times - (arrival - LEAD_S)
    usable = usable & (elapsed >= 0)
    indices = _filter_candidates(usable, _get_grid_candidates(times, elapsed, count), count)
    # Skipped intervals have no extent on this axis, so key frames do not accumulate at their ends.
    axis = np.cumsum(np.diff(warp_times(np.maximum(elapsed, 0)), prepend=0) * usable)[indices]
    targets = np.linspace(axis[0], axis[-1], count)
    return indices[np.interp(targets, axis, np.arange(len(indices))).round().astype(np.int64)]


def _filter_candidates(usable: Flags, candidates: Flags, count: int) -> Int[np.ndarray, "candidates"]:
    return np.flatnonzero(usable & candidates if np.sum(usable & candidates) >= count else usable)


def _get_even_candidates(frame_count: int, count: int) -> Flags:
    return np.isin(np.arange(frame_count), evenly(frame_count, 2 * count - 1))


def _get_grid_candidates(times: Series, elapsed: Series, count: int) -> Flags:
    """Marks one frame per period. Coarser grids are subsets of finer ones, and trimming the start moves no grid."""
    periods = 12 / count * 2 ** np.floor(np.log2(1 + np.maximum(elapsed, 0) / GRID_DOUBLING_S))
    if warp_times(np.maximum(elapsed[-1:], 0)) >= LONG_CINE_EXTENT:
        periods *= 2
    remaining = times[-1] - times + 1e-3  # the offset keeps rounded timestamps off the grid's boundaries
    return remaining // periods != np.append(remaining[1:], -1) // periods


class BolusFrameBuffer:
    """Holds the frames that `select_bolus_frames` is likely to return, in bounded memory. A miss costs another pass."""

    def __init__(self, times: Series | None, frame_count: int, count: int, frame_pixels: int) -> None:
        self.frames: dict[int, Frame] = {}
        self._times, self._count, self._capacity = times, count, 5 * count
        self._evictable: deque[int] = deque()
        self._even = _get_even_candidates(frame_count, count)
        self._accepted = self._even | (frame_count <= self._capacity)
        if times is not None:
            self._accepted |= _get_grid_candidates(times, np.zeros(frame_count), count)
        self._accepted &= count * frame_pixels <= MAX_BUFFERED_PIXELS

    def add(self, index: int, frame: Frame, estimate_arrival: Callable[[], float]) -> None:
        """`estimate_arrival` uses the frames up to `index`, and is called only when the buffer is full."""
        if self._accepted[index]:
            self.frames[index] = frame
        if len(self.frames) <= self._capacity or self._times is None:
            return
        if not self._evictable:
            retained = self._find_retained(self._times, index, estimate_arrival())
            self._evictable.extend(index for index in self.frames if not retained[index])
            self._capacity += max(self._count // 4 - len(self._evictable), 0)  # or every frame would need an estimate
        if self._evictable:
            del self.frames[self._evictable.popleft()]

    def _find_retained(self, times: Series, index: int, arrival: float) -> Flags:
        is_recent = times >= times[index] - MAX_ARRIVAL_LATENCY_S
        if np.isnan(arrival):
            return is_recent | self._even
        elapsed = times - (arrival - LEAD_S)
        on_grid = _get_grid_candidates(times, elapsed - MAX_ARRIVAL_ERROR_S, self._count)
        return is_recent | (on_grid & (elapsed >= -MAX_ARRIVAL_ERROR_S))


class LargestChanges:
    """Keeps the frames around which the grey histogram changes most.

    A frame's change is the L1 distance between the histograms two frames before and after it, or at the cine's ends.
    Summing the steps between those would add up the speckle's noise instead. Ties go to the earlier frame.
    """

    def __init__(self, count: int) -> None:
        self._count = count
        self._waiting: deque[tuple[int, Frame]] = deque()
        self._window: deque[np.ndarray] = deque(maxlen=2 * HALF_WINDOW + 1)
        self._best: list[tuple[float, int, Frame]] = []

    def add(self, index: int, frame: Frame, histogram: Float[np.ndarray, "bins"]) -> None:
        self._window.extend([histogram] * (1 if self._window else 2 * HALF_WINDOW + 1))
        self._waiting.append((index, frame))
        if len(self._waiting) > HALF_WINDOW:
            self._score_oldest()

    def finish(self) -> dict[int, Frame]:
        while self._waiting:
            self._window.append(self._window[-1])
            self._score_oldest()
        return {-negated: frame for _, negated, frame in self._best}

    def _score_oldest(self) -> None:
        index, frame = self._waiting.popleft()
        change = cv2.norm(self._window[0], self._window[-1], cv2.NORM_L1)
        heapq.heappush(self._best, (change, -index, frame))
        if len(self._best) > self._count:
            heapq.heappop(self._best)
