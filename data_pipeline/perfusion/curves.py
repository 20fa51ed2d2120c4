"""Time-intensity curves: the mean echo power of a region, frame by frame."""

import cv2
import numpy as np
from jaxtyping import Bool, Float, UInt8

from data_pipeline.preparation.sampling import SURROUNDINGS, UNSEEN, radius_of

Region = Bool[np.ndarray, "rows columns"]
Curve = Float[np.ndarray, "samples"]
Frames = UInt8[np.ndarray, "samples rows columns"]
"""A prepared case's `low_rate` or `close_up`."""

DYNAMIC_RANGE_DB = 50.0
RIM_DEPTH, CENTRE_DEPTH = 1 / 3, 1 / 2
GAP = 0.2
"""Radii between the nodule and the tissue around it, so that a loose outline does not mix them."""


def linearise(grey: np.ndarray, dynamic_range_db: float = DYNAMIC_RANGE_DB) -> Float[np.ndarray, "*shape"]:
    """Undoes the display's log compression. The result is echo power, with white as 1."""
    return 10 ** ((np.asarray(grey, np.float32) / 255 - 1) * (dynamic_range_db / 10))


def depth_in(nodule: Region) -> Float[np.ndarray, "rows columns"]:
    """The distance from the outline, as a share of the largest: 0 outside, and 1 at the heart."""
    inside = np.pad(nodule, 1).astype(np.uint8)
    distance = np.maximum(cv2.distanceTransform(inside, cv2.DIST_L2, cv2.DIST_MASK_PRECISE)[1:-1, 1:-1] - 0.5, 0)
    return distance / max(distance.max(), 0.5)


def regions_of(nodule: Region) -> dict[str, Region]:
    """The nodule, its rim, its centre, and a ring of the tissue around it."""
    depth, radius = depth_in(nodule), radius_of(nodule)
    away = cv2.distanceTransform((~nodule).astype(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_PRECISE)
    return {
        "nodule": nodule,
        "rim": nodule & (depth <= RIM_DEPTH),
        "centre": depth >= CENTRE_DEPTH,
        "surround": (away > GAP * radius + 1) & (away <= SURROUNDINGS * radius + 2),
    }


def mean_power(frames: Frames, region: Region, dynamic_range_db: float = DYNAMIC_RANGE_DB) -> Curve:
    """The region's curve. It is NaN while more than half of the region's tissue is out of view."""
    greys = frames[:, region]
    power = linearise(np.arange(256), dynamic_range_db)
    power[UNSEEN] = 0
    seen = np.count_nonzero(greys, axis=1)
    return power[greys].sum(axis=1, dtype=np.float64) / np.where(seen > seen.max() / 2, seen, np.nan)
