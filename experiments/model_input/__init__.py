"""Whether new cases fit a stored model: their preparation, their sizes and their labels."""

import numpy as np
from jaxtyping import Int

from data_pipeline.cohort import UNLABELLED, Cases, Cohort, Hierarchy, SizeUnit
from data_pipeline.errors import refuse_if_any
from experiments.registry import METHODS, SIMPLE_BASELINES
from experiments.statistics.predictions import groups_of
from experiments.stored_model import ModelDescription


def unit_needed(model: ModelDescription) -> SizeUnit | None:
    """A network that ignores sizes needs the nodule, but not the pixel spacing."""
    return "px" if model.size_unit and _ignores_sizes(model) else model.size_unit


def uses_pixel_sizes(model: ModelDescription) -> bool:
    uses_sizes = model.method == "size" if model.method in SIMPLE_BASELINES else model.architecture.use_size
    return uses_sizes and model.size_unit == "px"


def require_same_preparation(cohort: Cohort, model: ModelDescription, subject: object) -> None:
    theirs, ours = vars(cohort.preprocessing), vars(model.preprocessing)
    problems = [
        f"was prepared with {name} {theirs[name]}, and the model with {ours[name]}"
        for name in ours
        if theirs[name] != ours[name]
    ]
    units = [cohort.size_unit, model.size_unit]
    if units[0] != units[1] and (None in units or not _ignores_sizes(model)):
        kinds = [f"nodules measured in {unit}" if unit else "whole views" for unit in units]
        problems.append(f"has {kinds[0]}, and the model was trained on {kinds[1]}")
    refuse_if_any(subject, problems)


def truth_of(cases: Cases, model: Hierarchy) -> tuple[Int[np.ndarray, "cases"], Int[np.ndarray, "cases"]]:
    """The cases' labels and groups in the model's terms. Of a label that the model lacks, the group may be known."""
    labels, groups = (
        {name.casefold(): index for index, name in enumerate(names)} for names in (model.labels, model.groups)
    )
    known, problems = {UNLABELLED: (UNLABELLED, UNLABELLED)}, []
    for index, (name, parent) in enumerate(zip(cases.hierarchy.labels, cases.hierarchy.parents, strict=True)):
        label = labels.get(name.casefold(), UNLABELLED)
        stated = groups.get(cases.hierarchy.groups[parent].casefold(), UNLABELLED)
        group = stated if label == UNLABELLED else int(groups_of(np.array([label]), model)[0])
        known[index] = label, group
        if group == UNLABELLED:
            names = ", ".join(dict.fromkeys(model.labels + model.groups))
            problems.append(f"has the label {name}, and the model knows only {names}")
        elif stated not in (group, UNLABELLED):
            problems.append(f"has {name} in the group {model.groups[stated]}, and the model in {model.groups[group]}")
    refuse_if_any("The input", problems)
    truth = np.array([known[label] for label in cases.labels.tolist()])
    return truth[:, 0], truth[:, 1]


def _ignores_sizes(model: ModelDescription) -> bool:
    return METHODS[model.method].is_network and not model.architecture.use_size
