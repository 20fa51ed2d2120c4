import json
import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics as reference

from data_pipeline.cohort import UNLABELLED, Hierarchy
from experiments.statistics.calibration import reliability
from experiments.statistics.metrics import metrics_of, weighted_metrics
from experiments.statistics.summary import summarise_folds
from tests.experiments.made_up import FOUR_TYPES, THREE_GROUPS, TWO_LABELS, cases_of, noisy_predictions, predictions_of


def by_scikit_learn(predictions):
    truth, called, labels = predictions.labels, predictions.predicted, predictions.hierarchy.labels
    recalls = reference.recall_score(truth, called, labels=range(len(labels)), average=None, zero_division=np.nan)
    expected = {
        "accuracy": reference.accuracy_score(truth, called),
        "macro_precision": reference.precision_score(truth, called, average="macro", zero_division=0),
        "macro_recall": reference.recall_score(truth, called, average="macro", zero_division=np.nan),
        "macro_f1": reference.f1_score(truth, called, average="macro"),
        "brier": reference.brier_score_loss(truth, predictions.probabilities, labels=range(len(labels))),
        **{f"sensitivity_{label}": recall for label, recall in zip(labels, recalls, strict=True)},
    }
    truth, called = predictions.groups == 1, predictions.predicted_groups == 1
    scores = predictions.group_probabilities[:, 1]
    return expected | {
        "group_auc": reference.roc_auc_score(truth, scores) if 0 < truth.sum() < len(truth) else np.nan,
        "group_accuracy": reference.accuracy_score(truth, called),
        "group_sensitivity": reference.recall_score(truth, called, zero_division=np.nan),
        "group_specificity": reference.recall_score(~truth, ~called, zero_division=np.nan),
        "group_ppv": reference.precision_score(truth, called, zero_division=np.nan),
        "group_npv": reference.precision_score(~truth, ~called, zero_division=np.nan),
        "group_f1": reference.f1_score(truth, called, zero_division=np.nan),
        "group_brier": reference.brier_score_loss(truth, scores, pos_label=True),
    }


@settings(max_examples=80, deadline=None, derandomize=True, database=None)
@given(st.sampled_from([FOUR_TYPES, TWO_LABELS]), st.integers(1, 30), st.integers(0, 10_000))
def test_metrics_equal_scikit_learns_with_ties_and_missing_labels(hierarchy, count, seed):
    random, classes = np.random.default_rng(seed), len(hierarchy.labels)
    cases = cases_of(random.integers(classes, size=count), hierarchy=hierarchy)
    predictions = predictions_of(cases, random.integers(1, 4, (count, classes)))
    assert metrics_of(predictions) == pytest.approx(by_scikit_learn(predictions), abs=1e-12, nan_ok=True)


def test_a_weight_counts_a_case_that_many_times():
    random = np.random.default_rng(0)
    predictions = noisy_predictions(cases_of(np.arange(30) % 4), random)
    weights = random.integers(4, size=(5, 30))
    values = weighted_metrics(predictions, weights)
    for draw, counts in enumerate(weights):
        expected = by_scikit_learn(predictions.take(np.repeat(np.arange(30), counts)))
        assert {name: value[draw] for name, value in values.items()} == pytest.approx(expected, abs=1e-12)


def test_three_groups_are_each_scored_against_the_rest():
    predictions = noisy_predictions(cases_of(np.arange(60) % 4, hierarchy=THREE_GROUPS), np.random.default_rng(0))
    truth, values = predictions.groups, metrics_of(predictions)
    assert values["group_auc"] == pytest.approx(
        reference.roc_auc_score(truth, predictions.group_probabilities, multi_class="ovr")
    )
    assert values["group_sensitivity"] == pytest.approx(
        reference.recall_score(truth, predictions.predicted_groups, average="macro")
    )


def test_the_positive_group_decides_which_is_the_sensitivity():
    predictions = noisy_predictions(cases_of(np.arange(41) % 4), np.random.default_rng(0))
    usual, turned = metrics_of(predictions), metrics_of(replace(predictions, positive="benign"))
    assert turned["group_sensitivity"] == usual["group_specificity"] != usual["group_sensitivity"]
    assert turned["group_auc"] == pytest.approx(usual["group_auc"])


def test_a_single_group_has_no_group_metrics():
    cases = cases_of([0, 1, 0, 1], hierarchy=Hierarchy(("a", "b"), ("all",), (0, 0)))
    values = metrics_of(noisy_predictions(cases, np.random.default_rng(0)))
    assert [name for name, value in values.items() if math.isnan(value)] == [name for name in values if "group" in name]


def test_a_case_known_only_by_its_group_counts_only_there():
    full = noisy_predictions(cases_of(np.arange(40) % 4), np.random.default_rng(0))
    values = metrics_of(replace(full, labels=np.where(np.arange(40) < 25, full.labels, UNLABELLED)))
    of_groups, of_labels = by_scikit_learn(full), by_scikit_learn(full.take(np.arange(25)))
    assert values == pytest.approx({name: (of_groups if "group" in name else of_labels)[name] for name in values})


def test_undefined_values_are_null_and_stay_out_of_the_mean():
    said = np.array([0.1, 0.9, 0.2, 0.3, 0.6, 0.4, 0.8, 0.7, 0.5])
    predictions = predictions_of(cases_of([0, 1, 0, 0, 0, 1, 1, 0, 0], hierarchy=TWO_LABELS), np.c_[1 - said, said])
    summary = json.loads(json.dumps(summarise_folds(replace(predictions, folds=np.array([0, 0, 1, 1, 2, 2, 2, 2, 1])))))
    assert [fold["group_auc"] for fold in summary["folds"]] == [1.0, None, 0.5]
    assert summary["mean"]["group_auc"] == 0.75
    assert summary["std"]["group_auc"] == pytest.approx(np.std([1.0, 0.5], ddof=1))
    assert summary["intervals"]["macro_f1"] is None  # nine patients


def test_levels_disagree_where_the_label_is_outside_the_likelier_group():
    probabilities = np.array([[0.4, 0.0, 0.3, 0.3], [0.7, 0.1, 0.1, 0.1], [0.7, 0.1, 0.1, 0.1]])
    predictions = predictions_of(cases_of([0, 0, 0]), probabilities)
    assert predictions.levels_disagree().tolist() == [True, False, False]
    assert replace(predictions, coarse=np.array([[0, 1], [0, 1], [1, 0]])).levels_disagree().tolist() == [
        True,
        False,
        True,
    ]


def test_reliability_recovers_a_known_miscalibration():
    random = np.random.default_rng(0)
    said = random.uniform(size=50_000)
    predicted, observed = reliability(said, random.uniform(size=said.shape) < said / 2, len(said))
    np.testing.assert_allclose(predicted, np.linspace(0.05, 0.95, 10), atol=0.01)
    np.testing.assert_allclose(observed, predicted / 2, atol=0.02)
