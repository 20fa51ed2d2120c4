import json
from dataclasses import replace
from html import unescape
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from data_pipeline.acquisition import Acquisition
from experiments.cross_validation.remarks import collect_config_warnings
from experiments.errors import Unsupported
from experiments.methods.acquisition import ACQUISITION
from experiments.methods.interface import FoldTask
from experiments.predictor import Predictor
from experiments.settings.experiment import Experiment
from experiments.statistics.diagnostics import (
    compute_rank_z_score,
    detect_acquisition_confound,
    detect_constant_prediction,
)
from experiments.statistics.predictions import concatenate
from tests.experiments.commands import here
from tests.experiments.made_up import TWO_LABELS, cases_of, cohort_of, noisy_predictions, predictions_of, run_baseline

pytestmark = pytest.mark.usefixtures("no_score_pictures")

DEFAULT = Acquisition(60.0, 15.0, 900, 480, 640, 400, 300, 0.1, "h264", 0.0)


def create_cohort(is_affected=None, **changes):
    """Durations are random. `changes` apply to the cases whose label index satisfies `is_affected`."""
    cohort, random = cohort_of(48), np.random.default_rng(0)
    acquisitions = [replace(DEFAULT, duration_s=random.uniform(50, 70)) for _ in range(48)]
    for index in np.flatnonzero(is_affected(cohort.cases.labels)) if changes else ():
        acquisitions[index] = replace(acquisitions[index], **changes)
    return replace(cohort, acquisition=tuple(acquisitions))


def get_codes(outcome):
    return [warning["code"] for warning in outcome.metrics["warnings"]]


def test_stored_acquisition_baseline_matches_sklearn_fitted_without_test_cases(tmp_path):
    cohort, random = cohort_of(40), np.random.default_rng(0)
    spacings = np.where(random.random(40) < 0.3, np.nan, random.uniform(0.05, 0.2, 40) * np.repeat([1, 9], [30, 10]))
    codecs = np.concatenate([random.choice(["h264", "mjpeg"], 30), ["hevc"] * 10])
    acquisitions = [
        replace(DEFAULT, mm_per_pixel=None if np.isnan(spacing) else spacing, codec=str(codec))
        for spacing, codec in zip(spacings, codecs, strict=True)
    ]
    cohort = replace(cohort, acquisition=tuple(acquisitions))
    list(ACQUISITION.fit(cohort, [FoldTask(0, 0, np.arange(24), np.arange(24, 30), tmp_path)]))
    stored = ACQUISITION.load(tmp_path, SimpleNamespace(hierarchy=cohort.cases.hierarchy))

    features = np.column_stack([np.log(spacings), codecs == "h264", codecs == "mjpeg"])
    imputer = SimpleImputer(strategy="median", add_indicator=True)
    pipeline = make_pipeline(imputer, StandardScaler(), LogisticRegression(max_iter=2000))
    expected = pipeline.fit(features[:30], cohort.cases.labels[:30]).predict_proba(features[30:])
    np.testing.assert_allclose(stored.score(cohort, np.arange(30, 40)).labels, expected, atol=1e-3)


@pytest.mark.parametrize(
    "changes",
    [
        {"duration_s": 30.0},
        {"duration_s": None, "frame_rate": None},
        {"frame_rate": 25.0},
        {"frame_width": 800},
        {"mm_per_pixel": 0.07},
        {"codec": "mjpeg"},
        {"overlay_fraction": 0.0005},
    ],
    ids=str,
)
@pytest.mark.parametrize("is_affected", [lambda labels: labels < 2, lambda labels: labels == 3], ids=["group", "label"])
def test_confound_is_detected_for_each_parameter(tmp_path, is_affected, changes):
    cohort, parts = create_cohort(is_affected, **changes), []
    for test_rows in np.split(np.arange(48), 3):
        train_rows = np.setdiff1d(np.arange(48), test_rows)
        ((_, model),) = ACQUISITION.fit(cohort, [FoldTask(0, 0, train_rows, train_rows[:0], tmp_path)])
        parts.append(predictions_of(cohort.cases, model.score(cohort, np.arange(48)).labels).take(test_rows))
    assert [warning.code for warning in detect_acquisition_confound(concatenate(parts))] == ["acquisition_confound"]


def test_confound_warning_reaches_metrics_report_terminal_and_comparison(tmp_path, capsys):
    clean = run_baseline(create_cohort(), tmp_path / "clean", folds=3)
    assert get_codes(clean) == []
    outcome = run_baseline(create_cohort(lambda labels: labels < 2, frame_rate=30.0), tmp_path / "run", folds=3)
    (warning,) = json.loads((tmp_path / "run/metrics.json").read_text("utf-8"))["warnings"]
    assert warning["code"] == "acquisition_confound"
    assert outcome.metrics["baselines"]["acquisition"]["pooled"]["group_auc"] == 1
    assert warning["message"] in outcome.text
    assert warning["message"] in unescape(outcome.report.read_text("utf-8").partition("</header>")[0])
    here("compare", tmp_path / "run", tmp_path / "clean", "--metrics", "accuracy")
    assert f"In run: {warning['message']}" in capsys.readouterr().out


