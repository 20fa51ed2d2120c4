"""A curve's parameters under their usual names, each either measured or missing for a stated reason."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Int

from data_pipeline.perfusion.curves import Curve
from data_pipeline.perfusion.lognormal import Bolus, Times, Values, fit
from data_pipeline.perfusion.smoothing import compute_gap_duration

UNITS = {
    "PE": "a.u.",
    "PE_dB": "dB",
    "AT": "s",
    "TTP": "s",
    "RT": "s",
    "FT": "s",
    "mTT": "s",
    "WiR": "a.u./s",
    "WoR": "a.u./s",
    "WiAUC": "a.u.·s",
    "WoAUC": "a.u.·s",
    "WiWoAUC": "a.u.·s",
    "WiPI": "a.u.",
    "QOF": "%",
}
"""An a.u. is the echo power that the display shows as white."""
WASH_OUT = ("FT", "mTT", "WoR", "WoAUC", "WiWoAUC")

FEWEST_SAMPLES = 10
LEAST_RISE_DB = 3.0
LEAST_QUALITY = 0.8
PAST_THE_PEAK, RISES_PAST_THE_PEAK = 0.85, 0.6
"""The share of the peak to which the fit must have fallen, and for how many rise times. Noise in the last few samples
of a wash-in can bend a fit down, but not for long."""
FEWEST_RISING_SAMPLES = 2
FIRST_PASS_S, FIRST_PASS_RISES, MOST_SWAY = 30.0, 3, 0.25
"""The first pass lasts this long after the arrival, or this many rise times if that is longer. What follows it may
change the rise time by this share."""
MAX_ONSET_LEAD_RISES, MIN_RECORDED_AREA = 1.5, 0.9
"""mTT counts from t₀ and averages over the whole tail. So t₀ must lie in the recording, at most this many rise times
before the arrival, and this fraction of the area must be recorded. A symmetric curve puts t₀ arbitrarily early."""

NO_TIMING = "the cine has no timing; give `fps`"
TOO_FEW = f"there are fewer than {FEWEST_SAMPLES} frames"
NO_PIXELS = "the region is too small, or outside the view"
NO_ENHANCEMENT = f"no enhancement: the echo rises by less than {LEAST_RISE_DB:g} dB"
POOR_FIT = "poor fit: a lognormal bolus explains too little of the curve"
STARTS_LATE = "the cine starts after the contrast arrives"
ENDS_BEFORE_PEAK = "the cine ends before the peak has passed"
TOO_FAST = "the rise is too fast for the frame rate"
INTERRUPTED = "too many frames of the bolus are missing, as after a flash or a lifted probe"
ONSET_UNDETERMINED = "the curve does not determine the onset t₀, from which mTT counts"
ENDS_BEFORE_WASH_OUT = "the cine ends before the wash-out"
NOT_LOGNORMAL = "poor fit of the wash-out, as with a long plateau: only the first pass is fitted"
FAULTS = ("", NO_ENHANCEMENT, POOR_FIT, STARTS_LATE, ENDS_BEFORE_PEAK, INTERRUPTED, TOO_FAST)


@dataclass(frozen=True)
class Reading:
    """What one curve says."""

    values: dict[str, float | None]
    """For each name of `UNITS`, or of `fit_free.FIT_FREE_UNITS`."""
    reason: str
    """Why some are None; empty if none is."""
    bolus: Bolus | None = None
    """Only a fit that can be trusted."""
    until: float = np.inf
    """The time after which the curve was left out of the fit."""

    @classmethod
    def missing(cls, reason: str, quality: float | None = None) -> "Reading":
        return cls({**dict.fromkeys(UNITS), "QOF": quality}, reason)


def read_curve(times: Times, curve: Curve) -> Reading:
    """NaN samples are passed over.

    A plateau outweighs the few samples of the wash-in, and can halve the rise time of a fit whose quality looks good.
    So the first pass is also fitted alone, and is the answer where the two disagree.
    """
    whole = _read(times, curve)
    arrival, rise = whole.values["AT"], whole.values["RT"]
    if arrival is None or rise is None:
        return whole
    until = arrival + max(FIRST_PASS_S, FIRST_PASS_RISES * rise)
    early = _read(times[times <= until], curve[times <= until])
    if early.values["RT"] is None or abs(rise / early.values["RT"] - 1) <= MOST_SWAY:
        return whole
    return Reading(early.values | dict.fromkeys(WASH_OUT), NOT_LOGNORMAL, early.bolus, until)


def _read(times: Times, curve: Curve) -> Reading:
    known = np.isfinite(curve)
    if known.sum() < FEWEST_SAMPLES:
        return Reading.missing(TOO_FEW if known.any() else NO_PIXELS)
    times = times[known]
    bolus, quality = fit(times, curve[None, known])
    percent = 100 * max(float(quality[0]), 0)
    if reason := FAULTS[faults(times, bolus, quality, LEAST_QUALITY)[0]]:
        return Reading.missing(reason, percent)
    values: dict[str, float | None] = {name: float(value[0]) for name, value in parameters(bolus).items()}
    unsupported, reason = _find_unsupported_parameters(times, bolus)
    return Reading({**values, "QOF": percent, **dict.fromkeys(unsupported)}, reason, bolus)


def _find_unsupported_parameters(times: Times, bolus: Bolus) -> tuple[tuple[str, ...], str]:
    """Returns the parameters of one accepted fit that would be extrapolated beyond `times`, and the reason."""
    arrival, fall_end = (bolus.tangent(rising=rising)[0][0] for rising in (True, False))
    onset, peak_time = bolus.onset[0], bolus.peak_time[0]
    if fall_end > times[-1]:
        return WASH_OUT, ENDS_BEFORE_WASH_OUT
    if compute_gap_duration(times, peak_time, fall_end) > (fall_end - peak_time) * 2 / 3:
        return WASH_OUT, INTERRUPTED
    if onset < max(times[0], arrival - MAX_ONSET_LEAD_RISES * (peak_time - arrival)):
        return ("mTT",), ONSET_UNDETERMINED
    if bolus.area_until(times[-1])[0] < MIN_RECORDED_AREA * bolus.area_until(np.inf)[0]:
        return ("mTT",), ENDS_BEFORE_WASH_OUT
    return (), ""


def parameters(bolus: Bolus) -> dict[str, Values]:
    (start, rise_rate), (end, fall_rate) = bolus.tangent(rising=True), bolus.tangent(rising=False)
    before, at_peak, after = (bolus.area_until(time) for time in (start, bolus.peak_time, end))
    return {
        "PE": bolus.peak,
        "PE_dB": 10 * np.log10(bolus.peak),
        "AT": start,
        "TTP": bolus.peak_time,
        "RT": bolus.peak_time - start,
        "FT": end - bolus.peak_time,
        "mTT": bolus.mean_transit_time,
        "WiR": rise_rate,
        "WoR": -fall_rate,
        "WiAUC": at_peak - before,
        "WoAUC": after - at_peak,
        "WiWoAUC": after - before,
        "WiPI": (at_peak - before) / (bolus.peak_time - start),
    }


def faults(times: Times, bolus: Bolus, quality: Values, least_quality: float) -> Int[np.ndarray, "curves"]:
    """For each fit, the place in `FAULTS` of the first reason not to trust it; 0 if there is none."""
    arrival = bolus.tangent(rising=True)[0]
    first, last = (bolus.at(times[[0, -1]]) - bolus.baseline[:, None]).T
    top = bolus.baseline + np.where(bolus.peak_time < times[-1], bolus.peak, last)
    rising = np.searchsorted(times, bolus.peak_time) - np.searchsorted(times, arrival)
    falls_for = times[-1] - bolus.peak_time
    checks = [
        top < 10 ** (LEAST_RISE_DB / 10) * (bolus.baseline + np.minimum(first, last)),
        quality < least_quality,
        arrival <= times[1],
        (falls_for < RISES_PAST_THE_PEAK * (bolus.peak_time - arrival)) | (last > PAST_THE_PEAK * bolus.peak),
        compute_gap_duration(times, arrival, bolus.peak_time) > (bolus.peak_time - arrival) / 2,
        rising < FEWEST_RISING_SAMPLES,
    ]
    return np.select(checks, range(1, len(FAULTS)), 0)
