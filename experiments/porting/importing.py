"""Importing an export or a foreign state dict as a model of one fold."""

import textwrap
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from scipy.special import softmax

from data_pipeline.console import say
from data_pipeline.errors import InputError, about, reading, refuse_if_any
from data_pipeline.files import require_regular_file
from experiments.methods.network import build_model
from experiments.porting.map_file import EXAMPLE, OUR_VARIANTS, ModelMap, read_map
from experiments.porting.metadata import is_export, read_metadata
from experiments.storage.training_record import BOLUS_RANGES, TrainingRecord
from experiments.stored_model import ModelDescription, new_model
from hitan_jax.inference import Classifier
from hitan_jax.model.hitan import HiTAN
from hitan_jax.model.weights import Weights, blank_weights
from hitan_jax.porting.agreement import TOLERANCE
from hitan_jax.porting.conventions import Conventions
from hitan_jax.porting.foreign import fit_state, visible_architecture
from hitan_jax.porting.layouts import from_state_dict
from hitan_jax.porting.name_map import NameMap
from hitan_jax.porting.tensor_files import CHECKSUM, TensorFile, Tensors, read_tensors
from hitan_jax.runtime import use_compilation_cache
from hitan_jax.settings import Architecture
from hitan_jax.training import checkpoint


@dataclass(frozen=True)
class Imported:
    description: ModelDescription
    state: Tensors
    label_order: list[int]
    """For each of our labels, the place of their output."""
    training: TrainingRecord
    learned_from: list[str] = field(default_factory=list)


def import_model(path: Path, out: Path, map_path: Path | None = None, reference: Path | None = None) -> None:
    for each in filter(None, (path, map_path, reference)):
        with about(str(each)):
            require_regular_file(each)
    model_map = read_map(map_path) if map_path else None
    file = read_tensors(path, model_map.key if model_map else None)
    ours = is_export(file.metadata)
    if ours and model_map:
        raise InputError(f"{path} is our export, and holds its own labels and settings. Leave out --map.")
    imported = _from_export(file, path) if ours else _from_foreign(file, path, model_map or ModelMap())

    description = imported.description
    model = build_model(description.architecture, description.hierarchy)
    weights = from_state_dict(imported.state, blank_weights(model))
    difference = _check_reference(reference, imported, model, weights) if reference else None
    with new_model(out, description, imported.learned_from) as folder:
        checkpoint.save_best(folder, weights)
        imported.training.save(folder)

    print(f"Imported {path} as {out}.\nLabels: {', '.join(description.hierarchy.labels)}")
    if difference is not None:
        print(f"It repeats the probabilities in {reference} to {difference:.1e}.")
    elif not ours:
        say("Not checked against their code: weights do not show how they were used. --reference checks that.")
    if not ours:
        say("Its training cases are unknown, so `predict` and `cv --init` cannot recognise them.")


def _from_export(file: TensorFile, path: Path) -> Imported:
    description, learned_from, training = read_metadata(file.metadata, path)
    model = build_model(description.architecture, description.hierarchy)
    fit = fit_state(file.tensors, model, NameMap(), Conventions())
    if not file.intact:
        fit.problems.append(
            f"it is damaged, or has been changed since it was exported. After a deliberate change, drop `{CHECKSUM}` "
            "from its metadata"
        )
    refuse_if_any(path, fit.problems)
    return Imported(description, fit.state, list(range(model.labels)), training, learned_from)


def _from_foreign(file: TensorFile, path: Path, model_map: ModelMap) -> Imported:
    names = model_map.name_map()
    try:
        architecture = Architecture(**visible_architecture(file.tensors, names) | model_map.architecture)
    except ValueError as error:
        raise InputError(f"{path} is no HiTAN that we can build: {error}") from error
    # Without a map, the heads are taken as they come, so that the other tensors can still be listed.
    labels = len(model_map.labels) or _outputs(file.tensors, "label_head.weight", 4)
    groups = len(model_map.groups) or _outputs(file.tensors, "group_head.weight", 2)
    fit = fit_state(file.tensors, HiTAN(architecture, labels, groups), names, Conventions(**model_map.conventions))
    if not model_map.labels:
        example = textwrap.indent(EXAMPLE, "    ")
        fit.problems.append(f"it does not say what its labels are. Describe it with --map FILE, such as:\n{example}")
    elif architecture.use_size and not (model_map.size_unit or model_map.whole_views):
        fit.problems.append('it has a size layer, so the map needs size_unit = "mm" or "px"')
    refuse_if_any(path, fit.problems)

    label_order, group_order = model_map.head_orders()
    for head, order in ("label_head", label_order), ("group_head", group_order):
        for name in fit.state.keys() & {f"{head}.weight", f"{head}.bias"}:  # NL-TAN has no group head
            fit.state[name] = fit.state[name][order]
    for note in *file.notes, *fit.notes:
        say(note)
    if assumptions := model_map.assumptions():
        say("\n  ".join(["Assumed, since the map does not say and the tensors cannot:", *assumptions]))
    training = TrainingRecord(content_ranges={} if model_map.needs_bolus is False else BOLUS_RANGES)
    return Imported(model_map.describe(architecture), fit.state, label_order, training)


def _outputs(tensors: Tensors, name: str, usual: int) -> int:
    return len(tensors[name]) if name in tensors and tensors[name].ndim and tensors[name].size else usual


def _check_reference(path: Path, imported: Imported, model: HiTAN, weights: Weights) -> float:
    """Returns the largest difference from the probabilities that their own code gave."""
    description = imported.description
    if any(getattr(description.architecture, name) != getattr(Architecture, name) for name in OUR_VARIANTS):
        raise InputError("--reference holds clips and sizes, and this variant takes other inputs. Leave it out.")
    sized = description.architecture.use_size and description.size_unit is not None
    with about(f"--reference {path}"), reading("an .npz"), np.load(path, allow_pickle=False) as file:
        arrays = dict(file)
    cases, size = len(np.atleast_1d(arrays.get("clips", []))) or 1, description.preprocessing.size
    shapes = {"clips": (cases, model.architecture.frames, size, size), "probabilities": (cases, model.labels)}
    problems = []
    for name, shape in (shapes | ({"sizes": (cases, 2)} if sized else {})).items():
        kind = np.uint8 if name == "clips" else np.floating
        if name not in arrays or arrays[name].shape != shape or not np.issubdtype(arrays[name].dtype, kind):
            found = f"{arrays[name].dtype} {list(arrays[name].shape)}" if name in arrays else "missing"
            problems.append(f"`{name}` should be {kind.__name__} {list(shape)}, and is {found}")
    refuse_if_any(f"--reference {path}", problems)

    use_compilation_cache()
    logits = Classifier(model, weights)(
        arrays["clips"], arrays["sizes"] if sized else np.zeros((cases, 2))
    ).label_logits
    difference = float(np.abs(softmax(logits, axis=1) - arrays["probabilities"][:, imported.label_order]).max())
    if not difference <= TOLERANCE:
        raise InputError(
            f"The imported model differs from the probabilities in {path} by {difference:.1e}, where {TOLERANCE:.0e} "
            "is allowed, so nothing was written. Check the map's [names], [conventions] and [architecture], and that "
            "their model ran in eval mode and in float32."
        )
    return difference
