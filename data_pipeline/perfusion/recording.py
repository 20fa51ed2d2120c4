"""The frames of a prepared case that perfusion is measured on."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from data_pipeline.perfusion.curves import Frames, Region
from data_pipeline.preparation.frame_status import FrameStatus, Statuses
from data_pipeline.preparation.sampling import UNSEEN, Grid

FIELDS = ("close_up", "close_up_indices", "close_up_grid", "times", "frame_status", "mask")
ARTEFACT_NAMES = {
    FrameStatus.BLACK: "black",
    FrameStatus.FROZEN: "frozen",
    FrameStatus.FLASH: "in a flash or its replenishment",
    FrameStatus.PROBE_LIFT: "with the probe lifted",
}


@dataclass(frozen=True)
class Recording:
    frames: Frames
    times: Float[np.ndarray, "samples"]
    """Seconds; without timing, only the frames' order."""
    is_timed: bool
    nodule: Region | None
    skipped_counts: Mapping[FrameStatus, int] = field(default_factory=dict)
    """How many frames of the cine were left out as each kind of artefact."""

    @classmethod
    def of(cls, case: Mapping[str, Any]) -> "Recording":
        """Returns the usable frames. `case` holds the `FIELDS` of a prepared case."""
        frames, indices, grid, times, statuses, mask = (case[name] for name in FIELDS)
        nodule = None if mask is None else Grid(*grid.tolist()).pick(mask)
        is_usable, is_timed = get_usable_mask(statuses, indices), not np.isnan(times[0])
        counts = {status: count for status in ARTEFACT_NAMES if (count := int(np.sum(statuses == status)))}
        sample_times = times[indices] if is_timed else indices.astype(np.float64)
        return cls(frames[is_usable], sample_times[is_usable], is_timed, nodule, counts)

    def exclude_pixels(self, region: Region) -> "Recording":
        """Returns a recording in which `region` is out of view, so that no curve or map uses it."""
        return replace(self, frames=np.where(region[None], np.uint8(UNSEEN), self.frames)) if region.any() else self

    def until(self, time: float) -> "Recording":
        end = np.searchsorted(self.times, time, "right")
        return replace(self, frames=self.frames[:end], times=self.times[:end])


def get_usable_mask(statuses: Statuses, indices: Int[np.ndarray, "samples"]) -> Bool[np.ndarray, "samples"]:
    """Returns which of the frames `indices` are usable. If none is, it selects the first, too few for any value."""
    is_usable = statuses[indices] == FrameStatus.USABLE
    is_usable[0] |= not is_usable.any()
    return is_usable


def pooled(values: np.ndarray, most: int) -> np.ndarray:
    """Means of neighbouring samples along the first axis, so that there are at most `most`."""
    size = -(-len(values) // most)
    starts = np.arange(0, len(values), size)
    return np.stack([values[start : start + size].mean(axis=0) for start in starts])
