"""Per-frame statistics that the decoding pass collects from a subsample of the views."""

import cv2
import numpy as np
from jaxtyping import Bool, Float

from data_pipeline.cines.base import Grey
from data_pipeline.preparation.arrival import Series, estimate_first_arrival
from data_pipeline.preparation.frame_status import FrameStatus, Statuses, classify_frames

SAMPLED_PIXELS = 10_000
HISTOGRAM_BINS = 32


class FrameStatistics:
    def __init__(self, area: Bool[np.ndarray, "height width"], times: Series | None) -> None:
        """`area` is the contrast view's tissue, and `times` are those of the frames that will be added."""
        self._step = 1 << max(0, round(np.log2(area.size / SAMPLED_PIXELS) / 2))
        self._area, self._times = np.ascontiguousarray(area[:: self._step, :: self._step], np.uint8), times
        self._latest = np.zeros_like(self._area)
        self._differences: list[float] = []
        self._bmode_brightness: dict[int, float] = {}
        self.brightness: list[float] = []

    def add(self, contrast: Grey, bmode: Grey | None) -> None:
        """`bmode` may have any size, and is needed for only some of the frames."""
        previous, self._latest = self._latest, np.ascontiguousarray(contrast[:: self._step, :: self._step])
        if bmode is not None:
            self._bmode_brightness[len(self.brightness)] = cv2.mean(bmode)[0]
        self._differences.append(cv2.mean(cv2.absdiff(previous, self._latest), self._area)[0] * bool(self.brightness))
        self.brightness.append(cv2.mean(self._latest, self._area)[0])

    def compute_histogram(self) -> Float[np.ndarray, "bins"]:
        """Returns the grey histogram of the latest frame."""
        return cv2.calcHist([self._latest], [0], self._area, [HISTOGRAM_BINS], [0, 256])

    def classify(self) -> tuple[Statuses, float]:
        """Returns each added frame's `FrameStatus`, and the arrival time, which is NaN without a bolus or timing."""
        brightness, bmode = np.array(self.brightness), None
        times = None if self._times is None else self._times[: len(brightness)]
        if self._bmode_brightness:
            measured = self._bmode_brightness
            bmode = np.interp(np.arange(len(brightness)), list(measured), list(measured.values()))
        status = classify_frames(times, brightness, np.array(self._differences), bmode)
        if times is None:
            return status, np.nan
        is_usable = status == FrameStatus.USABLE
        return status, estimate_first_arrival(times[is_usable], brightness[is_usable])
