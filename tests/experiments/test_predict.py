import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import accuracy_score, roc_auc_score

from data_pipeline.cohort import UNLABELLED, Hierarchy
from data_pipeline.errors import InputError
from data_pipeline.npz import open_cohort, save_cohort
from experiments.predictor import Predictor
from experiments.report.predict_report import publish_prediction
from experiments.storage.output_folder import OutputFolder
from experiments.stored_model import finish_fold, open_model
from tests.experiments.commands import here, hitan, refusal
from tests.experiments.made_up import TWO_LABELS, cohort_of, read_csv, run_baseline, snapshot


@pytest.fixture
def no_figures(monkeypatch):
    """Drawing them is most of the time of a small `predict`."""
    monkeypatch.setattr("experiments.report.figures.score_pictures", lambda *arguments: [])


def numbers(rows):
    return np.array([[float(row[name]) for name in row if name.startswith(("p_", "coarse_"))] for row in rows])


def test_one_fold_repeats_its_cross_validation_and_scores_only_what_it_has_not_met(tiny, tmp_path):
    cache = ("--cache", tiny / ".hitan-cache")
    here("predict", tiny / "run", tiny / "phantom" / "manifest.csv", "--fold", 1, "--out", tmp_path, *cache)
    unseen = [row for row in read_csv(tmp_path / "predictions.csv") if row["seen_in_training"] == "no"]
    tested = [row for row in read_csv(tiny / "run" / "predictions.csv") if row["fold"] == "1"]
    assert [row["case"] for row in unseen] == [row["case"] for row in tested]
    np.testing.assert_allclose(numbers(unseen), numbers(tested), atol=1e-5)

    ours, theirs = (json.loads((folder / "metrics.json").read_text()) for folder in (tmp_path, tiny / "run"))
    for own, of_run in [(ours, theirs), *zip(ours["baselines"].values(), theirs["baselines"].values(), strict=True)]:
        assert own["pooled"] | {"fold": 1} == pytest.approx(of_run["folds"][1], abs=1e-5)


def test_a_moved_run_scores_a_renamed_cine_from_an_empty_cache_without_tensorflow(tiny, tmp_path):
    shutil.copytree(tiny / "run", tmp_path / "moved", ignore=shutil.ignore_patterns("predictions.csv", "last-*"))
    row = read_csv(tiny / "phantom" / "manifest.csv")[0]
    shutil.copy(tiny / "phantom" / row["cine"], tmp_path / "Jane Doe.mp4")
    flags = (
        "--mask",
        tiny / "phantom" / row["mask"],
        "--mask-frame",
        row["mask_frame"],
        "--mm-per-pixel",
        row["mm_per_pixel"],
    )
    unused = ("tensorflow", "matplotlib", "sklearn")
    done = hitan("predict", "moved", "Jane Doe.mp4", *flags, "--out", "scored", cwd=tmp_path, without=unused)

    (scored,) = read_csv(tmp_path / "scored" / "predictions.csv")
    cohort = open_cohort(tiny / "cohort.npz")
    by_fold = [numbers(Predictor(tiny / "run", fold).score(cohort).rows())[0] for fold in range(3)]
    np.testing.assert_allclose(numbers([scored])[0], np.mean(by_fold, axis=0), atol=1e-5)
    assert (scored["seen_in_training"], scored["label"], scored["fold"]) == ("cine", "", "")
    assert "Simulated data" in done.stdout
    assert [path.name for path, content in snapshot(tmp_path / "scored").items() if b"Jane" in content] == [
        "predictions.csv"
    ]
    assert not (tmp_path / "scored" / "metrics.json").exists()


