"""The weights that `cv --init` starts from."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from data_pipeline.cohort import Cases
from data_pipeline.console import counted
from data_pipeline.errors import InputError
from experiments.storage.training_patients import IdMatch, match_patient_ids
from experiments.stored_model import ModelDescription, StoredFold, find_training_cines, open_model
from experiments.wording import some_of


@dataclass(frozen=True)
class InitialWeights:
    model: Path
    description: ModelDescription
    fold: StoredFold

    def require_unseen(self, cases: Cases, signatures: Sequence[bytes] | None = None) -> None:
        """Every case is some fold's test case, so weights that have learned from any would leak."""
        is_training_cine = find_training_cines([self.fold], cases, signatures)
        seen = [name for name, is_seen in zip(cases.names, is_training_cine, strict=True) if is_seen]
        if seen:
            raise InputError(
                f"--init {self.model} has learned from {counted(len(seen), 'case')} of this cohort ({some_of(seen)}), "
                "so its test scores would be too good. Start from a model of other patients, or drop those patients."
            )
        if shared := self.find_shared_ids(cases, "patient"):
            raise InputError(
                f"--init {self.model} has learned from the `patient` of {counted(len(shared), 'case')} of this cohort "
                f"({some_of(shared)}), so its test scores would be too good. Drop those patients, or give their ids a "
                "prefix if they are other people."
            )

    def find_shared_ids(self, cases: Cases, kind: IdMatch) -> list[str]:
        """Returns the names of the cases for which `match_patient_ids` gives `kind`."""
        matches = match_patient_ids(cases, self.fold.load_patient_hashes())
        return [name for name, match in zip(cases.names, matches, strict=True) if match == kind]


def open_initial_weights(path: Path, fold: int, method: str) -> InitialWeights:
    model = open_model(path)
    if model.description.method != method:
        raise InputError(f"--init {path} is a {model.description.method} model, and cannot start a {method} one.")
    weights = InitialWeights(path, model.description, model.fold(fold))
    model.load(weights.fold)  # a damaged checkpoint shows now, not after hours
    return weights
