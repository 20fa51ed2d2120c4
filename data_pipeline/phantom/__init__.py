"""A simulated cohort with known truth, for trying and testing the product. Scores on it say nothing about patients."""

from dataclasses import dataclass, replace
from pathlib import Path

import tyro

from data_pipeline.console import run_command
from data_pipeline.errors import InputError
from data_pipeline.files import cache_folder
from data_pipeline.limits import MAX_ROWS

VERSION = 2
"""Raise this with any change to what is simulated."""


@dataclass(frozen=True)
class Phantom:
    """Writes a simulated cohort: cines, masks and manifest.csv. Scores on it say nothing about patients.

    Example: hitan phantom simulated --cases 40
    """

    folder: tyro.conf.Positional[Path]
    """A new or empty folder."""
    cases: int = 336
    """Lesions, in the paper's proportions of the four types."""
    seed: int = 0
    """The same seed gives the same cohort."""
    full_size: bool = False
    """A scanner's 800×600 at 15 frames a second for 3 minutes, in place of 256×160 at 1 a second for 72 s."""
    scanner_timing: bool = False
    """15 frames a second for 3 minutes on either screen, with flashes, text, calipers, and frozen or black ends."""

    def __post_init__(self) -> None:
        if not 1 <= self.cases <= MAX_ROWS:
            raise InputError(f"--cases must be from 1 to {MAX_ROWS:,}, not {self.cases}.")
        if self.seed < 0:
            raise InputError(f"--seed must not be negative, as {self.seed} is.")


def ensure_phantom(cache: Path, cases: int = 336, seed: int = 0) -> Path:
    """The manifest of a phantom in the cache, which is written the first time."""
    from filelock import FileLock

    folder = cache_folder(Path(cache), "phantoms") / f"v{VERSION}-{cases}-cases-seed-{seed}"
    settings = Phantom(folder, cases, seed)
    with FileLock(f"{folder}.lock"):
        if not (folder / "manifest.csv").exists():
            _write(settings)
    return folder / "manifest.csv"


def _write(settings: Phantom) -> None:
    from data_pipeline.phantom.scene import COMPACT, FULL_SIZE
    from data_pipeline.phantom.writing import write_cohort

    scanner = FULL_SIZE if settings.full_size else COMPACT
    if settings.scanner_timing:
        scanner = replace(scanner, fps=FULL_SIZE.fps, seconds=FULL_SIZE.seconds, has_artefacts=True)
    write_cohort(settings.folder, settings.cases, settings.seed, scanner)


def _command(settings: Phantom) -> None:
    folder = settings.folder
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} already holds something. Name a new or empty folder.")
    _write(settings)
    print(folder / "manifest.csv")


def main(argv: list[str] | None = None) -> None:
    run_command(Phantom, _command, argv)
