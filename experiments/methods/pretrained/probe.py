"""`--model probe`: a logistic regression on the mean of a clip's frozen features."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from data_pipeline.cohort import Cohort
from experiments.errors import as_input_errors
from experiments.methods.baselines import Baseline, LinearModel
from experiments.methods.hitan import HITAN
from experiments.methods.interface import Rows
from experiments.methods.pretrained.features import all_features
from experiments.methods.pretrained.head import INVERSE_PENALTY, mean_features
from experiments.settings.experiment import Experiment
from experiments.stored_model import ModelDescription
from hitan_jax.model.frozen import FEATURES
from hitan_jax.runtime import use_compilation_cache
from hitan_jax.settings import Architecture


class ProbeFamily:
    def lacks(self, cohort: Cohort, architecture: Architecture) -> str | None:
        if architecture.encoder == "none":
            return "needs an --encoder"
        return HITAN.lacks(cohort, replace(architecture, use_time=False))

    def build(self, experiment: Experiment, init: object) -> Baseline:
        return _regression(experiment.architecture)

    def load(self, folder: Path, description: ModelDescription) -> LinearModel:
        with as_input_errors():
            use_compilation_cache()
        return _regression(description.architecture).load(folder, description)


def _regression(architecture: Architecture) -> Baseline:
    def features(cohort: Cohort, rows: Rows) -> np.ndarray:
        return mean_features(all_features(HITAN.examples(cohort, replace(architecture, use_time=False)))[rows])

    count = FEATURES[architecture.encoder] * (1 + architecture.use_bmode)
    return Baseline("probe", features, count, INVERSE_PENALTY)


PROBE = ProbeFamily()
