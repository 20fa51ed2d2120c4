"""Parametric maps: the lognormal fit at every pixel."""

import cv2
import numpy as np
from jaxtyping import Float

from data_pipeline.perfusion.curves import Region, linearise
from data_pipeline.perfusion.lognormal import Curves, Times, fit
from data_pipeline.perfusion.parameters import faults
from data_pipeline.perfusion.recording import Recording, pooled
from data_pipeline.preparation.sampling import UNSEEN

Map = Float[np.ndarray, "rows columns"]

MAPPED = ("AT", "TTP", "PE_dB")
MOST_SAMPLES = 180
BLUR = 1.5
"""In pixels of the close-up. One pixel's curve is mostly speckle."""
LEAST_QUALITY = 0.5


def parametric_maps(recording: Recording, dynamic_range_db: float) -> dict[str, Map]:
    """One for each of `MAPPED`. They are NaN where the tissue leaves the view, or the fit cannot be trusted."""
    maps = empty_maps(recording)
    times, curves, seen = pixel_curves(recording, dynamic_range_db)
    bolus, quality = fit(times, curves)
    sound = faults(times, bolus, quality, LEAST_QUALITY) == 0
    seen[seen] = sound
    maps["AT"][seen], maps["TTP"][seen] = bolus.tangent(rising=True)[0][sound], bolus.peak_time[sound]
    maps["PE_dB"][seen] = 10 * np.log10(bolus.peak[sound])
    return maps


def empty_maps(recording: Recording) -> dict[str, Map]:
    return {name: np.full(recording.frames.shape[1:], np.nan, np.float32) for name in MAPPED}


def pixel_curves(recording: Recording, dynamic_range_db: float) -> tuple[Times, Curves, Region]:
    """The times, the curve of each pixel that stays in view, and where those are."""
    seen = recording.frames.min(axis=0) != UNSEEN
    power = pooled(linearise(np.arange(256), dynamic_range_db).take(recording.frames), MOST_SAMPLES)
    return pooled(recording.times, MOST_SAMPLES), blurred_within(power, seen, BLUR).T, seen


def blurred_within(
    images: Float[np.ndarray, "samples rows columns"], region: Region, blur: float
) -> Float[np.ndarray, "samples pixels"]:
    """The region's pixels, each averaged with its neighbours in the region."""
    inside = region.astype(np.float32)
    weights, *sums = (
        cv2.GaussianBlur(image.astype(np.float32) * inside, (0, 0), blur)[region] for image in (inside, *images)
    )
    return np.stack(sums) / weights
