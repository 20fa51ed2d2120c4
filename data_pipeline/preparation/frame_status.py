"""Classifies each frame of a cine as usable or as an artefact, from per-frame statistics of the views.

Enhancement changes gradually, so abrupt changes of brightness are artefacts. All thresholds are in seconds and display
grey levels, which makes the result independent of the frame rate.
"""

from enum import IntEnum
from itertools import pairwise

import numpy as np
from jaxtyping import Bool, Int, UInt8

from data_pipeline.preparation.arrival import LEAST_RISE, STEP_S, Series, find_steps, has_gradual_rise, steadied

Flags = Bool[np.ndarray, "frames"]
Statuses = UInt8[np.ndarray, "frames"]

UNTIMED_DURATION_S = 60.0
"""The duration assumed without timing, so that a few selected stills are not treated as adjacent in time."""
MAX_BLACK_LEVEL = 1.5
MIN_FROZEN_S = 1.0
MAX_FROZEN_CHANGE, MAX_FROZEN_CHANGE_RATIO, MAX_RECODING_CHANGE = 0.004, 0.08, 0.1
"""Frame differences over the brightness: absolute, relative to the live frames, and at a codec's key frame."""
MAX_FLASH_S = 2.5
MAX_BRIGHT_INTERVAL_S = 15.0
"""A longer flash, or a look at B-mode, is recognised by the steps at both its ends."""
MIN_FLASH_FRACTION, MIN_FLASH_LEVELS = 0.15, 10.0
DROP_WINDOW_S, MIN_DROP_FRACTION, MIN_DROP_LEVELS = 1.5, 0.4, 5.0
MAX_REPLENISHMENT_S = 10.0
MIN_BASELINE_S = 3.0
RECOVERED_FRACTION, LIFTED_FRACTION = 0.9, 0.5


class FrameStatus(IntEnum):
    USABLE = 0
    EXCLUDED = 1
    """Outside `start_s` and `end_s`."""
    BLACK = 2
    FROZEN = 3
    """A repetition of an earlier frame. The first frame of a frozen interval is usable."""
    FLASH = 4
    """A high-power flash, or the replenishment after it."""
    PROBE_LIFT = 5


def classify_frames(
    times: Series | None, brightness: Series, differences: Series, bmode_brightness: Series | None = None
) -> Statuses:
    """Returns each frame's `FrameStatus`. At least one frame is usable.

    `differences` is the contrast view's mean absolute difference from the previous frame, and 0 for the first.
    """
    if times is None:
        times = np.linspace(0, UNTIMED_DURATION_S, len(brightness))
    status = np.zeros(len(brightness), np.uint8)
    if len(status) < 3:
        return status
    median = _compute_running_median(times, brightness)
    status[_find_frozen_frames(times, differences / (brightness + 8))] = FrameStatus.FROZEN
    status[brightness < min(MAX_BLACK_LEVEL, 0.1 * median.max())] = FrameStatus.BLACK
    _restore_dark_baseline(status, times, brightness, median)
    live = np.flatnonzero(status == FrameStatus.USABLE)
    if len(live) >= 3 and np.ptp(times[live]) > MAX_FLASH_S:  # a shorter clip has no level to compare with
        status[live] = _classify_live_frames(times[live], brightness[live])
        if bmode_brightness is not None:
            is_dark = bmode_brightness < LIFTED_FRACTION * np.median(bmode_brightness[live])
            status[is_dark & (status == FrameStatus.USABLE)] = FrameStatus.PROBE_LIFT
    if status.all():
        status[brightness.argmax()] = FrameStatus.USABLE
    return status


def _find_runs(flags: Flags) -> Int[np.ndarray, "runs 2"]:
    """Returns the start and stop index of each run of true values."""
    return np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2)


def _compute_running_median(times: Series, brightness: Series) -> Series:
    # About 8 samples a second suffice, and bound the memory at high frame rates.
    step = max(int(0.125 / max(np.median(np.diff(times)), 1e-3)), 1)
    indices = np.union1d(np.arange(0, len(times), step), [len(times) - 1])
    return np.interp(times, times[indices], steadied(times[indices], brightness[indices], MAX_FLASH_S))


def _find_frozen_frames(times: Series, changes: Series) -> Flags:
    is_repeat = changes <= max(MAX_FROZEN_CHANGE, MAX_FROZEN_CHANGE_RATIO * np.percentile(changes, 90))
    is_repeat[0] = False
    # A codec quantises a frozen image anew at each of its key frames, which interrupts a run for a few frames.
    runs = _find_runs(is_repeat)
    runs = runs[(runs[:, 1] - runs[:, 0] >= 3) & (times[runs[:, 1] - 1] - times[runs[:, 0] - 1] >= 0.2)]
    for start, stop in zip(runs[:-1, 1], runs[1:, 0], strict=True):
        if stop - start <= 4 and changes[start:stop].max() <= MAX_RECODING_CHANGE:
            is_repeat[start:stop] = True
    for start, stop in _find_runs(is_repeat):
        is_repeat[start:stop] = times[stop - 1] - times[start - 1] >= MIN_FROZEN_S - 1e-3
    return is_repeat


