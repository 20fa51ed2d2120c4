"""Finds static reflectors, such as skin, fascia and calcifications, which are bright without contrast.

In linear power a few of them outweigh all other pixels of a region, and hide its enhancement.
"""

import cv2
import numpy as np
from jaxtyping import Float

from data_pipeline.perfusion.curves import Frames, Region, linearise
from data_pipeline.perfusion.recording import Recording
from data_pipeline.preparation.arrival import arrival_time
from data_pipeline.preparation.frame_status import UNTIMED_DURATION_S
from data_pipeline.preparation.sampling import UNSEEN

PowerImage = Float[np.ndarray, "rows columns"]

BLOCK_S, MAX_BLOCKS = 1.5, 60
BASELINE_WINDOW_S = (-10.0, -1.0)
"""The frames that show the unenhanced tissue, relative to the arrival."""
BLUR_PIXELS = 1.0
MIN_TISSUE_GAIN, MAX_REFLECTOR_GAIN = 2.0, 10.0
"""Ratios of a pixel's peak power to its baseline. A real reflector fluctuates by several dB as the probe moves."""
MIN_BASELINE_RATIO, MIN_ENHANCEMENT_RATIO = 10.0, 0.15
"""A reflector's baseline, as a ratio to the enhancing tissue's baseline and to its mean enhancement."""


def find_static_reflectors(recording: Recording, dynamic_range_db: float) -> Region:
    """Returns the pixels whose power without contrast is comparable to that of enhanced tissue."""
    frames = recording.frames
    times = recording.times if recording.is_timed else np.linspace(0, UNTIMED_DURATION_S, len(frames))
    block_count = int(np.clip((times[-1] - times[0]) / BLOCK_S, 1, min(len(frames), MAX_BLOCKS)))
    blocks = [_compute_local_power(block, dynamic_range_db) for block in np.array_split(frames, block_count)]
    mean_greys = frames.sum(axis=(1, 2)) / np.maximum(np.count_nonzero(frames, axis=(1, 2)), 1)
    if np.isnan(arrival := arrival_time(times, mean_greys)):
        # Without a bolus, removing what is bright in the first frames would make any moving tissue seem to enhance.
        baseline = np.fmin.reduce(blocks)
    else:
        start, stop = np.searchsorted(times, arrival + np.array(BASELINE_WINDOW_S))
        baseline = _compute_local_power(frames[min(start, max(stop - 1, 0)) : max(stop, 1)], dynamic_range_db)
    return _select_reflectors(baseline, np.fmax.reduce(blocks), recording.nodule)


def _select_reflectors(baseline: PowerImage, peak: PowerImage, nodule: Region | None) -> Region:
    is_tissue = peak >= MIN_TISSUE_GAIN * baseline
    if not is_tissue.any():
        return is_tissue
    tissue_baseline = np.median(baseline[is_tissue])
    is_dark_tissue = is_tissue & (baseline <= MIN_BASELINE_RATIO * tissue_baseline)
    enhancement = np.mean((peak - baseline)[is_dark_tissue])
    threshold = np.full(baseline.shape, max(MIN_BASELINE_RATIO * tissue_baseline, MIN_ENHANCEMENT_RATIO * enhancement))
    if nodule is not None and (in_nodule := nodule & np.isfinite(baseline)).any():
        # A uniformly echogenic nodule is measured, however little it enhances.
        nodule_threshold = MIN_BASELINE_RATIO * np.percentile(baseline[in_nodule], 25)
        threshold[in_nodule] = np.maximum(threshold[in_nodule], nodule_threshold)
    return (baseline >= threshold) & (peak <= MAX_REFLECTOR_GAIN * baseline)


def _compute_local_power(frames: Frames, dynamic_range_db: float) -> PowerImage:
    """Returns the mean power over `frames` and neighbouring pixels; NaN where a pixel is out of view in all of them."""
    power_of_grey = linearise(np.arange(256), dynamic_range_db)
    power_of_grey[UNSEEN] = 0
    counts = np.asarray(np.count_nonzero(frames != UNSEEN, axis=0), np.float32)
    sums = power_of_grey.take(frames).sum(axis=0)
    power, weight = (cv2.GaussianBlur(image, (0, 0), BLUR_PIXELS) for image in (sums, counts))
    return np.divide(power, weight, out=np.full_like(power, np.nan), where=counts > 0)
