"""The network learns the default phantom, on small crops, and learns nothing from shuffled labels."""

import dataclasses
import json
import shutil

import jax
import numpy as np
import pytest

from data_pipeline.npz import open_cohort, save_cohort
from tests.experiments.commands import here, hitan

pytestmark = pytest.mark.usefixtures("no_score_pictures")

CASES = 336
SMALL_RUN = ("--folds", 3, "--epochs", 25, "--frames", 8, "--selected-frames", 3)


@pytest.fixture(scope="module", autouse=True)
def compiled_as_for_users():
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("learning")
    hitan("phantom", "phantom", cwd=folder)
    hitan("prepare", "phantom/manifest.csv", "--npz", "cohort.npz", "--size", 16, "--key-frames", 24, cwd=folder)
    shutil.rmtree(folder / ".hitan-cache")
    return folder


def pooled_scores(cohort, out, *flags):
    here("cv", cohort, "--out", out, *SMALL_RUN, *flags)
    return json.loads((out / "metrics.json").read_text())["pooled"]


def test_it_learns_the_phantom_in_float32_and_as_well_in_bfloat16(folder):
    labels = open_cohort(folder / "cohort.npz").cases.labels
    majority = np.bincount(labels).max() / CASES
    exact, rounded = (
        pooled_scores(folder / "cohort.npz", folder / precision, "--precision", precision)
        for precision in ("float32", "bfloat16")
    )
    assert min(exact["accuracy"], rounded["accuracy"]) > majority + 0.2
    size_alone = json.loads((folder / "float32/metrics.json").read_text())["baselines"]["size"]["pooled"]
    assert exact["group_auc"] > size_alone["group_auc"] + 0.1  # or it could have learned nothing from the clips
    assert rounded["accuracy"] > exact["accuracy"] - 2 * np.sqrt(0.25 / CASES)
    assert rounded["group_auc"] > exact["group_auc"] - 0.05


def test_shuffled_labels_score_at_chance(folder):
    cohort = open_cohort(folder / "cohort.npz")
    cases = dataclasses.replace(cohort.cases, labels=np.random.default_rng(0).permutation(cohort.cases.labels))
    save_cohort(dataclasses.replace(cohort, cases=cases), folder / "shuffled.npz")
    scores = pooled_scores(folder / "shuffled.npz", folder / "shuffled")
    assert abs(scores["accuracy"] - 0.25) < 3 * np.sqrt(0.25 * 0.75 / CASES)
    assert abs(scores["group_auc"] - 0.5) < 3 * np.sqrt(1 / (3 * CASES))
