"""What a fold keeps of its test cases' detections."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path

from experiments.statistics.predictions import Predictions
from experiments.storage.records import Record, parsing, read_record, write_record
from experiments.stored_model import fold_folder

DETECTION = "detection.json"


@dataclass
class Tested:
    """All but the first two are None for a case without a drawing."""

    case: str
    note: str
    box_iou: float | None = None
    dice: float | None = None
    """None for a box too."""
    by_drawing: list[float] | None = None
    """The labels' probabilities when the case is cropped by its drawing instead."""
    overlay: Record | None = None
    """Only the fold's best and worst have one."""


@dataclass(frozen=True)
class FoldRecord:
    detector: str
    """A digest of its weights."""
    learned_from: int
    """The number of cases."""
    tested: list[Tested]

    def save(self, folder: Path) -> None:
        write_record(folder / DETECTION, "detection", asdict(self), private=True)

    @classmethod
    def load(cls, folder: Path) -> "FoldRecord":
        record = read_record(folder / DETECTION, "detection")
        with parsing(folder / DETECTION):
            return cls(record["detector"], int(record["learned_from"]), [Tested(**each) for each in record["tested"]])


def fold_records(run: Path, folds: Iterable[int]) -> dict[int, FoldRecord]:
    return {fold: FoldRecord.load(fold_folder(run, fold)) for fold in sorted({*map(int, folds)})}


def tested_cases(run: Path, predictions: Predictions) -> list[Tested]:
    """One for each row of a run's predictions."""
    records = fold_records(run, predictions.folds)
    tested = {(fold, each.case): each for fold, record in records.items() for each in record.tested}
    with parsing(run / "fold_*" / DETECTION):
        return [tested[place] for place in zip(predictions.folds.tolist(), predictions.cases, strict=True)]
