"""Exporting a fold's network. The file appears only after it has been read back and has given our probabilities."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from data_pipeline.errors import InputError
from data_pipeline.files import atomic_path
from experiments.methods.network import build_model, load_weights
from experiments.model_input.content import get_training_record
from experiments.porting.metadata import metadata_of, require_portable
from experiments.storage.choice import read_choice
from experiments.storage.records import parsing
from experiments.stored_model import ModelDescription, StoredFold, StoredModel, open_model
from hitan_jax.inference import Classifier
from hitan_jax.model.weights import Weights
from hitan_jax.porting.agreement import TOLERANCE, Probe, Score, made_up_inputs
from hitan_jax.porting.layouts import to_state_dict
from hitan_jax.porting.tensor_files import sealed_safetensors
from hitan_jax.runtime import use_compilation_cache
from hitan_jax.settings import Architecture

TWIN_NAME = "hitan_twin.py"


def export_model(path: Path, index: int | None, to: str, out: Path) -> None:
    model = open_model(path)
    description, fold = replace(model.description, roi="given"), _choose_fold(model, index)
    training = get_training_record(model, fold)
    if description.method == "auto":
        description, fold = _picked(description, fold)
    require_portable(description, path)
    if out.exists() or out.is_symlink() or out.name == TWIN_NAME:
        raise InputError(f"--out {out} is taken. Choose the name of a new file.")
    weights = load_weights(fold.folder, description.architecture, description.hierarchy)
    metadata = metadata_of(description, fold.learned_from, training)
    with atomic_path(out) as partial:
        if to == "torch":
            score = write_for_torch(partial, weights, metadata)
        else:
            score = write_for_onnx(partial, weights, description, metadata)
        difference = probe_of(description, weights).largest_difference(score)
        if not difference <= TOLERANCE:
            raise InputError(
                f"The export of {fold.folder} differs from our probabilities by {difference:.1e}, where "
                f"{TOLERANCE:.0e} is allowed, so {out} was not written."
            )
        if to == "torch":
            _place_twin(out.with_name(TWIN_NAME))
    print(f"Wrote {out}" + (f", and {TWIN_NAME} beside it to run it." if to == "torch" else "."))
    print(f"Its probabilities differ from ours by at most {difference:.1e} on made-up clips.")
    print(f"Labels, in order: {', '.join(description.hierarchy.labels)}")
    if model.description.method == "auto":
        print(f"It is {description.method}, which this fold picked.")
    if description.architecture.encoder != "none":
        print(f"It takes the features of {description.architecture.encoder}, which is not in the file.")
    if model.description.roi != description.roi:
        print("The fold's detector is not in the file, so the export needs each nodule's mask or box.")
    if description.simulated:
        print("It was trained on the simulated phantom, and says nothing about patients.")


def _choose_fold(model: StoredModel, index: int | None) -> StoredFold:
    if model.description.method != "auto":
        require_portable(model.description, model.path)
    if index is None and model.planned_folds > 1:
        raise InputError(f"{model.path} has {model.planned_folds} folds. Choose one with --fold, counted from 0.")
    return model.fold(index or 0)


def _picked(description: ModelDescription, fold: StoredFold) -> tuple[ModelDescription, StoredFold]:
    """The variant that a fold of `--model auto` uses."""
    choice = read_choice(fold.folder)
    with parsing(fold.folder):
        architecture = Architecture(**choice.architecture)
        preprocessing = replace(description.preprocessing, size=choice.size)
        picked = replace(description, method=choice.picked, architecture=architecture, preprocessing=preprocessing)
        return picked, replace(fold, folder=fold.folder / choice.picked)


def probe_of(description: ModelDescription, weights: Weights) -> Probe:
    use_compilation_cache()
    classifier = Classifier(build_model(description.architecture, description.hierarchy), weights)
    settings, sized = description.preprocessing, description.size_unit is not None
    inputs = made_up_inputs(description.architecture, settings.key_frames, settings.size, sized)
    return Probe.of(classifier, description.hierarchy.parents, inputs)


def write_for_torch(path: Path, weights: Weights, metadata: Mapping[str, str]) -> Score:
    """Returns the written file, opened as a colleague would."""
    import torch

    from hitan_jax.porting import twin

    path.write_bytes(sealed_safetensors(to_state_dict(weights), metadata))
    scorer = twin.load(path)

    def score(*inputs: np.ndarray) -> list[np.ndarray]:
        return [each.numpy() for each in scorer(*map(torch.from_numpy, inputs)) if each is not None]

    return score


def write_for_onnx(path: Path, weights: Weights, description: ModelDescription, metadata: Mapping[str, str]) -> Score:
    """Returns the written file, opened in ONNX Runtime."""
    import torch

    from hitan_jax.porting.onnx_model import OnnxScorer, write_onnx
    from hitan_jax.porting.twin import Scorer

    state = {name: torch.from_numpy(array) for name, array in to_state_dict(weights).items()}
    write_onnx(Scorer(description.to_record(), state), path, metadata)
    return OnnxScorer(path)


def _place_twin(path: Path) -> None:
    from hitan_jax.porting import twin

    source = Path(twin.__file__).read_bytes()
    if not path.exists():
        with atomic_path(path) as partial:
            partial.write_bytes(source)
    elif path.read_bytes() != source:
        raise InputError(f"{path} has been edited or is from another release. Move it, or export to another folder.")
