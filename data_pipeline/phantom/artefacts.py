"""What an operator adds to a recording: flashes, overlays and a frozen or black end. None depends on the label."""

from dataclasses import dataclass

import cv2
import numpy as np

from data_pipeline.cines.base import Rgb
from data_pipeline.geometry import Box

FLASH_S, FLASH_DB = 0.5, -4.0
DESTROYED_FRACTION, REPLENISHMENT_S = 0.9, 2.0


@dataclass(frozen=True)
class Artefacts:
    """Times are in seconds from the first frame. The defaults add nothing."""

    flash_times: tuple[float, ...] = ()
    has_text: bool = False
    has_calipers: bool = False
    end_time: float = np.inf
    """From here on the screen is frozen, or black if `ends_black`."""
    ends_black: bool = False

    @classmethod
    def draw_random(cls, seed: int, duration_s: float) -> "Artefacts":
        rng = np.random.default_rng([seed, 2])
        flash_times = rng.permutation([0.25, 0.45, 0.65])[: rng.integers(4)] + rng.uniform(0, 0.1)
        has_text, has_calipers, ends_early, ends_black = (rng.random(4) < 0.5).tolist()
        end_time = duration_s * rng.uniform(0.9, 0.98) if ends_early else np.inf
        return cls(tuple(sorted((flash_times * duration_s).tolist())), has_text, has_calipers, end_time, ends_black)

    def get_flash_age(self, time: float) -> float:
        """Returns the seconds since the latest flash began, which is infinite before the first."""
        return min((time - start for start in self.flash_times if start <= time), default=np.inf)

    def get_bubble_fraction(self, time: float) -> float:
        """Returns the fraction of the bubbles that is present again after the latest flash."""
        return 1 - DESTROYED_FRACTION * float(np.exp(-max(self.get_flash_age(time) - FLASH_S, 0) / REPLENISHMENT_S))

    def draw_overlays(self, frame: Rgb, view: Box, nodule: Box, time: float) -> None:
        """Draws in place. `view` and `nodule` are in pixels of `frame`."""
        if self.has_text:
            for text, row in ("TEST NAME", view.h // 6), (f"{int(time) // 60}:{int(time) % 60:02d}", view.h * 7 // 8):
                origin = view.x + view.w // 10, view.y + row
                cv2.putText(frame, text, origin, cv2.FONT_HERSHEY_SIMPLEX, view.h / 330, (235, 235, 235))
        for x in (nodule.x, nodule.right - 1) if self.has_calipers else ():
            cv2.drawMarker(frame, (x, nodule.y + nodule.h // 2), (255, 255, 0), cv2.MARKER_CROSS, 9)
