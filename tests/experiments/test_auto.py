"""What is learned in stages inside a fold: `--model auto`, and pre-training."""

import json
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest

from data_pipeline.cohort import ArrayClips
from data_pipeline.errors import InputError
from data_pipeline.npz import save_cohort
from experiments.cross_validation.planner import Planner
from experiments.cv import CrossValidation
from experiments.methods.auto import Auto
from experiments.methods.fold_training import load_best
from experiments.predictor import Predictor
from experiments.settings.experiment import Experiment
from experiments.settings.flags import run_with_flags
from experiments.settings.flat import flat
from experiments.storage.choice import read_choice
from experiments.storage.provenance import credit, provenance_record
from hitan_jax.model.task import HiTANTask
from hitan_jax.networks.autoencoder import Reconstruction
from hitan_jax.settings import Architecture
from tests.experiments.commands import here
from tests.experiments.made_up import TWO_LABELS, cohort_of, read_csv, snapshot
from tests.hitan_jax.helpers import assert_identical

pytestmark = pytest.mark.usefixtures("no_score_pictures")

SMALL = ("--folds", 2, "--fold", 0, "--frames", 7, "--width", 16, "--batch-size", 4)


def with_other_test_cases(cohort, run):
    """The cohort with noise in place of fold 0's test clips."""
    rows = np.isin(cohort.cases.names, json.loads((run / "splits.json").read_text())[0]["test"])
    clips = cohort.clips.array.copy()
    clips[rows] = np.random.default_rng(1).integers(0, 256, clips[rows].shape)
    return replace(cohort, clips=ArrayClips(clips), fingerprint="other")


def test_auto_picks_the_variant_that_can_see_the_label_and_never_looks_at_the_test_cases(tmp_path, capsys):
    cohort = cohort_of(60, TWO_LABELS, key_frames=8)
    ramp = np.linspace(40, 200, 8)
    levels = np.where(cohort.cases.labels[:, None], ramp, ramp[::-1])[..., None, None]
    clips = (levels + np.random.default_rng(0).normal(0, 10, cohort.clips.array.shape)).astype(np.uint8)
    cohort = replace(cohort, clips=ArrayClips(clips), arrivals=np.zeros(60, "f"))
    flags = ("--model", "auto", "--encoder", "none", "--no-use-size", "--no-augment", "--epochs", 30, *SMALL)
    save_cohort(cohort, tmp_path / "a.npz")
    here("cv", tmp_path / "a.npz", "--out", tmp_path / "a", *flags)
    assert "hitan-time" in capsys.readouterr().out
    choice, rows = read_choice(tmp_path / "a/fold_0"), read_csv(tmp_path / "a/predictions.csv")
    assert (choice.picked, list(choice.validation_losses)) == ("hitan-time", ["hitan", "hitan-time"])
    assert np.mean([row["label"] == row["predicted"] for row in rows]) > 0.9
    assert "What each fold picked" in (tmp_path / "a/report.html").read_text()
    again = {row["case"]: row["p_benign"] for row in Predictor(tmp_path / "a").predict(tmp_path / "a.npz").rows()}
    np.testing.assert_allclose(
        [again[row["case"]] for row in rows], [float(row["p_benign"]) for row in rows], atol=1e-6
    )

    save_cohort(with_other_test_cases(cohort, tmp_path / "a"), tmp_path / "b.npz")
    here("cv", tmp_path / "b.npz", "--out", tmp_path / "b", *flags)
    assert read_choice(tmp_path / "b/fold_0") == choice


def test_pre_training_starts_the_backbone_ignores_test_cases_and_is_not_repeated(tmp_path):
    cohort, flags = cohort_of(32, key_frames=8), ("--epochs", 2, "--pretrain-epochs", 2, "--learning-rate", 0, *SMALL)
    save_cohort(cohort, tmp_path / "a.npz")
    here("cv", tmp_path / "a.npz", "--out", tmp_path / "a", *flags)
    save_cohort(with_other_test_cases(cohort, tmp_path / "a"), tmp_path / "b.npz")
    here("cv", tmp_path / "b.npz", "--out", tmp_path / "b", *flags)

    task = HiTANTask.build(Predictor(tmp_path / "a").description.architecture, 4, 2)
    first, second = (load_best(tmp_path / run / "fold_0/pretraining", Reconstruction.of(task)) for run in "ab")
    assert_identical(first, second)
    assert_identical(load_best(tmp_path / "a/fold_0", task)["params"]["backbone"], first["params"]["backbone"])

    fold, predictions = tmp_path / "a/fold_0", (tmp_path / "a/predictions.csv").read_bytes()
    before = snapshot(fold / "pretraining")
    for path in (fold / "best", *fold.glob("last-*")):
        shutil.rmtree(path)
    (fold / "fold.json").unlink()
    here("cv", tmp_path / "a.npz", "--out", tmp_path / "a", *flags)
    assert (snapshot(fold / "pretraining"), (tmp_path / "a/predictions.csv").read_bytes()) == (before, predictions)


