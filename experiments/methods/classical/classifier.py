"""A scaler, a machine and its calibration, all chosen by a cross-validation inside the cases that they are given."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import chex
import numpy as np
from jaxtyping import Float, Int

from experiments.methods.classical.calibration import Calibration, calibrate
from experiments.methods.classical.learner import Features, Labels, Machine, Setting
from experiments.methods.classical.scaling import Scaler
from experiments.methods.interface import Rows

INNER_FOLDS = 5


@dataclass(frozen=True)
class Classifier:
    scaler: Scaler
    machine: Machine
    calibration: Calibration

    def probabilities(self, features: Features) -> Float[np.ndarray, "cases labels"]:
        return np.exp(self.calibration.log_probabilities(self.machine.margins(self.scaler(features))))


def fit_classifier(
    machine: type[Machine],
    settings: Sequence[Setting],
    features: Features,
    views: Int[np.ndarray, "features"],
    labels: Labels,
    patients: Int[np.ndarray, "cases"],
    random: np.random.Generator,
) -> tuple[Classifier, Setting]:
    """Takes the setting whose held-out cases have the lowest calibrated log loss, and refits it on all cases.

    Accuracy would move in steps, and tie between most settings on a small cohort.
    """
    import sklearn
    from threadpoolctl import threadpool_limits

    chex.assert_shape(features, (len(labels), len(views)))
    frequencies = np.bincount(labels) / len(labels)
    margins = np.zeros((len(settings), len(labels), len(frequencies)))
    held_out = np.zeros(len(labels), bool)
    # Hundreds of small problems: threads and checks would cost more than solving them.
    with threadpool_limits(1), sklearn.config_context(assume_finite=True, skip_parameter_validation=True):
        for train, test in inner_splits(labels, patients, random):
            scaler = Scaler.fit(features[train])
            candidates = machine.fit(scaler(features[train]), views, labels[train], settings)
            margins[:, test] = [candidate.margins(scaler(features[test])) for candidate in candidates]
            held_out[test] = True
        calibrations = [calibrate(each[held_out], labels[held_out], frequencies) for each in margins]
        best = int(np.argmin([loss for _, loss in calibrations]))
        scaler = Scaler.fit(features)
        (fitted,) = machine.fit(scaler(features), views, labels, [settings[best]])
    return Classifier(scaler, fitted, calibrations[best][0]), settings[best]


def inner_splits(
    labels: Labels, patients: Int[np.ndarray, "cases"], random: np.random.Generator
) -> Iterator[tuple[Rows, Rows]]:
    """Training and held-out rows, by patient. Patients without whom a label could not be learned are never held out."""
    from experiments.splits.folds import deal

    everyone = np.arange(len(labels))
    for part in deal(everyone, labels, patients, INNER_FOLDS, random):
        needed = np.isin(labels, np.delete(labels, part), invert=True)
        test = part[np.isin(patients[part], patients[needed], invert=True)]
        if len(test):
            yield np.setdiff1d(everyone, test), test
