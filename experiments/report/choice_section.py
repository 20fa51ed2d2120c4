"""What each fold of `--model auto` picked."""

from collections.abc import Sequence
from pathlib import Path

from experiments.report.page import Section
from experiments.report.tables import Table
from experiments.storage.choice import read_choice
from experiments.stored_model import fold_folder

METHOD = (
    "Each fold trained every variant on its training cases, and picked the one with the lowest loss on its validation "
    "cases. Only that one scored the fold's test cases, so the scores above are those of the whole procedure."
)


def choice_section(run: Path, folds: Sequence[int]) -> Section:
    choices = [read_choice(fold_folder(run, fold)) for fold in folds]
    rows = [
        [str(fold), choice.picked, *(f"{loss:.3f}" for loss in choice.validation_losses.values())]
        for fold, choice in zip(folds, choices, strict=True)
    ]
    header = ["Fold", "Picked", *choices[0].validation_losses]
    table = Table("choices", "What each fold picked, and each variant's validation loss.", header, rows, 2)
    left_out = [f"Left out: {name} {reason}" for name, reason in choices[0].left_out.items()]
    return Section("What each fold picked", [METHOD, *left_out], [table])
