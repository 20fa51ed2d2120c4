"""Peak, time to peak and area, read off the smoothed curve. They need no bolus model, so they survive a failed fit."""

from typing import NamedTuple

import numpy as np

from data_pipeline.perfusion import parameters
from data_pipeline.perfusion.curves import Curve
from data_pipeline.perfusion.parameters import Reading
from data_pipeline.perfusion.smoothing import compute_gap_duration, find_fall_time, integrate_curve, smooth_curve

FIT_FREE_UNITS = {
    "fit_free_PE": "a.u.",
    "fit_free_PE_dB": "dB",
    "fit_free_TTP": "s",
    "fit_free_AUC": "a.u.·s",
    "fit_free_AUC_duration": "s",
}
INITIAL_WINDOW_S, WINDOW_RANGE_S = 3.0, (1.0, 10.0)
"""The smoothing window is the rise time found with the initial window, clipped to this range."""
MAX_RISE_HALF_TIMES = 3
"""Bounds the rise time, in times from 10% to 50%, for a curve that reaches 90% only in a later peak."""
MIN_ENHANCED_S = 3.0
"""Time that the curve must stay above half of its rise. Breathing and the pulse brighten a region for less."""
MIN_SIGNAL_TO_NOISE = 4.0
MIN_MARGIN_RISES = 0.25
"""Rise times that the cine must cover before the arrival, and after the peak."""
MAX_START_FRACTION = 0.1
"""A curve that starts below this fraction of its peak needs no margin before the arrival."""


class _WashIn(NamedTuple):
    times: Curve
    curve: Curve
    """The smoothed power."""
    baseline: float
    peak_index: int
    start: float
    """When the curve passes 10% of its rise."""
    top_time: float
    """When it first passes 90%."""
    rise_time: float


def measure_curve(times: Curve, power: Curve) -> Reading:
    """Returns the values of `FIT_FREE_UNITS` that the samples support. NaN samples are skipped."""
    values: dict[str, float | None] = dict.fromkeys(FIT_FREE_UNITS)
    times, power = times[np.isfinite(power)], power[np.isfinite(power)]
    if len(times) < parameters.FEWEST_SAMPLES or not times[-1] > times[0]:
        return Reading(values, parameters.TOO_FEW if len(times) else parameters.NO_PIXELS)
    wash_in = _find_wash_in(times, power, INITIAL_WINDOW_S)
    wash_in = wash_in and _find_wash_in(times, power, float(np.clip(wash_in.rise_time, *WINDOW_RANGE_S)))
    if wash_in is None or not _is_enhancement(times, power, wash_in):
        return Reading(values, parameters.NO_ENHANCEMENT)

    start, rise_time, end = wash_in.start, wash_in.rise_time, times[-1]
    peak_time, peak_power = wash_in.times[wash_in.peak_index], wash_in.curve[wash_in.peak_index]
    margin = MIN_MARGIN_RISES * rise_time
    has_baseline = start - times[0] >= margin or wash_in.baseline <= MAX_START_FRACTION * peak_power
    has_levelled = end - wash_in.top_time >= parameters.RISES_PAST_THE_PEAK * rise_time
    has_peaked = has_levelled and end - peak_time >= max(margin, 2 * np.median(np.diff(times)))
    is_peak_sampled = compute_gap_duration(times, peak_time - rise_time, peak_time + rise_time) <= rise_time / 2
    is_area_sampled = compute_gap_duration(times, start, end) <= (end - start) / 2
    if has_baseline and has_levelled and is_peak_sampled:
        enhancement = float(peak_power - wash_in.baseline)
        values |= {"fit_free_PE": enhancement, "fit_free_PE_dB": 10 * float(np.log10(enhancement))}
    if has_peaked and is_peak_sampled:
        values["fit_free_TTP"] = float(peak_time)
    if has_baseline and is_area_sampled:
        area = integrate_curve(times, power - wash_in.baseline, start, end)
        values |= {"fit_free_AUC": area, "fit_free_AUC_duration": float(end - start)}
    checks = {
        parameters.STARTS_LATE: has_baseline,
        parameters.ENDS_BEFORE_PEAK: has_peaked,
        parameters.INTERRUPTED: is_peak_sampled and is_area_sampled,
    }
    return Reading(values, next((reason for reason, passed in checks.items() if not passed), ""))


def _find_wash_in(times: Curve, power: Curve, window_s: float) -> _WashIn | None:
    """Returns the largest rise of the smoothed curve; None if that is under `LEAST_RISE_DB`."""
    even_times, curve = smooth_curve(times, power, window_s)
    peak_index = int(np.argmax(curve - np.minimum.accumulate(curve)))
    trough_index = int(curve[: peak_index + 1].argmin())
    if peak_index == trough_index:
        return None

    def find_crossings(baseline: float) -> tuple[float, float, float]:
        """Returns the times of 10%, 50% and 90% of the rise. The first bolus counts, even if a second is higher."""
        fractions = (curve - baseline) / (curve[peak_index] - baseline)
        half, top = (trough_index + int(np.argmax(fractions[trough_index:] >= level)) for level in (0.5, 0.9))
        start = find_fall_time(0.1 / fractions[half], even_times[half::-1], fractions[half::-1])
        return start, even_times[half], even_times[top]

    # The minimum is biased low by noise, and the median of the samples before the rise is not.
    start = find_crossings(curve[trough_index])[0]
    baseline = float(max(curve[trough_index], np.median(power[times <= max(start, times[0])])))
    if curve[peak_index] < 10 ** (parameters.LEAST_RISE_DB / 10) * baseline:
        return None
    start, half_time, top_time = find_crossings(baseline)
    rise_time = min(top_time - start, MAX_RISE_HALF_TIMES * (half_time - start))
    return _WashIn(even_times, curve, baseline, peak_index, start, top_time, rise_time)


def _is_enhancement(times: Curve, power: Curve, wash_in: _WashIn) -> bool:
    """Returns whether the rise is sustained, and far larger than the fluctuation before it."""
    rise = wash_in.curve[wash_in.peak_index] - wash_in.baseline
    low_times = wash_in.times[wash_in.curve < wash_in.baseline + rise / 2]
    peak_time = wash_in.times[wash_in.peak_index]
    enhanced_s = low_times[low_times > peak_time].min(initial=times[-1]) - low_times[low_times < peak_time].max()
    # Differences of neighbours estimate the noise even where the cine has hardly any baseline.
    noise = max(power[times <= max(wash_in.start, times[0])].std(), np.median(np.abs(np.diff(power))))
    return bool(enhanced_s >= MIN_ENHANCED_S and rise >= MIN_SIGNAL_TO_NOISE * noise)