def test_the_python_api_takes_a_cine_and_says_what_it_lacks(tiny):
    row, predictor = (
        read_csv(tiny / "phantom" / "manifest.csv")[0],
        Predictor(str(tiny / "run"), 0, tiny / ".hitan-cache"),
    )
    cine, mask = (str(tiny / "phantom" / row[column]) for column in ("cine", "mask"))
    result = predictor.predict(
        cine, mask=mask, mask_frame=int(row["mask_frame"]), mm_per_pixel=float(row["mm_per_pixel"])
    )
    np.testing.assert_allclose(
        numbers(result.rows()), numbers(predictor.predict(tiny / "cohort.npz").rows()[:1]), atol=1e-5
    )
    with pytest.raises(InputError, match="roi must be"):
        Predictor(tiny / "run", roi="given")
    with pytest.raises(InputError, match="--mask"):
        predictor.predict(cine)
    with pytest.raises(InputError, match="--mm-per-pixel"):
        predictor.predict(cine, mask=mask)


def test_a_model_of_the_phantom_says_so_on_real_cases(tmp_path, capsys, no_score_pictures, no_figures):
    predict(
        run_baseline(cohort_of(simulated=True), tmp_path / "run", folds=3).report.parent, cohort_of(seed=1), tmp_path
    )
    for shown in (capsys.readouterr().out, (tmp_path / "scored" / "report.html").read_text("utf-8")):
        assert "trained on simulated data" in shown


def test_a_model_of_whole_views_refuses_a_mask(tiny, tmp_path, no_score_pictures):
    run_baseline(replace(cohort_of(), size_unit=None), tmp_path, folds=3)
    with pytest.raises(InputError, match="trained on whole views"):
        Predictor(tmp_path).predict(tiny / "phantom" / "manifest.csv")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return run_baseline(cohort_of(), tmp_path_factory.mktemp("model"), folds=3).report.parent


def predict(model, cohort, folder):
    save_cohort(cohort, folder / "external.npz")
    here("predict", model, folder / "external.npz", "--out", folder / "scored")
    return read_csv(folder / "scored" / "predictions.csv"), json.loads((folder / "scored" / "metrics.json").read_text())


def test_metrics_leave_out_known_cines_their_patients_and_unlabelled_cases(model, tmp_path, no_figures):
    external = cohort_of(seed=1).cases
    contents = (cohort_of().cases.contents[7], *external.contents[1:])
    labels = np.where(np.arange(40) == 5, UNLABELLED, external.labels)
    rows, metrics = predict(model, cohort_of(seed=1, contents=contents, labels=labels), tmp_path)
    assert [row["seen_in_training"] for row in rows] == ["cine", "patient", *["no"] * 38]
    tested = rows[2:5] + rows[6:]
    assert metrics["cases"] == 37
    assert metrics["pooled"]["accuracy"] == accuracy_score(
        *zip(*((row["label"], row["predicted"]) for row in tested), strict=True)
    )


