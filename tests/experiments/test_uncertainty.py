from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import roc_auc_score

from experiments.statistics.binomial import count_proportions
from experiments.statistics.bootstrap import DRAWS, expanded_tail, intervals_of
from experiments.statistics.metrics import metrics_of
from experiments.statistics.paired import holm, paired_differences
from experiments.statistics.predictions import concatenate, number_patients
from tests.experiments.made_up import FOUR_TYPES, THREE_GROUPS, TWO_LABELS, cases_of, noisy_predictions, predictions_of

NAMES = ["accuracy", "group_auc"]


def clustered_cases(random, patients=32, each=5):
    """Patients whose cases share a label, as in a cohort with several cines of each."""
    return cases_of(
        np.repeat(random.integers(2, size=patients), each), np.repeat(np.arange(patients), each), TWO_LABELS
    )


def true_scores(skill):
    """A case's logit for its own label leads by N(skill, 2)."""
    return {"accuracy": stats.norm.cdf(skill / np.sqrt(2)), "group_auc": stats.norm.cdf(skill)}


def test_on_the_same_resamples_of_patients_an_interval_equals_scipys():
    random = np.random.default_rng(0)
    predictions = noisy_predictions(clustered_cases(random, 40, 3), random, skill=2.5, shared_noise=0.7)
    errors = np.square(predictions.probabilities[:, 1] - predictions.labels).reshape(40, 3).mean(axis=1)
    means = np.random.default_rng(0).multinomial(40, np.full(40, 1 / 40), DRAWS) @ errors / 40
    expected = stats.bootstrap(
        (errors,),
        np.mean,
        method="BCa",
        confidence_level=1 - 2 * expanded_tail(40),
        n_resamples=0,
        bootstrap_result=SimpleNamespace(bootstrap_distribution=means),
    )
    assert intervals_of(predictions)["brier"] == pytest.approx(tuple(expected.confidence_interval), rel=1e-9)


def test_the_expansion_matches_students_t_and_fades_in_large_samples():
    assert stats.norm.ppf(expanded_tail(10)) == pytest.approx(-2.262157 * np.sqrt(10 / 9))
    assert expanded_tail(100_000) == pytest.approx(0.025, abs=1e-4)


def test_scoring_every_case_again_does_not_narrow_an_interval():
    random = np.random.default_rng(0)
    once = noisy_predictions(clustered_cases(random), random)
    thrice = intervals_of(concatenate([once] * 3))
    for name, interval in intervals_of(once).items():
        assert thrice[name] == pytest.approx(interval)


@pytest.mark.parametrize(("correct_count", "patient_count"), [(14, 14), (4, 5), (0, 3), (29, 30), (1, 1)])
@pytest.mark.parametrize(("cases_per_patient", "repeat_count"), [(1, 1), (3, 1), (2, 4)])
def test_extreme_proportion_gets_exact_binomial_interval(correct_count, patient_count, cases_per_patient, repeat_count):
    patients = np.arange(patient_count + 40).repeat(cases_per_patient)
    labels = (patients < patient_count).astype(int)
    predictions = predictions_of(cases_of(labels, patients, TWO_LABELS), np.eye(2)[1 * (patients < correct_count)])
    intervals = intervals_of(concatenate([predictions] * repeat_count), draws=200)
    error_count = patient_count - correct_count
    expected_counts = {
        "group_sensitivity": (correct_count, patient_count),
        "sensitivity_malignant": (correct_count, patient_count),
        "group_specificity": (40, 40),
        "group_npv": (40, 40 + error_count),
        "accuracy": (40 + correct_count, 40 + patient_count),
    }
    for name, counts in expected_counts.items():
        assert intervals[name] == pytest.approx(tuple(stats.binomtest(*counts).proportion_ci())), name
    assert (intervals["group_ppv"] is None) == (correct_count == 0)


@pytest.mark.parametrize("hierarchy", [TWO_LABELS, FOUR_TYPES, THREE_GROUPS])
def test_proportion_counts_match_metrics(hierarchy):
    random = np.random.default_rng(0)
    cases = cases_of(random.integers(-1, len(hierarchy.labels), size=50), random.integers(20, size=50), hierarchy)
    predictions = noisy_predictions(cases, random)
    proportions = count_proportions(predictions, number_patients(cases.patients))
    assert len(proportions) == len(hierarchy.labels) + (6 if len(hierarchy.groups) == 2 else 2)
    for name, proportion in proportions.items():
        assert proportion.success_count / sum(proportion) == pytest.approx(metrics_of(predictions)[name]), name


def test_binomial_interval_covers_with_unequal_correlated_clusters():
    random, covered = np.random.default_rng(0), []
    for _ in range(300):
        patients = np.arange(8).repeat(random.geometric(0.3, 8))
        is_correct = (random.random(8) < 0.9)[patients]
        predictions = predictions_of(cases_of(np.ones_like(patients), patients, TWO_LABELS), np.eye(2)[1 * is_correct])
        low, high = count_proportions(predictions, patients)["accuracy"].compute_interval(0.025)
        covered.append(low <= 0.9 <= high)
    assert np.mean(covered) >= 0.95