def test_rank_z_score_matches_mann_whitney_for_independent_cases():
    random = np.random.default_rng(0)
    is_positive, indices = random.random(200) < 0.3, np.arange(200)
    scores = (random.normal(size=200) + is_positive).round()
    expected = stats.mannwhitneyu(scores[is_positive], scores[~is_positive], False, "greater", method="asymptotic")
    actual = compute_rank_z_score(is_positive, scores, indices, indices)
    assert actual == pytest.approx(stats.norm.isf(expected.pvalue), rel=0.005)  # scipy's variance has n / (n - 1)


def test_confound_false_alarm_rate_with_correlated_cases_and_repeats():
    random, alarm_count = np.random.default_rng(0), 0
    for _ in range(200):
        cases = cases_of(random.integers(2, size=20).repeat(6), np.arange(20).repeat(6), TWO_LABELS)
        predictions = noisy_predictions(cases, random, skill=0, shared_noise=0.9)
        alarm_count += len(list(detect_acquisition_confound(concatenate([predictions] * 3))))
    assert alarm_count <= 2


@pytest.mark.parametrize(
    ("labels", "predicted", "expected"),
    [
        ([0, 1, 2, 3] * 2, [0, 1, 2, 3, 2, 2, 2, 2], "in 1 of 2 folds: fold 1 (adenoma)"),
        ([0, 1, 2, 3] * 2, [0, 1] * 4, "the group malignant for every test case"),
        ([0, 1, 2, 3] * 2, [3, 2, 1, 0] * 2, None),
        ([0] * 4 + [2] * 4, [0] * 4 + [2] * 4, None),
    ],
)
def test_constant_prediction_is_reported_per_fold(labels, predicted, expected):
    predictions = replace(predictions_of(cases_of(labels), np.eye(4)[predicted]), folds=np.arange(8) // 4)
    warnings = list(detect_constant_prediction(predictions))
    assert [expected in warning.message for warning in warnings] == ([True] if expected else [])


@pytest.mark.parametrize(
    ("size_unit", "changes", "expected"),
    [
        ("px", {"frame_height": 768}, ["mixed_pixel_sizes"]),
        ("px", {"view_width": 600}, ["mixed_pixel_sizes"]),
        ("px", {"view_width": 304}, []),
        ("mm", {"frame_height": 768}, []),
        (None, {"frame_height": 768}, []),
    ],
)
def test_pixel_sizes_from_several_geometries_are_reported(size_unit, changes, expected):
    cohort = replace(create_cohort(lambda labels: np.arange(48) < 5, **changes), size_unit=size_unit)
    assert [warning.code for warning in collect_config_warnings(Experiment(), None, cohort)] == expected


@pytest.mark.parametrize(
    ("preset", "rule", "expected"),
    [
        ("paper", "bolus", ["non_paper_key_frames"]),
        ("paper", "histogram", []),
        (Experiment.preset, "histogram", ["histogram_key_frames"]),
        (Experiment.preset, "bolus", []),
    ],
)
def test_cv_warns_on_key_frame_rule_mismatch(preset, rule, expected):
    cohort = cohort_of(4)
    cohort = replace(cohort, preprocessing=replace(cohort.preprocessing, key_frame_rule=rule))
    assert [warning.code for warning in collect_config_warnings(Experiment(preset=preset), None, cohort)] == expected


def test_run_begun_without_acquisition_baseline_resumes_and_predicts(tmp_path):
    cohort = create_cohort()
    legacy_cohort = replace(cohort, acquisition=None)
    run_baseline(legacy_cohort, tmp_path, fold=1, folds=3)
    outcome = run_baseline(cohort, tmp_path, folds=3)
    assert (list(outcome.metrics["baselines"]), get_codes(outcome)) == (["majority", "size"], ["acquisition_unchecked"])
    assert list(Predictor(tmp_path).score_baselines(cohort)) == ["majority", "size"]
    assert list(Predictor(tmp_path, fold=0).score_baselines(cohort)) == ["majority", "size", "acquisition"]
    assert list(Predictor(tmp_path, fold=0).score_baselines(legacy_cohort)) == ["majority", "size"]


def test_acquisition_model_requires_acquisition_parameters(tmp_path):
    with pytest.raises(Unsupported, match="hitan prepare"):
        run_baseline(cohort_of(), tmp_path, model="acquisition")
    outcome = run_baseline(
        create_cohort(lambda labels: labels < 2, codec="png"), tmp_path, model="acquisition", folds=3
    )
    assert outcome.metrics["pooled"]["group_accuracy"] == 1
    assert "acquisition_confound" in get_codes(outcome)
