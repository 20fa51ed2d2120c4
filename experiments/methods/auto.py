"""`--model auto`: each fold trains every variant that the cohort supports, and keeps the one that validates best.

A variant's files lie in `fold_K/NAME/`, and `fold_K/choice.json` says which one the fold uses.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Int

from data_pipeline.cohort import Cohort
from data_pipeline.errors import InputError
from experiments.methods.hitan import HITAN
from experiments.methods.interface import FoldTask, Model, Scores
from experiments.registry import METHODS
from experiments.settings.experiment import Experiment
from experiments.settings.flat import flat, with_settings
from experiments.storage.choice import Choice, read_choice, write_choice
from experiments.storage.history import best_validation_loss
from experiments.storage.records import parsing
from experiments.writer import say_once
from hitan_jax.runtime import is_writer
from hitan_jax.settings import Architecture

if TYPE_CHECKING:
    from experiments.stored_model import ModelDescription

VARIANTS = ("hitan", "hitan-time", "hitan-dual", "hitan-time-dual", "hitan-pretrained")
"""A tie goes to the earlier."""


@dataclass(frozen=True)
class Chosen:
    name: str
    model: Model
    architecture: Architecture
    size: int

    def score(self, cohort: Cohort, rows: Int[np.ndarray, "cases"]) -> Scores:
        if reason := HITAN.lacks(cohort, self.architecture):
            raise InputError(f"A fold of this model picked {self.name}, which {reason}")
        if cohort.scenes is None and cohort.preprocessing.size != self.size:
            raise InputError(f"A fold picked {self.name}, which reads crops of {self.size} px. Give the manifest.")
        return self.model.score(_at_size(cohort, self.size), rows)


@dataclass(frozen=True)
class Auto:
    experiment: Experiment

    def fit(self, cohort: Cohort, tasks: Sequence[FoldTask]) -> Iterator[tuple[FoldTask, Chosen]]:
        trained: dict[Path, dict[str, Chosen]] = {task.folder: {} for task in tasks}
        left_out = {}
        for name in VARIANTS:
            experiment, size = self._variant(name, cohort)
            if reason := self._why_not(name, experiment, cohort):
                left_out[name] = reason
                continue
            say_once(f"Training {name}")
            own = [replace(task, folder=task.folder / name) for task in tasks]
            for task, model in HITAN.build(experiment, None).fit(_at_size(cohort, size), own):
                trained[task.folder.parent][name] = Chosen(name, model, experiment.architecture, size)
        for task in tasks if is_writer() else []:
            # From the history, since hitan-pretrained's finished model has since learned from the validation cases.
            losses = {name: best_validation_loss(task.folder / name) for name in trained[task.folder]}
            best = trained[task.folder][min(losses, key=losses.__getitem__)]
            write_choice(task.folder, Choice(best.name, asdict(best.architecture), best.size, losses, left_out))
            yield task, best

    def _variant(self, name: str, cohort: Cohort) -> tuple[Experiment, int]:
        """A variant has its own defaults where the user has set nothing, but the cohort's key frames."""
        own, plain = flat(self.experiment), flat(Experiment())
        defaults = {key: value for key, value in METHODS[name].defaults.items() if key not in self.experiment.pinned}
        changes = {key: value for key, value in defaults.items() if key in own and own[key] == plain[key]}
        changes["model"] = name
        if "encoder" not in defaults:
            changes |= {"encoder": "none", "encoder_sha256": ""}
        if "selected_frames" in changes:
            changes["selected_frames"] = min(changes["selected_frames"], changes.get("frames", own["frames"]))
        elif "frames" in changes:
            changes["frames"] = max(changes["frames"], own["selected_frames"])
        size = cohort.preprocessing.size
        return with_settings(self.experiment, changes), defaults.get("size", size) if cohort.scenes else size

    def _why_not(self, name: str, experiment: Experiment, cohort: Cohort) -> str | None:
        if "encoder" in METHODS[name].defaults and self.experiment.architecture.encoder == "none":
            return "needs an --encoder and its weights, and this run had none."
        return HITAN.lacks(cohort, experiment.architecture)


class AutoFamily:
    def lacks(self, cohort: Cohort, architecture: Architecture) -> str | None:
        return HITAN.lacks(cohort, architecture)

    def build(self, experiment: Experiment, init: object) -> Auto:
        return Auto(experiment)

    def load(self, folder: Path, description: ModelDescription) -> Chosen:
        choice = read_choice(folder)
        with parsing(folder):
            name, architecture = VARIANTS[VARIANTS.index(choice.picked)], Architecture(**choice.architecture)
        model = HITAN.load(folder / name, replace(description, architecture=architecture))
        return Chosen(name, model, architecture, choice.size)


def _at_size(cohort: Cohort, size: int) -> Cohort:
    if size == cohort.preprocessing.size:
        return cohort
    from data_pipeline.clips.crop import resized

    return cohort.derived(("resized", size), lambda: resized(cohort, size))


AUTO = AutoFamily()
