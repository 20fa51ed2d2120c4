"""The direction in which a nodule fills. Only the order of the frames matters, so it needs no timing and no fit.

DWFN's supplement gives no rule. `by_arrival` is the answer; `by_watershed` is its idea, which is right far less often.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from jaxtyping import Float

from data_pipeline.perfusion.curves import depth_in
from data_pipeline.perfusion.flow import optical_flow
from data_pipeline.perfusion.maps import blurred_within
from data_pipeline.perfusion.parameters import NO_PIXELS, STARTS_LATE
from data_pipeline.perfusion.recording import Recording, pooled
from data_pipeline.perfusion.watershed import runoff
from data_pipeline.preparation.sampling import UNSEEN, radius_of

Direction = Literal["centripetal", "centrifugal", "scattered"]

FEWEST_PIXELS = 30
LEAST_GREYS, LEAST_SHARE = 12, 0.3
"""By how much tissue must brighten to count as filling; and the whole nodule, as a share of its peak."""
LEAST_MARGIN, MOST_AT_START = 0.25, 0.4
"""For what share of the wash-in's length the cine must go on after it; and run before it, unless the nodule starts
at less than the second share of its peak grey."""
EDGE = 0.1
"""The depth down to which the tissue outside shows through an outline."""
BLUR = 0.1
"""In radii."""
LEVELS = (0.3, 0.7)
"""This and the limits below were chosen on the development loops of tests/data_pipeline/loops.py."""
LEAST_TREND, STRONG_TREND = 0.6, 0.8
LEAST_LAG = 0.25
"""Of the nodule's wash-in time."""
LEAST_FLOW = 0.2
WASH_IN_FRAMES = 6


@dataclass(frozen=True)
class Filling:
    direction: Direction | None
    reason: str = ""
    """Why there is no direction."""
    trend: float | None = None
    """From -1, outward, to 1, inward."""
    lag: float | None = None
    """Of the centre after the outline, in the recording's unit of time."""
    field: np.ndarray | None = None
    """What the trend was taken of: each pixel's filling time, or its mean flow right and down."""
    strength: Literal["strong", "weak"] | None = None


def by_arrival(recording: Recording) -> Filling:
    """Correlates the time at which each pixel fills with its depth in the nodule."""
    if isinstance(wash_in := wash_in_of(recording), str):
        return Filling(None, wash_in)
    assert recording.nodule is not None
    depth, (foot, top) = depth_in(recording.nodule), wash_in
    inner = (depth > EDGE) & recording.frames[foot : top + 1].all(axis=0)
    if inner.sum() < FEWEST_PIXELS / 2:
        return Filling(None, NO_PIXELS)
    # Grey is averaged as it is here. Only times are wanted, and in power a few bright grains would decide them.
    most = -(-len(recording.times) // max((top - foot) // 8, 1))
    frames = np.where(recording.frames == UNSEEN, recording.frames[foot], recording.frames)
    greys = blurred_within(pooled(frames, most), inner, max(BLUR * radius_of(recording.nodule), 1))
    arrival = np.full(depth.shape, np.nan, np.float32)
    arrival[inner] = _filling_times(pooled(recording.times, most), greys)
    fills = np.isfinite(arrival)
    if fills.sum() < inner.sum() / 3:
        return Filling(None, "most of the nodule does not enhance")
    (spread, shared), (_, variance) = np.cov(depth[fills], arrival[fills])
    trend, lag = float(shared / np.sqrt(spread * variance + 1e-12)), float(shared / (spread + 1e-12))
    is_clear = abs(trend) >= LEAST_TREND and abs(lag) >= LEAST_LAG * (recording.times[top] - recording.times[foot])
    # Noise cannot make a strong trend, but it can hide one, so its absence counts only in a well sampled wash-in.
    is_absent = abs(trend) < LEAST_TREND / 2 and top - foot >= WASH_IN_FRAMES
    is_strong = abs(trend) >= STRONG_TREND if is_clear else is_absent
    return Filling(_named(trend, is_clear), "", trend, lag, arrival, "strong" if is_strong else "weak")


def by_watershed(recording: Recording) -> Filling:
    """The inward share of the optical flow between the runoff networks of the wash-in."""
    if isinstance(wash_in := wash_in_of(recording), str):
        return Filling(None, wash_in)
    assert recording.nodule is not None
    frames = pooled(recording.frames[wash_in[0] : wash_in[1] + 1], WASH_IN_FRAMES)
    flows = optical_flow(np.stack([runoff(frame) for frame in frames]))[:-1]
    flow = flows[:, recording.nodule]
    inward = np.stack(np.gradient(np.pad(depth_in(recording.nodule), 1))[::-1], axis=-1)[1:-1, 1:-1][recording.nodule]
    trend = float(np.sum(flow * inward) / (np.sum(np.hypot(*flow.T) * np.hypot(*inward.T)[:, None]) + 1e-12))
    return Filling(_named(trend, abs(trend) >= LEAST_FLOW), "", trend, field=flows.mean(axis=0))


def wash_in_of(recording: Recording) -> tuple[int, int] | str:
    """The frames before a tenth and after nine tenths of the nodule's brightening, or why they cannot be told."""
    if recording.nodule is None:
        return "there is no mask"
    nodule = recording.nodule & (np.mean(recording.frames != UNSEEN, axis=0) > 0.5)
    if nodule.sum() < FEWEST_PIXELS:
        return NO_PIXELS
    greys = recording.frames[:, nodule]
    curve = greys.sum(axis=1) / np.maximum(np.count_nonzero(greys, axis=1), 1)
    peak = int(curve.argmax())
    low = curve[: peak + 1].min()
    if curve[peak] - low < max(LEAST_GREYS, LEAST_SHARE * curve[peak]):
        return "the nodule does not brighten: there is no contrast, or the cine starts after the wash-in"
    share = (curve[: peak + 1] - low) / (curve[peak] - low)
    foot = int(np.flatnonzero(share <= 0.1)[-1])
    top = foot + int(np.argmax(share[foot:] >= 0.9))
    # Part of a wash-in shows only the pixels that fill first, or last, and so any direction but the true one.
    start, rise, end = np.diff(recording.times[[0, foot, top, -1]])
    if start < LEAST_MARGIN * rise and low > MOST_AT_START * curve[peak]:
        return STARTS_LATE
    if end < LEAST_MARGIN * rise:
        return "the cine ends before the nodule has filled"
    return (foot, top) if share[foot + 1] < 0.75 else "no frame shows the nodule partly filled"


def _filling_times(
    times: Float[np.ndarray, "samples"], greys: Float[np.ndarray, "samples pixels"]
) -> Float[np.ndarray, "pixels"]:
    """The mean of the times at which a pixel first passes each level between `LEVELS` of its own brightening."""
    before_peak = np.arange(len(greys))[:, None] <= greys.argmax(axis=0)
    low = np.where(before_peak, greys, np.inf).min(axis=0)
    rise = greys.max(axis=0) - low
    share = (np.maximum.accumulate(greys) - low) / np.maximum(rise, LEAST_GREYS)
    waiting = np.clip((LEVELS[1] - share) / (LEVELS[1] - LEVELS[0]), 0, 1)
    return np.where(rise >= LEAST_GREYS, times[0] + np.trapezoid(waiting, times, axis=0), np.nan)


def _named(trend: float, is_clear: bool) -> Direction:
    return "scattered" if not is_clear else "centripetal" if trend > 0 else "centrifugal"
