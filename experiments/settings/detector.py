"""The detector's settings. Light to import, so that `--help` is quick."""

from dataclasses import dataclass

QUICK_DETECTOR_EPOCHS = 20


@dataclass(frozen=True)
class DetectorSettings:
    """CEUS-Net, for --roi detect."""

    detector_epochs: int = 50
    """Passes over the detector's cases, each of at least 88 patches."""
    detector_share: float = 0.4
    """The share of a fold's training cases that the detector learns from, if that many have a mask or box."""
    detector_side: int = 128
    """The detector sees views shrunk to at most this many pixels a side."""

    def __post_init__(self) -> None:
        if not 1 <= self.detector_epochs <= 10_000:
            raise ValueError(f"--detector-epochs must be from 1 to 10000, not {self.detector_epochs}")
        if not 0 < self.detector_share <= 1:
            raise ValueError(f"--detector-share must be above 0 and at most 1, not {self.detector_share}")
        if not 32 <= self.detector_side <= 1024:
            raise ValueError(f"--detector-side must be from 32 to 1024, not {self.detector_side}")
