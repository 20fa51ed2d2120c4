"""The TOML file that describes a foreign model: its labels, layer names, conventions and preprocessing."""

import json
import tomllib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

from flax.traverse_util import flatten_dict
from typeguard import CollectionCheckStrategy, TypeCheckError, check_type

from data_pipeline.cohort import Hierarchy, SizeUnit
from data_pipeline.errors import InputError, refuse_if_any
from data_pipeline.labels import build_hierarchy, canonical
from data_pipeline.settings import Preprocessing
from experiments.registry import METHODS
from experiments.stored_model import STORED_PREPROCESSING_DEFAULTS, ModelDescription, positive_group
from hitan_jax.errors import HitanError
from hitan_jax.porting.conventions import Conventions
from hitan_jax.porting.name_map import NameMap, Target
from hitan_jax.settings import Architecture

EXAMPLE = """\
labels = ["goiter", "adenoma", "PTC", "PTMC"]  # in the order of their outputs
groups = ["benign", "malignant"]

[names]  # theirs = ours, where they differ
"features.{0,3,7,10,14,17}" = "backbone.conv{1,2,3,4,5,6}.conv"

[preprocessing]
size = 64"""

TABLES = {"conventions": Conventions, "architecture": Architecture, "preprocessing": Preprocessing}
OUR_VARIANTS = {"use_time", "use_bmode", "use_watershed", "encoder", "encoder_size", "encoder_sha256"}
"""Settings of our own making, which nobody else's model has."""
NEVER_ASSUMED = {"bare_matrices", "paper_gru", "width", "use_size", "biases", "dropout", "selection", *OUR_VARIANTS}
"""These are asked for, are seen in the tensors, or change no prediction."""


@dataclass(frozen=True)
class ModelMap:
    """The file's keys. docs/porting.md explains each."""

    labels: list[str] = field(default_factory=list)
    groups: list[str] = field(default_factory=list)
    parents: list[str] = field(default_factory=list)
    positive: str | None = None
    size_unit: SizeUnit | None = None
    whole_views: bool = False
    needs_bolus: bool | None = None
    key: str | None = None
    ignore: list[str] = field(default_factory=list)
    without_bias: list[str] = field(default_factory=list)
    names: dict[str, Any] = field(default_factory=dict)
    conventions: dict[str, Any] = field(default_factory=dict)
    architecture: dict[str, Any] = field(default_factory=dict)
    preprocessing: dict[str, Any] = field(default_factory=dict)

    def name_map(self) -> NameMap:
        return NameMap.parse(flatten_dict(self.names, sep="."), self.ignore, self.without_bias)

    def hierarchy(self) -> Hierarchy:
        """In our spelling and order."""
        labels, groups, parents = ([*map(canonical, names)] for names in (self.labels, self.groups, self.parents))
        if len(labels) < 2 or not groups:
            raise InputError("it needs `labels` and `groups`, each in the order of that head's outputs")
        if len({*labels} - {""}) < len(labels) or len(parents) not in (0, len(labels)):
            raise InputError("`labels` must be distinct, and `parents`, if given, must name a group for each")
        hierarchy, _ = build_hierarchy(list(zip(labels, parents or [""] * len(labels), strict=True)))
        if sorted(groups) != list(hierarchy.groups):
            raise InputError(
                f"`groups` is {groups}, but the labels fall into {list(hierarchy.groups)}. Name each label's group "
                "in `parents`"
            )
        return hierarchy

    def head_orders(self) -> tuple[list[int], list[int]]:
        """For each of our labels, and each of our groups, the place of their output."""
        hierarchy, labels, groups = self.hierarchy(), [*map(canonical, self.labels)], [*map(canonical, self.groups)]
        return [*map(labels.index, hierarchy.labels)], [*map(groups.index, hierarchy.groups)]

    def describe(self, architecture: Architecture) -> ModelDescription:
        hierarchy, unit = self.hierarchy(), None if self.whole_views else self.size_unit or "px"
        positive = positive_group(hierarchy, self.positive)
        preprocessing = Preprocessing(**STORED_PREPROCESSING_DEFAULTS | self.preprocessing)
        ablation = {"second_level": architecture.second_level}
        method = next((name for name, entry in METHODS.items() if entry.defaults == ablation), "hitan")
        return ModelDescription(method, architecture, hierarchy, preprocessing, unit, positive, simulated=False)

    def assumptions(self) -> list[str]:
        """The defaults that were taken, and that no tensor could confirm, as lines of the map."""
        lines = [] if self.whole_views or self.size_unit else ["whole_views = false"]
        lines += ["needs_bolus = true"] if self.needs_bolus is None else []
        for table, settings in TABLES.items():
            defaults = asdict(settings()) | (STORED_PREPROCESSING_DEFAULTS if settings is Preprocessing else {})
            unstated = [
                f"{name} = {json.dumps(value)}"
                for name, value in defaults.items()
                if name not in {*getattr(self, table), *NEVER_ASSUMED}
            ]
            lines += [f"[{table}]", *unstated] if unstated else []
        return lines


def read_map(path: Path) -> ModelMap:
    try:
        values = tomllib.loads(path.read_text("utf-8-sig"))
    except ValueError as error:
        raise InputError(f"--map {path} is not TOML in UTF-8: {error}") from error
    refuse_if_any(path, _type_problems(values, get_type_hints(ModelMap), ""))
    model_map = ModelMap(**values)
    names = flatten_dict(model_map.names, sep=".")  # TOML nests a dotted key that has no quotes
    problems = _type_problems(names, dict.fromkeys(names, Target), "[names] ")
    for table, settings in TABLES.items():
        problems += _type_problems(getattr(model_map, table), get_type_hints(settings), f"[{table}] ")
    for name in sorted(OUR_VARIANTS & model_map.architecture.keys()):
        problems.append(f"[architecture] {name} belongs to our own variants, which are imported from their exports")
    if model_map.whole_views and model_map.size_unit:
        problems.append("whole views have no size, so leave out `size_unit`")
    refuse_if_any(path, problems)
    try:
        model_map.name_map()
        Conventions(**model_map.conventions)
        model_map.describe(Architecture(**model_map.architecture))
    except (InputError, HitanError, ValueError) as error:
        raise InputError(f"{path}: {error}") from error
    return model_map


def _type_problems(values: Mapping[str, Any], types: Mapping[str, Any], table: str) -> list[str]:
    problems = []
    for name, value in values.items():
        if name not in types:
            likely = get_close_matches(name, types, n=1) or types
            problems.append(f"{table}{name} is no setting here; try {', '.join(likely)}")
            continue
        try:
            check_type(value, types[name], collection_check_strategy=CollectionCheckStrategy.ALL_ITEMS)
        except TypeCheckError:
            choices = f"one of {json.dumps(get_args(types[name]))}" if get_origin(types[name]) is Literal else None
            wanted = choices or (types[name].__name__ if isinstance(types[name], type) else types[name])
            problems.append(f"{table}{name} must be {str(wanted).replace('typing.', '')}, not {value!r}")
    return problems