def test_labels_are_matched_by_name_when_the_input_has_only_some(model, tmp_path):
    full = cohort_of(seed=1)
    hierarchy = Hierarchy(("PTMC", "goiter"), ("benign", "malignant"), (1, 0))
    rows, metrics = predict(model, cohort_of(seed=1, labels=full.cases.labels // 2, hierarchy=hierarchy), tmp_path)
    assert [(row["label"], row["group"]) for row in rows[1:3]] == [("PTMC", "malignant"), ("goiter", "benign")]
    assert metrics["pooled"]["sensitivity_PTC"] is None


def test_an_input_labelled_only_by_group_gets_the_group_metrics(model, tmp_path):
    full = cohort_of(seed=1)
    cases = replace(full.cases, hierarchy=TWO_LABELS, labels=(full.cases.labels < 2).astype(int))
    rows, metrics = predict(model, replace(full, cases=cases), tmp_path)
    auc = roc_auc_score(cases.labels, [float(row["p_group_malignant"]) for row in rows])
    assert (metrics["pooled"]["accuracy"], metrics["pooled"]["group_auc"]) == (None, pytest.approx(auc))


def test_a_single_labelled_case_still_gets_a_report(model, tmp_path):
    (row,), metrics = predict(model, cohort_of(1, seed=1), tmp_path)
    assert metrics["pooled"]["accuracy"] == (row["predicted"] == "PTC")
    assert metrics["pooled"]["group_auc"] is metrics["intervals"]["group_auc"] is None


@pytest.mark.parametrize(
    ("cohort", "message"),
    [
        (cohort_of(hierarchy=Hierarchy(("0", "1"), ("0", "1"), (0, 1))), "has the label 0"),
        (cohort_of(hierarchy=Hierarchy(("PTC",), ("benign",), (0,))), "has PTC in the group benign"),
        (cohort_of(size=8), "prepared with size 8"),
        (replace(cohort_of(), size_unit="px"), "measured in px"),
    ],
)
def test_an_input_that_does_not_fit_the_model_is_refused(model, tmp_path, capsys, cohort, message):
    save_cohort(cohort, tmp_path / "other.npz")
    assert message in refusal(capsys, "predict", model, tmp_path / "other.npz", "--out", tmp_path / "scored")
    assert not (tmp_path / "scored").exists()


def test_earlier_results_are_never_overwritten_by_others(model, tmp_path, capsys, no_figures):
    assert predict(model, cohort_of(seed=1), tmp_path) == predict(model, cohort_of(seed=1), tmp_path)
    save_cohort(cohort_of(seed=2), tmp_path / "other.npz")
    for out, message in ((tmp_path / "scored", "cines: not the same"), (model, "holds")):
        before = snapshot(out)
        assert message in refusal(capsys, "predict", model, tmp_path / "other.npz", "--out", out)
        assert snapshot(out) == before


def publish(model, cohort, folder):
    """The text that `predict` prints, for cases that an `.npz` could not hold."""
    predictor, output = Predictor(model), OutputFolder(folder, "prediction")
    settings = {"folds": [fold.index for fold in predictor.folds]}
    output.claim({"model": predictor.description.to_record(), "settings": settings, "data": {"simulated": False}})
    return publish_prediction(output, predictor.model, predictor.score(cohort), {}).text


def test_scores_that_may_be_too_good_or_too_certain_say_so(model, tmp_path, no_figures):
    cohort = cohort_of(12, seed=1, patients=tuple("aabcdefghijk"))
    assert publish(model, cohort, tmp_path / "sound").splitlines()[-2].startswith("Thumbnail")

    foreign = shutil.copytree(model, tmp_path / "foreign")
    for fold in open_model(foreign).folds:
        finish_fold(fold.folder, learned_from=[])
    text = publish(foreign, cohort_of(12, seed=1, patients=cohort.cases.names), tmp_path / "doubtful")
    assert "does not record which cases it learned from" in text
    assert "intervals take each case for a patient" in text


def test_the_terminal_shows_one_case_in_full_and_several_in_brief_within_80_columns(model, tmp_path, no_figures):
    one = publish(model, cohort_of(1, seed=1, patients=("a",)), tmp_path / "one").splitlines()[1:11]
    (row,) = read_csv(tmp_path / "one" / "predictions.csv")
    shown = dict(line.rsplit(maxsplit=1) for line in one)
    assert (shown["Case"], shown["Predicted"]) == (row["case"], row["predicted"])
    assert [shown["p(goiter)"], shown["p(malignant)"]] == [
        f"{float(row[p]):.3f}" for p in ("p_goiter", "p_group_malignant")
    ]

    several = publish(model, cohort_of(3, seed=1, patients=tuple("abc")), tmp_path / "several").splitlines()[1:5]
    for line, row in zip(several[1:], read_csv(tmp_path / "several" / "predictions.csv"), strict=True):
        numbers = [f"{float(row[name]):.3f}" for name in (f"p_{row['predicted']}", "p_group_malignant")]
        assert line.split() == [row["case"], row["label"], row["predicted"], *numbers]
    assert max(map(len, one + several)) <= 80


def test_a_file_name_in_another_encoding_does_not_cost_the_results(model, tmp_path):
    publish(model, cohort_of(1, seed=1, cines=("caf\udce9.mp4",), labels=np.array([UNLABELLED])), tmp_path)
    assert read_csv(tmp_path / "predictions.csv")[0]["cine"] == "caf\\udce9.mp4"
