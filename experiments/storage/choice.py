"""What a fold of `--model auto` picked, and from what."""

from dataclasses import asdict, dataclass, fields
from pathlib import Path

from experiments.storage.records import Record, parsing, read_record, write_record

CHOICE = "choice.json"


@dataclass(frozen=True)
class Choice:
    picked: str
    architecture: Record
    size: int
    validation_losses: dict[str, float]
    left_out: dict[str, str]
    """Why the cohort could not support a variant."""


def write_choice(fold: Path, choice: Choice) -> None:
    write_record(fold / CHOICE, "choice", asdict(choice))


def read_choice(fold: Path) -> Choice:
    record = read_record(fold / CHOICE, "choice")
    with parsing(fold / CHOICE):
        return Choice(*(record[each.name] for each in fields(Choice)))
