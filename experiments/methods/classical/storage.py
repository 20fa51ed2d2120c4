"""A fold's classifier on disk: plain arrays, beside a record of what was chosen. Loading it runs no code."""

from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from data_pipeline.errors import InputError
from data_pipeline.files import atomic_path, digest
from experiments.methods.classical.calibration import Calibration
from experiments.methods.classical.classifier import Classifier
from experiments.methods.classical.learner import Machine, Setting
from experiments.methods.classical.scaling import Scaler
from experiments.storage.records import Record, parsing, read_record, write_record

RECORD, ARRAYS = "classifier.json", "classifier.safetensors"


def save_classifier(folder: Path, classifier: Classifier, chosen: Setting, made_for: Record) -> None:
    arrays = {
        f"{part}.{name}": np.ascontiguousarray(array)
        for part, value in vars(classifier).items()
        for name, array in vars(value).items()
    }
    content = safetensors.numpy.save(arrays)
    with atomic_path(folder / ARRAYS) as partial:
        partial.write_bytes(content)
    write_record(folder / RECORD, "classifier", {"chosen": dict(chosen), "digest": digest(content), **made_for})


def load_classifier(folder: Path, machine: type[Machine], made_for: Record) -> Classifier:
    record = read_record(folder / RECORD, "classifier")
    with parsing(folder / RECORD):
        expected, others = record["digest"], [key for key in made_for if record[key] != made_for[key]]
    if others:
        raise InputError(f"{folder / RECORD} was made for other {' and '.join(others)} than this model has.")
    with parsing(folder / ARRAYS):
        content = (folder / ARRAYS).read_bytes()
        if digest(content) != expected:
            raise ValueError(f"it is not the file that {RECORD} describes")
        arrays = safetensors.numpy.load(content)

        def part(name: str, kind: Any) -> Any:
            return kind(*(arrays[f"{name}.{field.name}"] for field in fields(kind)))

        return Classifier(part("scaler", Scaler), part("machine", machine), part("calibration", Calibration))
