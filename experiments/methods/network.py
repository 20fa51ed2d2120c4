"""A network as a cross-validation method: its inputs from a cohort, its first weights, and its scores."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Int
from scipy.special import softmax

from data_pipeline.cohort import UNLABELLED, Cohort, Hierarchy
from experiments.errors import as_input_errors
from experiments.methods.fold_training import FoldTraining, load_best
from experiments.methods.interface import FoldTask, Frames, Method, Model, Scores
from experiments.methods.pretraining import pretrain
from hitan_jax.inference import BATCH, Classifier
from hitan_jax.model.hitan import HiTAN
from hitan_jax.model.task import HiTANTask
from hitan_jax.model.weights import Weights
from hitan_jax.networks.autoencoder import with_backbone
from hitan_jax.runtime import Runtime
from hitan_jax.settings import Architecture, Execution, Recipe
from hitan_jax.tasks import Task
from hitan_jax.training.feed import Examples
from hitan_jax.training.sampling import frame_indices

if TYPE_CHECKING:
    from experiments.methods.initial_weights import InitialWeights
    from experiments.settings.experiment import Experiment
    from experiments.stored_model import ModelDescription

SCORED_AT_ONCE = 16 * BATCH


def start_runtime(execution: Execution) -> Runtime:
    with as_input_errors():
        return Runtime(execution)


def build_model(architecture: Architecture, hierarchy: Hierarchy) -> HiTAN:
    return HiTAN(architecture, len(hierarchy.labels), len(hierarchy.groups))


def load_weights(folder: Path, architecture: Architecture, hierarchy: Hierarchy) -> Weights:
    """A finished fold's best HiTAN weights."""
    return load_best(folder, HiTANTask(build_model(architecture, hierarchy)))


def examples_of(cohort: Cohort) -> Examples:
    labels, settings = cohort.cases.labels, cohort.preprocessing
    groups = np.array([*cohort.cases.hierarchy.parents, UNLABELLED])[labels]
    return Examples(cohort.clips.blocks, settings.key_frames * settings.size**2, cohort.sizes, labels, groups)


def tested_frames(cohort: Cohort, architecture: Architecture) -> Int[np.ndarray, "time"]:
    """The key frames that a network sees without augmentation."""
    return np.asarray(frame_indices(jnp.zeros(1, int), cohort.preprocessing.key_frames, architecture.frames))[0]


@dataclass(frozen=True)
class NetworkFamily:
    """A network that reads the cohort's clips. One that needs more overrides `examples` and `lacks`."""

    task_class: type[Task]

    def task(self, architecture: Architecture, hierarchy: Hierarchy) -> Task:
        return self.task_class.build(architecture, len(hierarchy.labels), len(hierarchy.groups))

    def examples(self, cohort: Cohort, architecture: Architecture) -> Examples:
        """It is asked again for every fold's scores, so keep anything slow in `Cohort.derived`."""
        return examples_of(cohort)

    def first_weights(self, weights: Weights, architecture: Architecture, cohort: Cohort, fold: FoldTask) -> Weights:
        """A chance to fit some of the random first weights to the fold's cases."""
        return weights

    def last_weights(self, weights: Weights, architecture: Architecture, cohort: Cohort, fold: FoldTask) -> Weights:
        """And the best ones, before they are stored."""
        return weights

    def lacks(self, cohort: Cohort, architecture: Architecture) -> str | None:
        return None

    def build(self, experiment: Experiment, init: InitialWeights | None) -> Method:
        return Network(experiment.architecture, experiment.recipe, experiment.execution, init, self)

    def load(self, folder: Path, description: ModelDescription) -> Model:
        task = self.task(description.architecture, description.hierarchy)
        return TrainedNetwork(Classifier(task, load_best(folder, task)), self, description.architecture)


@dataclass(frozen=True)
class TrainedNetwork:
    classifier: Classifier
    family: NetworkFamily
    architecture: Architecture

    def score(self, cohort: Cohort, rows: Int[np.ndarray, "cases"]) -> Scores:
        examples = self.family.examples(cohort, self.architecture)
        parts, times = np.split(rows, range(SCORED_AT_ONCE, len(rows), SCORED_AT_ONCE)), examples.times
        verdicts = [
            self.classifier.verdict(clips, examples.sizes[part], None if times is None else times[part])
            for part, clips in zip(parts, examples.blocks(parts), strict=True)
        ]
        verdict = jax.tree.map(lambda *each: np.concatenate(each), *verdicts)
        labels, groups = jax.tree.map(lambda logits: softmax(logits.astype(np.float64), axis=1), verdict[:2])
        if verdict.frame_scores is None:
            return Scores(labels, groups)
        keys = np.tile(tested_frames(cohort, self.architecture), (len(rows), 1))
        return Scores(labels, groups, Frames(keys, verdict.frame_scores, verdict.selected))


@dataclass(frozen=True)
class Network:
    architecture: Architecture
    recipe: Recipe
    execution: Execution
    init: InitialWeights | None = None
    family: NetworkFamily = NetworkFamily(HiTANTask)

    def fit(self, cohort: Cohort, tasks: Sequence[FoldTask]) -> Iterator[tuple[FoldTask, TrainedNetwork]]:
        hierarchy = cohort.cases.hierarchy
        task = self.family.task(self.architecture, hierarchy)
        training = FoldTraining(task, self.recipe, self.execution, self.family.examples(cohort, self.architecture))
        stored = self._stored(hierarchy)
        pretrained = pretrain(training, tasks) if self.recipe.pretrain_epochs else {}

        def start(fold: FoldTask, weights: Weights) -> Weights:
            if stored:
                weights = {**stored, "params": weights["params"] | stored["params"]}
            if pretrained:
                weights = with_backbone(weights, pretrained[fold.folder])
            return self.family.first_weights(weights, self.architecture, cohort, fold)

        def finish(fold: FoldTask, weights: Weights) -> Weights:
            return self.family.last_weights(weights, fold.vary(self.architecture), cohort, fold)

        for fold, weights in training.run(tasks, start, finish):
            architecture = fold.vary(self.architecture)
            classifier = Classifier(self.family.task(architecture, hierarchy), weights, self.execution)
            yield fold, TrainedNetwork(classifier, self.family, architecture)

    def _stored(self, hierarchy: Hierarchy) -> Weights | None:
        """The weights of `--init`, without a head whose classes are not this cohort's."""
        if self.init is None:
            return None
        source = self.init.description.hierarchy
        weights = load_best(self.init.fold.folder, self.family.task(self.architecture, source))
        for head, level in ("label_head", "labels"), ("group_head", "groups"):
            if getattr(source, level) != getattr(hierarchy, level):
                weights["params"].pop(head, None)
        return weights
