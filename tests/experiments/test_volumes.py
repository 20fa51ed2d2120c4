"""C3D, R(2+1)D and the reconstructed DWFN as methods, and DWFN's inputs and protocol."""

import dataclasses
import json

import cv2
import numpy as np
import pytest
from scipy import ndimage
from sklearn import metrics

from data_pipeline.clips.crop import crop_cohort
from data_pipeline.cohort import ArrayClips
from data_pipeline.errors import InputError
from data_pipeline.manifest.loading import read_manifest
from data_pipeline.npz import save_cohort
from data_pipeline.perfusion.watershed import runoff
from data_pipeline.settings import Preprocessing
from experiments.methods.dwfn import DWFN, watershed_pictures
from experiments.splits.dwfn_protocol import three_splits
from experiments.splits.folds import make_splits
from experiments.splits.own import find_leaks
from hitan_jax.networks.dwfn import LEVELS_PER_PIXEL, NO_FLOW
from hitan_jax.settings import Architecture
from tests.experiments.commands import TINY_CLIPS, here, refusal
from tests.experiments.made_up import TWO_LABELS, cases_of, cohort_of, read_csv, run_baseline

pytestmark = pytest.mark.usefixtures("no_score_pictures")

CONTRAST_ALONE = ("--no-use-bmode", "--no-use-watershed")
SMALL = ("--folds", 3, "--epochs", 4, "--frames", 4, "--width", 16, "--batch-size", 4)


@pytest.mark.parametrize("model", [("c3d",), ("r2plus1d",), ("dwfn", *CONTRAST_ALONE)], ids=lambda flags: flags[0])
def test_each_tells_filling_from_fading_with_its_own_optimiser(model, tmp_path):
    """The two labels have the same frames in opposite orders, so nothing but time can tell them apart."""
    cohort, random = cohort_of(90, TWO_LABELS, key_frames=4), np.random.default_rng(0)
    levels = np.array([[40, 90, 140, 190], [190, 140, 90, 40]])[cohort.cases.labels] + random.normal(0, 15, (90, 1))
    clips = (levels[..., None, None] + random.normal(0, 15, (90, 4, 16, 16))).clip(0, 255).astype(np.uint8)
    cohort = dataclasses.replace(cohort, clips=ArrayClips(clips), sizes=np.ones((90, 2), np.float32))
    save_cohort(cohort, tmp_path / "cohort.npz")
    flags = "--folds", 3, "--fold", 0, "--epochs", 12, "--frames", 4
    here("cv", tmp_path / "cohort.npz", "--out", tmp_path / "run", "--model", *model, *flags)
    assert json.loads((tmp_path / "run/metrics.json").read_text())["pooled"]["accuracy"] > 0.9


def test_predict_repeats_dwfns_test_scores(tiny, tmp_path):
    manifest, cache = tiny / "phantom/manifest.csv", ("--cache", tiny / ".hitan-cache")
    here("cv", manifest, "--out", tmp_path / "run", "--model", "dwfn", "--fold", 0, *TINY_CLIPS, *SMALL, *cache)
    here("predict", tmp_path / "run", manifest, "--out", tmp_path / "scores", *cache)
    again = {row["case"]: row for row in read_csv(tmp_path / "scores/predictions.csv")}
    tested = read_csv(tmp_path / "run/predictions.csv")
    scores = np.array([[row["p_group_malignant"], again[row["case"]]["p_group_malignant"]] for row in tested], float)
    np.testing.assert_allclose(*scores.T, atol=1e-5)
    assert np.ptp(scores[:, 0]) > 1e-4
    assert "DWFN (reconstruction)" in (tmp_path / "run/report.html").read_text()


def test_dwfns_inputs_come_from_the_luma_the_magnitude_and_the_bmode_view(tiny):
    manifest = read_manifest(tiny / "phantom/manifest.csv")
    cohort = crop_cohort(manifest, Preprocessing(size=16, key_frames=8), tiny / ".hitan-cache")
    architecture = Architecture(frames=2, selected_frames=1, use_bmode=True)
    planes = next(DWFN.examples(cohort, architecture).blocks([np.array([3])]))[0].transpose(2, 0, 1)
    magnitude, bmode, keys, drawn = cohort.scenes.read(3, "magnitude", "bmode", "key_indices", "reference")
    box = cohort.scenes.box(3)

    def cropped(view):
        return cv2.resize(view[box.slices], (16, 16), interpolation=cv2.INTER_AREA)

    assert min(box.w, box.h) >= 16
    np.testing.assert_array_equal(planes[[0, 4]], next(cohort.clips.blocks([np.array([3])]))[0, [0, -1]])
    np.testing.assert_array_equal(planes[[1, 5]], [runoff(cropped(view)) for view in magnitude[[0, -1]]])
    np.testing.assert_array_equal(planes[-1], cropped(bmode[np.argmin(abs(keys - drawn))]))