@pytest.mark.parametrize(
    ("words", "changes", "expected"),
    [
        ("--model c3d --frames 4", {}, (4, 4)),
        ("--frames 30", {}, (30, 7)),
        ("--model hitan-pretrained --frames 5", {}, (5, 3)),
        ("--model hitan-pretrained --frames 20 --selected-frames 7", {}, (20, 7)),
        ("--frames 4", {"selected_frames": 2}, (4, 2)),
        ("--selected-frames 5", {"model": "tsn"}, (4, 4)),
        ("", {"frames": 2}, (2, 2)),
    ],
)
def test_only_a_typed_d_must_fit_the_frames(words, changes, expected):
    found = []
    words = ["--out", "unused", *words.split()]
    run_with_flags(CrossValidation, lambda settings, given: found.append(flat(settings.settled(given, changes))), words)
    assert (found[0]["frames"], found[0]["selected_frames"]) == expected


@pytest.mark.parametrize(
    ("words", "expected"),
    [("", (20, 8, 224)), ("--epochs 50 --frames 20 --size 16", (50, 20, 224)), ("--epochs 9", (9, 8, 224))],
)
def test_a_typed_flag_reaches_autos_pretrained_variant_whatever_its_value(words, expected):
    found, words = [], ["--out", "unused", "--model", "auto", *words.split()]
    run_with_flags(CrossValidation, lambda settings, given: found.append(settings.settled(given, {}).experiment), words)
    variant, size = Auto(found[0])._variant("hitan-pretrained", replace(cohort_of(4), scenes="whole views"))
    assert (variant.recipe.epochs, variant.architecture.frames, size) == expected
    assert bool(found[0].result_settings()["typed_for_every_variant"]) == ("--size" in words)


def test_without_an_encoder_auto_has_nothing_to_pin():
    found, words = [], ["--out", "unused", "--model", "auto", "--encoder", "none", "--epochs", "50"]
    run_with_flags(CrossValidation, lambda settings, given: found.append(settings.settled(given, {}).experiment), words)
    assert found[0].result_settings()["typed_for_every_variant"] is None


def test_without_the_hub_auto_leaves_out_the_encoder_unless_it_was_asked_for(tmp_path, monkeypatch, capsys):
    def offline(*_, **__):
        raise OSError

    monkeypatch.setattr("huggingface_hub.hf_hub_download", offline)
    save_cohort(cohort_of(), cohort := tmp_path / "a.npz")
    experiment = Experiment(model="auto")
    settings = CrossValidation(cohort=cohort, out=tmp_path / "run", cache=tmp_path / "cache", experiment=experiment)
    assert Planner(settings, frozenset()).plan({}).experiment.architecture.encoder == "none"
    assert "without hitan-pretrained" in capsys.readouterr().err
    with pytest.raises(InputError, match="could not be downloaded"):
        Planner(settings, frozenset()).plan({"encoder": "resnet18"})


@pytest.mark.parametrize(("sha256", "words"), [("", "timm/resnet18.*Apache-2.0"), ("a" * 64, "user's own.*aaa")])
def test_a_report_names_the_encoders_weights_and_licence(sha256, words):
    architecture = Architecture(encoder="resnet18", encoder_sha256=sha256)
    (text,) = credit({"architecture": vars(architecture), **provenance_record(architecture)})
    assert re.search(words, text)


def test_the_papers_recipe_sets_what_was_not_typed(tmp_path):
    def settled(*given, **experiment):
        settings = CrossValidation(out=tmp_path, experiment=Experiment(preset="paper", **experiment))
        values = flat(settings.settled(frozenset(given), {}))
        return [values[name] for name in ("selection", "use_size", "roi", "pretrain_epochs", "epochs")]

    assert settled() == ["hard", False, "detect", 10, 50]
    assert settled("roi", "use_size", model="c3d") == ["hard", True, "given", 10, 30]
    assert settled(model="dcca")[3] == 0
    assert settled(quick=True)[3:] == [2, 12]
