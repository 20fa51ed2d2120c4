"""Model-free operations on a time-intensity curve: smoothing, level crossings, areas and gaps."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from data_pipeline.perfusion.curves import Curve

MIN_SAMPLES = 5
MIN_GAP_STEPS = 3.5
"""An interval of this many median sampling steps is a gap."""


def smooth_curve(times: Curve, power: Curve, window_s: float) -> tuple[Curve, Curve]:
    """Returns evenly spaced times and the smoothed power at them.

    A median removes single outliers, and a quadratic Savitzky-Golay filter removes noise without flattening the peak.
    It is written in NumPy because importing `scipy.signal` takes longer than the analysis.
    """
    span = times[-1] - times[0]
    typical_step = max(np.median(np.diff(times)), span / len(times) / 4)  # a gap must not stretch every step
    even_times, step = np.linspace(times[0], times[-1], max(round(span / typical_step) + 1, MIN_SAMPLES), retstep=True)
    curve = np.interp(even_times, times, np.median(sliding_window_view(np.pad(power, 1, "edge"), 3), axis=1))
    window = min(2 * round(window_s / step / 2) + 1, (len(curve) // 2) | 1)
    if window <= 3:
        return even_times, curve
    basis, radius = np.vander(np.linspace(-1, 1, window), 3), window // 2
    projection, windows = basis @ np.linalg.pinv(basis), sliding_window_view(curve, window)
    parts = projection[:radius] @ windows[0], windows @ projection[radius], projection[radius + 1 :] @ windows[-1]
    return even_times, np.maximum(np.concatenate(parts), curve.min())  # a parabola undershoots at the foot of the rise


def find_fall_time(fraction: float, times: Curve, curve: Curve) -> float:
    """Returns when `curve` first falls to `fraction` of its first value; NaN if it never does."""
    level = fraction * curve[0]
    below = np.flatnonzero(curve <= level)
    if not len(below):
        return np.nan
    pair = [below[0], below[0] - 1]
    return float(np.interp(level, curve[pair], times[pair]))


def integrate_curve(times: Curve, curve: Curve, start: float, end: float) -> float:
    knots = np.unique(times.clip(start, end))
    return float(np.trapezoid(np.interp(knots, times, curve), knots))


def compute_gap_duration(times: Curve, start: np.ndarray | float, end: np.ndarray | float) -> np.ndarray:
    """Returns the time from `start` to `end` that lies in gaps of `times`, such as those left by excluded frames."""
    steps = np.diff(times)
    cumulative = np.cumsum(np.append(0, steps * (steps >= MIN_GAP_STEPS * np.median(steps))))
    return np.asarray(np.interp(end, times, cumulative) - np.interp(start, times, cumulative))
