"""Statistics that tell kinds of recording apart: a bolus, B-mode, a frozen frame, noise, or a change of gain.

They cover the whole contrast view and ignore the mask, so a nodule that does not enhance has no effect on them.
"""

import numpy as np
from jaxtyping import Float, UInt8
from scipy.ndimage import median_filter

GRID_SIDE = 16
"""Frames are reduced to about this many blocks a side, which averages out speckle."""
MIN_PEAK_GREY = 20
"""A rise is divided by at least this, so that noise in a dark view does not count as enhancement."""
MIN_SMOOTHED_FRAMES = 16
"""Fewer frames may be selected stills, in which the peak is a single frame."""
PHASE_FRACTION = 0.15
"""Frames within this fraction of the rise from its start are the baseline, and from its end the peak."""

Blocks = Float[np.ndarray, "frames blocks"]
Curve = Float[np.ndarray, "frames"]


def measure_content(frames: UInt8[np.ndarray, "frames height width"], times: Curve) -> dict[str, float]:
    """Returns the statistics that are defined for `frames`, in which 0 marks pixels outside the view.

    `temporal_change`: the RMS deviation of the blocks over time in grey levels, apart from the frames' means.
    `structure`: the upper quartile of the correlation between consecutive frames.
    `enhancement`: see `measure_enhancement`.
    `pattern_change`: 1 minus the correlation of the baseline with the peak, as the mean of Pearson's and
    Spearman's. A change of gain gives about 0.
    `rise_rate`: the fraction of the rise that is gained per second, between 20% and 60% of it.
    `duration_s`: seconds from the end of the baseline to the last frame.
    """
    if len(frames) < 2:
        return {"temporal_change": 0.0, "enhancement": 0.0}
    blocks = _average_blocks(frames)
    brightness = blocks.mean(axis=1)
    patterns = blocks - brightness[:, None]
    curve, start, peak = _find_rise(brightness)
    margin, indices = PHASE_FRACTION * (curve[peak] - curve[start]), np.arange(len(curve))
    in_baseline = (curve <= curve[start] + margin) & (indices <= peak)
    in_peak = (curve >= curve[peak] - margin) & (indices >= start)
    phases = patterns[in_baseline].mean(axis=0), patterns[in_peak].mean(axis=0)
    statistics = {
        "temporal_change": np.sqrt(patterns.var(axis=0).mean()),
        "structure": np.quantile(_compute_correlation(patterns[:-1], patterns[1:]), 0.75),
        "enhancement": measure_enhancement(brightness),
        "pattern_change": 1
        - np.mean([_compute_correlation(*phases), _compute_correlation(*map(_compute_ranks, phases))]),
        "rise_rate": _measure_rise_rate(curve[start : peak + 1], times[start : peak + 1]),
        "duration_s": times[-1] - times[in_baseline][-1],
    }
    return {name: round(float(value), 4) for name, value in statistics.items() if np.isfinite(value)}


def measure_enhancement(brightness: Curve) -> float:
    """Returns the largest rise of `brightness` as a fraction of the level that it reaches, from 0 to 1."""
    curve, start, peak = _find_rise(brightness)
    return float((curve[peak] - curve[start]) / max(curve[peak], MIN_PEAK_GREY))


def _measure_rise_rate(rise: Curve, times: Curve) -> float:
    """`rise` starts at its minimum and ends at its maximum. Returns NaN if it is flat or has no timing."""
    if rise[-1] == rise[0]:
        return np.nan
    fractions = (rise - rise[0]) / (rise[-1] - rise[0])
    stop = int(np.argmax(fractions >= 0.6))
    start = np.flatnonzero(fractions[:stop] <= 0.2)[-1]
    return float((fractions[stop] - fractions[start]) / np.maximum(times[stop] - times[start], 1e-3))


def _find_rise(brightness: Curve) -> tuple[Curve, int, int]:
    """Returns the smoothed curve, and the indices of the start and the peak of its largest rise."""
    curve = median_filter(brightness, 5, mode="nearest") if len(brightness) >= MIN_SMOOTHED_FRAMES else brightness
    peak = int(np.argmax(curve - np.minimum.accumulate(curve)))
    return curve, int(np.argmin(curve[: peak + 1])), peak


def _average_blocks(frames: UInt8[np.ndarray, "frames height width"]) -> Blocks:
    """Returns the mean grey of each block that is mostly inside the view. Motion may move it out of some frames."""
    frame_count, height, width = frames.shape
    rows, columns = min(GRID_SIDE, height), min(GRID_SIDE, width)
    block_height, block_width = height // rows, width // columns
    cropped = frames[:, : rows * block_height, : columns * block_width]

    def sum_blocks(values: np.ndarray) -> Blocks:
        strips = values.reshape(frame_count, rows, block_height, -1).sum(axis=2, dtype=np.uint32)
        return strips.reshape(frame_count, rows * columns, block_width).sum(axis=2, dtype=np.float64)

    sums, counts = sum_blocks(cropped), sum_blocks(cropped > 0)
    coverage = np.median(counts, axis=0)
    inside = coverage >= coverage.max() / 2
    sums, counts = sums[:, inside], counts[:, inside]
    frame_means = sums.sum(axis=1, keepdims=True) / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    return np.where(counts > 0, sums / np.maximum(counts, 1), frame_means)


def _compute_ranks(values: np.ndarray) -> np.ndarray:
    """Returns mid-ranks with zero mean, which a few bright reflectors cannot dominate."""
    return np.sign(values[:, None] - values[None]).sum(axis=1) / 2


def _compute_correlation(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Returns the correlation along the last axis of arrays with zero mean; 0 where either is constant."""
    norms = np.linalg.norm(first, axis=-1) * np.linalg.norm(second, axis=-1)
    return np.sum(first * second, axis=-1) / np.maximum(norms, 1e-9)