def test_the_stored_flow_is_how_far_the_landscape_moved():
    landscape = ndimage.gaussian_filter(np.random.default_rng(0).random((64, 64)), 2, mode="wrap")
    _, *flow = watershed_pictures(np.stack([landscape, np.roll(landscape, (-1, 2), axis=(0, 1))]))
    moved = [(np.median(part[0]) - NO_FLOW) / LEVELS_PER_PIXEL for part in flow]
    np.testing.assert_allclose(moved, [2, -1], atol=0.1)


def test_a_cohort_without_a_bmode_view_is_told_the_flag(tiny, tmp_path, capsys):
    cine = tiny / "phantom" / read_csv(tiny / "phantom/manifest.csv")[0]["cine"]
    (tmp_path / "single.csv").write_text(f"cine,label,patient,layout\n{cine},benign,1,single\n")
    cohort = crop_cohort(read_manifest(tmp_path / "single.csv"), Preprocessing(size=16, key_frames=8), tmp_path)
    assert "--no-use-bmode" in DWFN.lacks(cohort, Architecture(use_bmode=True))
    assert DWFN.lacks(cohort, Architecture(use_bmode=False)) is None

    common = "--model", "dwfn", "--out", tmp_path / "run", *TINY_CLIPS, *SMALL
    assert " ".join(CONTRAST_ALONE) in refusal(capsys, "cv", tiny / "cohort.npz", *common)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("seed", range(3))
def test_the_protocol_is_6_2_2_in_every_label_and_keeps_patients_whole(seed):
    random = np.random.default_rng(seed)
    patients = random.integers(0, 400, 500)
    cases = cases_of(random.integers(0, 4, 400)[patients], patients)
    splits = three_splits(cases, 2, seed)
    assert len(splits) == 6 and not list(find_leaks(splits, cases, 2))
    for split in splits:
        parts = split.train, split.validation, split.test
        assert sorted(np.concatenate(parts)) == list(range(500))
        shares = [np.bincount(cases.labels[part]) / np.bincount(cases.labels) for part in parts]
        np.testing.assert_allclose(shares, np.repeat([[0.6], [0.2], [0.2]], 4, axis=1), atol=0.03)
    for ours, ordinary in zip(splits[:3], make_splits(cases, 5, 1, seed), strict=False):
        np.testing.assert_array_equal(ours.test, ordinary.test)


def test_the_protocol_refuses_a_label_with_under_five_patients():
    with pytest.raises(InputError, match="--protocol 6:2:2"):
        three_splits(cases_of([0, 1, 2] * 10 + [3] * 4), 1, 0)


def test_the_supplements_metrics_cover_the_tested_cases_alone_with_malignant_as_positive(tmp_path, capsys):
    cohort = cohort_of(100)
    outcome = run_baseline(cohort, tmp_path / "three", model="size", protocol="6:2:2")
    rows, record = read_csv(tmp_path / "three/predictions.csv"), outcome.metrics
    assert len(rows) == record["cases"] == pytest.approx(60, abs=3)
    assert (record["complete"], record["positive"], len(record["folds"])) == (True, "malignant", 3)
    assert f"test only {len(rows)} of the 100 cases" in (tmp_path / "three/report.html").read_text()

    truth, called = (np.array([row[column] == "malignant" for row in rows]) for column in ("group", "predicted_group"))
    expected = {
        "auc": metrics.roc_auc_score(truth, [float(row["p_group_malignant"]) for row in rows]),
        "accuracy": metrics.accuracy_score(truth, called),
        "sensitivity": metrics.recall_score(truth, called),
        "specificity": metrics.recall_score(~truth, ~called),
        "ppv": metrics.precision_score(truth, called),
        "npv": metrics.precision_score(~truth, ~called),
        "f1": metrics.f1_score(truth, called),
    }
    assert {name: record["pooled"][f"group_{name}"] for name in expected} == pytest.approx(expected)
    low, high = record["intervals"]["group_auc"]
    assert low < expected["auc"] < high

    run_baseline(cohort, tmp_path / "five")
    runs = "compare", tmp_path / "three", tmp_path / "five"
    assert "--common-cases" in refusal(capsys, *runs)
    here(*runs, "--common-cases")
    assert f"Only the {len(rows)} cases in every input" in capsys.readouterr().out
