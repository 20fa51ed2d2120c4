"""How a cine was recorded, independent of the tissue that it shows."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Acquisition:
    """`duration_s`, `frame_rate` and `frame_count` cover the frames between `start_s` and `end_s`."""

    duration_s: float | None
    """None for a cine without timing."""
    frame_rate: float | None
    """Mean frames per second. None without timing, or for a single frame."""
    frame_count: int
    frame_height: int
    frame_width: int
    view_height: int
    """Of the contrast view."""
    view_width: int
    mm_per_pixel: float | None
    """The height of a pixel."""
    codec: str
    overlay_fraction: float
    """The fraction of the views' pixels from which an overlay was removed."""
