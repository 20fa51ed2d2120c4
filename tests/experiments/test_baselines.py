from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from experiments.methods.baselines import thumbnails
from experiments.methods.interface import FoldTask
from experiments.registry import METHODS
from tests.experiments.made_up import FOUR_TYPES, TWO_LABELS, cohort_of

TEST = np.arange(31, 40)


def fit(name, cohort, folder):
    ((_, model),) = METHODS[name].family.fit(cohort, [FoldTask(0, 0, np.arange(25), np.arange(25, 31), folder)])
    return model


@pytest.mark.parametrize("hierarchy", [FOUR_TYPES, TWO_LABELS])
@pytest.mark.parametrize(("name", "inverse_penalty"), [("size", 1.0), ("thumbnail", 0.01)])
def test_a_stored_baseline_equals_a_scikit_learn_pipeline_that_never_saw_the_test_cases(
    tmp_path, hierarchy, name, inverse_penalty
):
    cohort = cohort_of(hierarchy=hierarchy)
    features = cohort.sizes.astype(float) if name == "size" else cohort.clips.array.mean(axis=1).reshape(40, -1)
    pipeline = make_pipeline(StandardScaler(), LogisticRegression(C=inverse_penalty, max_iter=2000))
    expected = pipeline.fit(features[:31], cohort.cases.labels[:31]).predict_proba(features[TEST])
    fit(name, cohort, tmp_path)
    stored = METHODS[name].family.load(tmp_path, SimpleNamespace(hierarchy=hierarchy))
    np.testing.assert_allclose(stored.score(cohort, TEST).labels, expected, atol=1e-8)


@pytest.mark.parametrize("name", ["majority", "size"])
def test_with_nothing_to_go_on_every_case_gets_the_labels_frequencies(tmp_path, name):
    cohort = replace(cohort_of(), sizes=np.zeros((40, 2), np.float32), size_unit=None)
    np.testing.assert_allclose(
        fit(name, cohort, tmp_path).score(cohort, TEST).labels, np.tile([8, 8, 8, 7], (9, 1)) / 31
    )


@pytest.mark.parametrize("size", [8, 16, 23, 64])
def test_a_thumbnail_averages_areas_at_any_size(size):
    clips = np.random.default_rng(size).integers(256, size=(2, 3, size, size), dtype=np.uint8)
    enlarged = clips.mean(axis=1).repeat(16, axis=1).repeat(16, axis=2)
    expected = enlarged.reshape(2, 16, size, 16, size).mean(axis=(2, 4)).reshape(2, 256) / 255
    np.testing.assert_allclose(thumbnails(clips), expected, atol=1e-12)