def _restore_dark_baseline(status: Statuses, times: Series, brightness: Series, median: Series) -> None:
    """A noise-free contrast view is black or static before the wash-in. Unlike an export's padding, it has no step."""
    peak = median.argmax()
    for start, stop in _find_runs(status[:peak] != FrameStatus.USABLE):
        max_step = max(LEAST_RISE, 8 * min(times[stop] - times[stop - 1], 1))
        is_continuous = np.abs(np.diff(brightness[max(start - 1, 0) : stop + 1])).max() <= max_step
        if is_continuous and brightness[start:stop].max() <= 0.5 * median[peak]:
            status[start:stop] = FrameStatus.USABLE


def _find_flashes(times: Series, brightness: Series, median: Series) -> Flags:
    thresholds = np.maximum(MIN_FLASH_FRACTION * median, MIN_FLASH_LEVELS)
    is_flash = brightness - median > thresholds
    for start, stop in _find_runs(is_flash):
        if stop < len(times):  # a sharp peak exceeds the median too, but does not end abruptly
            following = brightness[stop : np.searchsorted(times, times[stop] + 0.25)]
            is_flash[start:stop] = brightness[start:stop].max() - following.min() > thresholds[start]
    for (start, rise), (stop, fall) in pairwise(zip(*find_steps(times, median), strict=True)):
        if rise > 0 > fall and times[stop] - times[start] <= MAX_BRIGHT_INTERVAL_S:
            margin = slice(*np.searchsorted(times, [times[start] - STEP_S, times[stop]]))
            is_flash[margin] |= brightness[margin] > median[start] - rise / 2
    return is_flash


def _classify_live_frames(times: Series, brightness: Series) -> Statuses:
    median = _compute_running_median(times, brightness)
    is_flash = _find_flashes(times, brightness, median)
    status = np.where(is_flash, FrameStatus.FLASH, FrameStatus.USABLE).astype(np.uint8)
    # A flash's frames hold the preceding level, so that the drop after it is measured from the tissue's brightness.
    levels = brightness[np.maximum.accumulate(np.where(is_flash, is_flash.argmin(), np.arange(len(times))))]
    references = np.searchsorted(times, times - DROP_WINDOW_S)
    flash_counts = np.cumsum(is_flash)
    follows_flash = flash_counts > flash_counts[references] - is_flash[references]
    min_drops = np.where(follows_flash, MIN_FLASH_FRACTION, MIN_DROP_FRACTION) * levels[references]
    stop = np.intp(0)
    for index in np.flatnonzero(levels[references] - levels > np.maximum(min_drops, MIN_DROP_LEVELS)):
        reference = references[index]
        if reference < stop:
            continue
        level = levels[reference]
        start = reference + 1 + np.flatnonzero(levels[reference:index] >= RECOVERED_FRACTION * level)[-1]
        recovery = index + _find_recovery(times[index:], levels[index:], level)
        limit, stop = np.searchsorted(times, times[index] + MAX_REPLENISHMENT_S), index
        after = slice(index, np.searchsorted(times, times[recovery - 1] + MAX_REPLENISHMENT_S / 2))
        # After the switch to contrast mode comes a baseline, and then the bolus.
        if has_gradual_rise(times[after], levels[after], MIN_BASELINE_S):
            continue
        if follows_flash[index]:
            stop = min(recovery, limit)
            status[start:stop] = FrameStatus.FLASH
        # A long interval that is brighter than the baseline shows contrast at a lower gain.
        elif recovery <= limit or np.median(levels[index:limit]) <= 1.5 * levels[:start].min() + LEAST_RISE:
            stop = recovery
            status[start:stop] = FrameStatus.PROBE_LIFT
    return status


def _find_recovery(times: Series, levels: Series, previous_level: float) -> int:
    """Returns the index at which `levels` regains the level that it settles at, or its length if it stays dark."""
    is_coupled = levels >= LIFTED_FRACTION * previous_level
    if not is_coupled.any():
        return len(levels)
    settled_level = levels[times <= times[is_coupled.argmax()] + MAX_REPLENISHMENT_S].max()
    return int(np.argmax(levels >= RECOVERED_FRACTION * min(previous_level, settled_level)))
