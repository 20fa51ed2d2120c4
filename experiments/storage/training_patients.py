"""The patient ids behind a fold's weights. They stay in the run directory, and no export carries them.

The ids are hashed, but a short id can be guessed from its hash, so only the file's owner can read it.
"""

import csv
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Set
from pathlib import Path
from typing import Literal

from data_pipeline.cohort import Cases
from data_pipeline.files import digest
from experiments.storage.records import parsing, read_record, write_record
from experiments.storage.spreadsheet import unescape

TRAINING_PATIENTS = "patients.json"
MIN_SERIAL_IDS = 3

IdMatch = Literal["none", "patient", "serial"]


def hash_patient_id(patient_id: str) -> str:
    """Ignores case, spaces and a spreadsheet's `.0`, as the manifest's check for near-duplicate ids does."""
    return digest("patient", "".join(patient_id.casefold().split()).removesuffix(".0"))


def hash_patient_ids(cases: Cases) -> list[str | None]:
    """Returns None for the cases of an `.npz`, whose patients are anonymous numbers."""
    has_ids = any(cases.cines)
    return [hash_patient_id(patient_id) if has_ids else None for patient_id in cases.patients]


def save_training_patients(fold_directory: Path, hashes: Iterable[str | None]) -> None:
    record = {"hashes": sorted(filter(None, set(hashes)))}
    write_record(fold_directory / TRAINING_PATIENTS, "patients", record, private=True)


def load_training_patients(fold_directory: Path, fold_index: int) -> frozenset[str]:
    """Returns no hashes if the ids were not recorded, were removed, or are not readable by this user."""
    path = fold_directory / TRAINING_PATIENTS
    try:
        if not path.exists():
            return _read_from_predictions(fold_directory.parent, fold_index)
        with parsing(path):
            return frozenset(read_record(path, "patients")["hashes"])
    except PermissionError:
        return frozenset()


def _read_from_predictions(run_directory: Path, fold_index: int) -> frozenset[str]:
    """A run of release 0.3.0 has the ids only in its predictions, so only for cases that some fold has tested."""
    splits_path, predictions_path = run_directory / "splits.json", run_directory / "predictions.csv"
    if not (splits_path.exists() and predictions_path.exists()):
        return frozenset()
    with parsing(splits_path):
        split = json.loads(splits_path.read_bytes())[fold_index]
        names = {*split["train"], *split["validation"]}
    with predictions_path.open(newline="", encoding="utf-8-sig", errors="replace") as file:
        rows = [row for row in csv.DictReader(file) if all(map(row.get, ("case", "patient", "cine")))]
    return frozenset(hash_patient_id(unescape(row["patient"])) for row in rows if unescape(row["case"]) in names)


def match_patient_ids(cases: Cases, training_hashes: Set[str]) -> list[IdMatch]:
    """For each case: `none`, `patient` if training had its patient id, or `serial` if that may be a coincidence."""
    serial_ids = find_serial_ids(cases.patients)
    return [
        "none" if id_hash not in training_hashes else "serial" if patient_id in serial_ids else "patient"
        for patient_id, id_hash in zip(cases.patients, hash_patient_ids(cases), strict=True)
    ]


def find_serial_ids(patient_ids: Iterable[str]) -> set[str]:
    """Returns the ids that count upwards, such as p1, p2, p4. Any other centre may have numbered its patients alike."""
    sequences: dict[tuple[str, str], dict[str, int]] = defaultdict(dict)
    for patient_id in patient_ids:
        if parts := re.fullmatch(r"(.*?)([0-9]{1,6})(\D*)", patient_id):
            sequences[parts[1], parts[3]][patient_id] = int(parts[2])
    return {
        patient_id
        for numbers in sequences.values()
        if len(numbers) >= max(MIN_SERIAL_IDS, (max(numbers.values()) - min(numbers.values()) + 1) / 2)
        for patient_id in numbers
    }
