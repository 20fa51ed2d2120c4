"""When the contrast arrives, from the brightness of the whole contrast view. Neither mask nor label has a say in it."""

import numpy as np
from jaxtyping import Float, Int
from numpy.lib.stride_tricks import sliding_window_view

Series = Float[np.ndarray, "frames"]

STEADY_S = 1.5
"""A running median that reaches this far each way takes out flashes, and leaves a rise as it is."""
LEAST_RISE, LEAST_SHARE = 3.0, 0.2
"""A bolus raises the mean grey by this many levels, and by this share of its peak."""
DESCENT = ((np.inf, 0.5), (10.0, 0.1), (2.0, 0.1))
"""Each step down from the peak takes the baseline from so many seconds back, and goes to that share of the rise. The
last looks back least, so what was filmed earlier does not count."""
STEP_S, MIN_STEP_LEVELS, MIN_STEP_RATIO = 0.3, 10.0, 4.0
"""A change of mode or gain takes this long at most, and is this many times steeper than the curve beside it."""
MIN_WASH_IN_S = 2.5
"""A rise that passes from 15% to 85% in less time may be a probe that is put down."""
MIN_BOLUS_S = 3.0
"""A rise that is recorded for less time than this cannot be told from breathing."""
DENSE_S = 10.0
"""This long after the arrival, key frames are twice as far apart as at first."""


def steadied(times: Series, brightness: Series, radius_s: float = STEADY_S) -> Series:
    """The brightness without its flashes."""
    reach = min(int(radius_s / max(np.median(np.diff(times)), 1e-3) + 0.01), len(times) // 4)
    # Some exports open with a few black frames, which must not pass for the baseline.
    padded = np.pad(brightness, reach, "median", stat_length=max(3, reach // 2) if reach >= 3 else 1)
    blocks = np.array_split(sliding_window_view(padded, 2 * reach + 1), len(times) // 1024 + 1)
    return np.concatenate([np.sort(block)[:, reach].copy() for block in blocks])  # NumPy vectorises sort, not median


def arrival_time(times: Series, brightness: Series) -> float:
    """When the largest rise passes a tenth of its height. NaN without a bolus or timing. NaN frames are passed over."""
    known = np.isfinite(times) & np.isfinite(brightness)
    times, brightness = times[known].astype(np.float64), brightness[known].astype(np.float64)
    if len(times) < 2:
        return np.nan
    steady = steadied(times, brightness)
    rises = steady - np.minimum.accumulate(steady)
    foot = peak = int(rises.argmax())
    if rises[peak] < max(LEAST_RISE, LEAST_SHARE * steady[peak]):
        return np.nan
    for seconds, share in DESCENT:
        baseline = steady[np.searchsorted(times, times[foot] - seconds - 1e-3) : foot + 1].min()
        level = baseline + share * (steady[peak] - baseline)
        foot = np.flatnonzero(steady[:peak] <= level)[-1]
    return float(np.interp(level, steady[foot : foot + 2], times[foot : foot + 2]))


def estimate_first_arrival(times: Series, brightness: Series) -> float:
    """Returns `arrival_time` of the first bolus, ignoring changes of mode or gain. NaN without a bolus."""
    if len(times) < 2:
        return np.nan
    steady = steadied(times, brightness)
    candidates = []
    for indices in np.split(np.arange(len(times)), find_steps(times, steady)[0]):
        rises = steady[indices] - np.minimum.accumulate(steady[indices])
        peaks = np.maximum.accumulate(rises)
        has_washed_out = (peaks >= 0.4 * peaks[-1]) & (rises < 0.8 * peaks)  # a second bolus may follow
        indices = indices[: has_washed_out.argmax() or None]
        arrival = arrival_time(times[indices], brightness[indices])
        if times[-1] - arrival >= MIN_BOLUS_S:
            candidates.append((has_gradual_rise(times[indices], steady[indices]), peaks[-1], arrival))
    is_gradual, height, _ = max(candidates, default=(False, 0, np.nan))
    return next((each[2] for each in candidates if each[0] == is_gradual and each[1] >= height / 2), np.nan)


def find_steps(times: Series, steady: Series) -> tuple[Int[np.ndarray, "steps"], Float[np.ndarray, "steps"]]:
    """Returns the index after each abrupt, lasting change of `steady`, and the change in grey levels."""
    lag = max(round(STEP_S / max(np.median(np.diff(times)), 1e-3)), 1)
    changes = np.pad(steady[lag:] - steady[:-lag], lag)
    before, centre, after = np.abs(changes[: -2 * lag]), changes[lag:-lag], np.abs(changes[2 * lag :])
    is_step = np.abs(centre) > np.maximum(MIN_STEP_RATIO * np.maximum(before, after), MIN_STEP_LEVELS)
    is_step &= times[lag:] - times[:-lag] <= MIN_WASH_IN_S / 2  # not across skipped frames
    indices = np.flatnonzero(is_step & ~np.append(False, is_step[:-1]))
    return indices + lag, centre[indices]


def has_gradual_rise(times: Series, brightness: Series, min_baseline_s: float = 0) -> bool:
    """Returns whether the largest rise has the height and duration of a wash-in, and follows a baseline that long."""
    rises = brightness - np.minimum.accumulate(brightness)
    peak = rises.argmax()
    if rises[peak] < max(LEAST_RISE, LEAST_SHARE * brightness[peak]):
        return False
    start = np.flatnonzero(rises[:peak] <= 0.15 * rises[peak])[-1]
    stop = start + np.argmax(rises[start:] >= 0.85 * rises[peak])
    is_slow = stop > start + 1 and times[stop] - times[start] > MIN_WASH_IN_S
    return bool(is_slow and times[start] - times[0] >= min_baseline_s)


def first_with_contrast(times: Series, brightness: Series) -> int:
    """The place of the first frame since the arrival, or 0 without one."""
    return int(np.sum(times < arrival_time(times, brightness)))


def warp_times(elapsed: Series) -> Series:
    """Maps seconds since the first key frame to the axis on which key frames are evenly spaced."""
    return np.log1p(elapsed / DENSE_S)


def thinning(times: Series, count: int) -> Int[np.ndarray, "count"]:
    """`count` places from the first frame to the last, which lie closest in the wash-in. Too few frames repeat."""
    warped = warp_times(times - times[0])
    return np.interp(np.linspace(0, warped[-1], count), warped, np.arange(len(times))).round().astype(np.int64)
