"""What an export says about itself, as the text entries that safetensors and ONNX can both hold."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path

from data_pipeline.errors import InputError
from experiments.registry import METHODS
from experiments.storage.records import parsing
from experiments.storage.training_record import TrainingRecord
from experiments.stored_model import ModelDescription

FORMAT, FORMAT_VERSION = "hitan-export", 1
PORTABLE = [name for name, entry in METHODS.items() if entry.code == METHODS["hitan"].code]


def require_portable(description: ModelDescription, path: Path) -> None:
    if description.method not in PORTABLE:
        raise InputError(
            f"{path} is a {description.method} model. Only HiTAN and its variants can be ported: {', '.join(PORTABLE)}."
        )


def metadata_of(description: ModelDescription, learned_from: Iterable[str], training: TrainingRecord) -> dict[str, str]:
    return {
        "format": FORMAT,
        "format_version": str(FORMAT_VERSION),
        "model": json.dumps(description.to_record()),
        "learned_from": json.dumps(sorted(learned_from)),
        "training": json.dumps(training.to_record()),
        "use": "Research software, not a medical device.",
    }


def is_export(metadata: Mapping[str, str]) -> bool:
    """Either sign will do, so that a damaged export is not taken for a foreign file."""
    return metadata.get("format") == FORMAT or "learned_from" in metadata


def read_metadata(metadata: Mapping[str, str], path: Path) -> tuple[ModelDescription, list[str], TrainingRecord]:
    """Returns the description, the digests of the training cines, and their record, which release 0.3.0 lacked."""
    with parsing(path):
        if int(metadata["format_version"]) > FORMAT_VERSION:
            raise InputError(
                f"{path} is an export of format version {metadata['format_version']}, newer than this release's "
                f"{FORMAT_VERSION}. Upgrade hitan-jax."
            )
        description = ModelDescription.from_record(json.loads(metadata["model"]))
        require_portable(description, path)
        training = TrainingRecord()
        if "training" in metadata:
            training = TrainingRecord.from_record(json.loads(metadata["training"]))
        return description, [str(each) for each in json.loads(metadata["learned_from"])], training