def simulate(trials, patients, each, skills, draws=500, seed=0):
    """How often intervals hold the truth, for a score and for a difference, and how often p is at most 0.05."""
    random, outcomes = np.random.default_rng(seed), []
    truth, rival = (true_scores(skill) for skill in skills)
    for _ in range(trials):
        cases = clustered_cases(random, patients, each)
        first, second = (noisy_predictions(cases, random, skill, shared_noise=0.6) for skill in skills)
        intervals, differences = intervals_of(first, draws), paired_differences(first, second, NAMES, draws, 99)
        outcomes.append(
            [
                [intervals[name][0] <= truth[name] <= intervals[name][1] for name in NAMES],
                [
                    differences[name].interval[0] <= truth[name] - rival[name] <= differences[name].interval[1]
                    for name in NAMES
                ],
                [differences[name].p <= 0.05 for name in NAMES],
            ]
        )
    return np.mean(outcomes, axis=0)


def test_intervals_cover_and_p_values_hold_their_level_when_a_patients_cases_are_alike():
    # 300 trials put three standard errors at 0.038.
    covered, difference_covered, rejected = simulate(300, 32, 4, (0.8, 0.8))
    np.testing.assert_allclose([covered, difference_covered, 1 - rejected], 0.95, atol=0.038)


def test_a_real_difference_is_found_with_the_right_sign():
    random = np.random.default_rng(0)
    cases = clustered_cases(random, 150, 2)
    better, worse = noisy_predictions(cases, random, 1.5), noisy_predictions(cases, random, 0.5)
    for name, found in paired_differences(better, worse, NAMES, permutations=999).items():
        assert 0 < found.interval[0] < true_scores(1.5)[name] - true_scores(0.5)[name] < found.interval[1]
        assert found.p == 1 / 1000


@pytest.mark.parametrize(("wins", "losses"), [(4, 0), (9, 3), (5, 5)])
def test_with_one_case_a_patient_the_accuracy_test_is_mcnemars_exact_one(wins, losses):
    cases, rows = cases_of([0, 1] * 20, hierarchy=TWO_LABELS), np.arange(40)
    first, second = (
        predictions_of(cases, np.eye(2)[cases.labels ^ wrong]) for wrong in (rows < losses, rows >= 40 - wins)
    )
    found = paired_differences(first, second, ["accuracy"])["accuracy"]
    assert found.value == pytest.approx((wins - losses) / 40)
    assert found.p == pytest.approx(stats.binomtest(wins, wins + losses).pvalue, abs=0.011)


def test_the_auc_test_equals_scipys_exact_permutation_of_ranks():
    random = np.random.default_rng(3)
    cases = cases_of(np.arange(18) % 2, np.arange(18) // 2, TWO_LABELS)
    first, second = noisy_predictions(cases, random, 1.5), noisy_predictions(cases, random, 0.3)
    ranks = np.concatenate([stats.rankdata(each.probabilities[:, 1]).reshape(9, 2) for each in (first, second)])

    def gap(ours, theirs):
        return roc_auc_score(cases.labels, ranks[ours].ravel()) - roc_auc_score(cases.labels, ranks[theirs].ravel())

    expected = stats.permutation_test((np.arange(9), np.arange(9, 18)), gap, permutation_type="samples")
    assert paired_differences(first, second, NAMES)["group_auc"].p == pytest.approx(expected.pvalue, abs=0.015)


@pytest.mark.parametrize("name", ["brier", "group_brier"])
def test_the_brier_tests_equal_scipys_exact_permutation_of_each_cases_error(name):
    random = np.random.default_rng(0)
    cases = cases_of(np.arange(12) % 2, hierarchy=TWO_LABELS)
    first = noisy_predictions(cases, random)
    second = predictions_of(cases, first.probabilities**4)
    errors = [np.square(each.probabilities[:, 1] - cases.labels) for each in (first, second)]
    expected = stats.permutation_test((errors[0] - errors[1],), np.mean, permutation_type="samples")
    assert paired_differences(first, second, [name])[name].p == pytest.approx(expected.pvalue, abs=0.015)


def test_neither_a_rescaling_nor_repeats_make_a_method_differ_from_itself():
    random = np.random.default_rng(0)
    cases = clustered_cases(random)
    once = noisy_predictions(cases, random)
    sharper = predictions_of(cases, once.probabilities**3)
    for found in paired_differences(concatenate([sharper] * 3), once, NAMES, permutations=199).values():
        assert (found.value, found.p) == pytest.approx((0, 1), abs=1e-12)


def test_holms_correction_on_a_worked_example_that_skips_an_undefined_test():
    np.testing.assert_allclose(
        holm(np.array([0.01, 0.04, np.nan, 0.03, 0.005, 0.9])), [0.04, 0.09, np.nan, 0.09, 0.025, 0.9]
    )


def test_leaving_out_groups_of_patients_gives_the_intervals_of_leaving_out_each(monkeypatch):
    cases = cases_of(np.arange(1500) % 100 // 99, None, TWO_LABELS)  # a rare label, at regular places, for its skew
    predictions = noisy_predictions(cases, np.random.default_rng(0), skill=2)
    grouped = intervals_of(predictions)
    monkeypatch.setattr("experiments.statistics.bootstrap.JACKKNIFE_GROUPS", 1500)
    for name, (low, high) in intervals_of(predictions).items():
        assert grouped[name] == pytest.approx((low, high), abs=0.03 * (high - low))
