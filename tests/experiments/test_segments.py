"""TSN and TSM as methods."""

import dataclasses
import json

import numpy as np
import pytest

from data_pipeline.cohort import ArrayClips
from data_pipeline.npz import save_cohort
from hitan_jax.networks import resnet
from tests.experiments.commands import here, stopped_at_a_checkpoint
from tests.experiments.made_up import TWO_LABELS, cohort_of, read_csv

pytestmark = pytest.mark.usefixtures("no_score_pictures")


@pytest.mark.parametrize("model", ["tsn", "tsm"])
def test_each_tells_filling_from_fading_and_predict_and_a_resumed_run_repeat_it(model, tmp_path, monkeypatch):
    """The labels have the same frames in opposite orders: only the differences, or the shift, can tell them apart."""
    monkeypatch.setattr(resnet, "STAGES", 1)  # the other three would take most of a minute to compile
    cohort, random = cohort_of(90, TWO_LABELS, size=8, key_frames=4), np.random.default_rng(0)
    levels = np.array([[40, 90, 140, 190], [190, 140, 90, 40]])[cohort.cases.labels] + random.normal(0, 15, (90, 1))
    clips = (levels[..., None, None] + random.normal(0, 15, (90, 4, 8, 8))).clip(0, 255).astype(np.uint8)
    path, run = tmp_path / "cohort.npz", tmp_path / "run"
    save_cohort(dataclasses.replace(cohort, clips=ArrayClips(clips), sizes=np.ones((90, 2), np.float32)), path)
    command = "cv", path, "--model", model, "--folds", 3, "--fold", 0, "--width", 256
    here(*command, "--epochs", 30, "--out", run)
    assert json.loads((run / "metrics.json").read_text())["pooled"]["accuracy"] > 0.9

    here("predict", run, path, "--out", tmp_path / "scores")
    again = {row["case"]: float(row["p_malignant"]) for row in read_csv(tmp_path / "scores/predictions.csv")}
    tested = {row["case"]: float(row["p_malignant"]) for row in read_csv(run / "predictions.csv")}
    assert tested == pytest.approx({case: again[case] for case in tested}, abs=1e-5)

    short = *command, "--epochs", 2, "--out"
    stopped_at_a_checkpoint(*short, tmp_path / "resumed")
    for name in "resumed", "whole":
        here(*short, tmp_path / name)
    assert read_csv(tmp_path / "resumed/predictions.csv") == read_csv(tmp_path / "whole/predictions.csv")
