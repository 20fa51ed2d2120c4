"""Small cohorts and predictions with known truth."""

import csv
from dataclasses import replace

import numpy as np
from scipy.special import softmax

from data_pipeline.cohort import ArrayClips, Cases, Cohort, Hierarchy
from data_pipeline.files import digest
from data_pipeline.settings import Preprocessing
from experiments.cohort_source import CohortSource
from experiments.cross_validation.plan import make_plan
from experiments.cross_validation.run import cross_validate
from experiments.methods.interface import Scores
from experiments.settings.experiment import Experiment
from experiments.statistics.predictions import from_scores
from experiments.stored_model import positive_group

FOUR_TYPES = Hierarchy(("PTC", "PTMC", "adenoma", "goiter"), ("benign", "malignant"), (1, 1, 0, 0))
TWO_LABELS = Hierarchy(("benign", "malignant"), ("benign", "malignant"), (0, 1))
THREE_GROUPS = Hierarchy(("a", "b", "c", "d"), ("x", "y", "z"), (0, 1, 2, 2))


class OneProcess:
    description = "a test's CPU"
    is_writer = True

    def synchronise(self):
        pass


def cases_of(labels, patients=None, hierarchy=FOUR_TYPES, tag=""):
    count = len(labels)
    patients = range(count) if patients is None else patients
    return Cases(
        names=tuple(f"case{tag}-{row}" for row in range(count)),
        patients=tuple(f"Secret Name {patient}" for patient in patients),
        cines=tuple(f"secret-folder/{row}.mp4" for row in range(count)),
        contents=tuple(digest(tag, row) for row in range(count)),
        labels=np.asarray(labels),
        hierarchy=hierarchy,
        simulated=False,
    )


def cohort_of(count=40, hierarchy=FOUR_TYPES, seed=0, size=16, key_frames=24, **changes):
    """Brightness tells the label, and size tells the group, both with noise. Every fifth patient has two cases."""
    random = np.random.default_rng(seed)
    labels = np.arange(count) % len(hierarchy.labels)
    cases = cases_of(labels, np.arange(count) * 5 // 6, hierarchy, tag=str(seed))
    brightness = 60 + 30 * labels + random.normal(0, 12, count)
    clips = (brightness[:, None, None, None] + random.normal(0, 20, (count, key_frames, size, size))).clip(0, 255)
    sizes = 2.5 + 0.4 * np.array(hierarchy.parents)[labels, None] + random.normal(0, 0.3, (count, 2))
    return Cohort(
        cases=replace(cases, **changes),
        clips=ArrayClips(clips.astype(np.uint8)),
        times=np.tile(np.arange(key_frames, dtype=np.float32), (count, 1)),
        sizes=sizes.astype(np.float32),
        size_unit="mm",
        preprocessing=Preprocessing(size=size, key_frames=key_frames),
        fingerprint=digest(count, seed),
    )


def predictions_of(cases, probabilities):
    return from_scores(cases, np.arange(len(cases)), Scores(probabilities), positive_group(cases.hierarchy), fold=0)


def noisy_predictions(cases, random, skill=1.0, shared_noise=0.0):
    """`shared_noise` is the part of the error that a patient's cases have in common."""
    classes = len(cases.hierarchy.labels)
    _, patients = np.unique(cases.patients, return_inverse=True)
    noise = np.sqrt(1 - shared_noise) * random.normal(size=(len(cases), classes))
    noise += np.sqrt(shared_noise) * random.normal(size=(patients.max() + 1, classes))[patients]
    return predictions_of(cases, softmax(skill * np.eye(classes)[cases.labels] + noise, axis=1))


def run_baseline(cohort, out, fold=None, **settings):
    """A whole cross-validation that needs no compiling."""
    plan = make_plan(CohortSource.of(cohort), Experiment(**{"model": "thumbnail", **settings}))
    return cross_validate(plan, out, OneProcess(), fold)


def read_csv(path):
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def snapshot(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
