"""`hitan cv` with the real network."""

import json
import shutil
import socket
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from data_pipeline.npz import save_cohort
from experiments.__main__ import VERBS
from experiments.cross_validation.remarks import collect_config_warnings
from experiments.library_quirks import pytorch_hidden
from experiments.methods.initial_weights import InitialWeights
from experiments.methods.network import load_weights
from experiments.settings.experiment import Experiment
from experiments.stored_model import StoredFold, open_model
from tests.experiments.commands import TINY_RUN, finish, here, hitan, refusal, start
from tests.experiments.made_up import TWO_LABELS, cohort_of, read_csv, snapshot
from tests.experiments.porting_helpers import DESCRIPTION, KEY_FRAMES, SIZE

pytestmark = pytest.mark.usefixtures("no_score_pictures")

READERS_OF_CINES = ("tensorflow", "tensorflow_datasets", "av", "pydicom", "cv2")


def without_patients(run):
    return [row | {"patient": "", "cine": ""} for row in read_csv(run / "predictions.csv")]


def test_results_go_to_standard_output_and_only_our_own_lines_to_standard_error(tiny):
    accuracy = json.loads((tiny / "run" / "metrics.json").read_text())["pooled"]["accuracy"]
    rows = (tiny / "stdout").read_text().splitlines()
    assert rows[2].split()[:2] == ["HiTAN", f"{100 * accuracy:.1f}"]
    assert [row.split()[0] for row in rows[3:7]] == ["Majority", "Size", "Thumbnail", "Acquisition"]
    warnings = json.loads((tiny / "run" / "metrics.json").read_text())["warnings"]
    assert rows[7:] == [warning["message"] for warning in warnings] and rows[7].startswith("Simulated")
    assert all(
        line.startswith(("18 cases on", "Epochs of all folds:", "Report:"))
        for line in (tiny / "stderr").read_text().splitlines()
    )


def test_tensorboards_events_hold_the_history(tiny):
    with pytorch_hidden():
        from tensorboardX.proto.event_pb2 import Event

    stream, events = (tiny / "run/fold_0/events.out.tfevents.0.hitan").read_bytes(), []
    while stream:  # a length and its checksum, then an event and its checksum
        end = 12 + int.from_bytes(stream[:8], "little")
        events.append(Event.FromString(stream[12:end]))
        stream = stream[end + 4 :]
    losses = {e.step: v.simple_value for e in events for v in e.summary.value if v.tag == "train_loss"}
    history = read_csv(tiny / "run/fold_0/history.csv")
    assert losses == pytest.approx({int(row["epoch"]): float(row["train_loss"]) for row in history})


def test_no_file_but_the_predictions_names_a_patient_or_a_path(tiny):
    private = (b"patient-0", b".mp4", b"manifest.csv", str(tiny).encode())
    leaking = [
        path.name for path, content in snapshot(tiny / "run").items() if any(word in content for word in private)
    ]
    assert leaking == ["predictions.csv"]


def test_simultaneous_jobs_on_an_npz_without_video_libraries_give_the_manifests_results(tiny, tmp_path):
    arguments = ("cv", tiny / "cohort.npz", "--out", tmp_path / "shared", *TINY_RUN)
    jobs = [start(*arguments, "--fold", fold, without=READERS_OF_CINES) for fold in (1, 2)]
    here(*arguments, "--fold", 0)
    for job in jobs:
        finish(job)
    assert without_patients(tmp_path / "shared") == without_patients(tiny / "run")
    for name in ("metrics.json", "splits.json", "config.json"):
        assert (tmp_path / "shared" / name).read_text() == (tiny / "run" / name).read_text()
    assert "Incomplete" not in (tmp_path / "shared" / "report.html").read_text("utf-8")


def test_of_two_processes_only_the_first_writes(tiny, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        job = ("--coordinator", f"127.0.0.1:{free.getsockname()[1]}", "--processes", 2)
    arguments = ("cv", tiny / "cohort.npz", *TINY_RUN, *job)
    first, second = map(finish, [start(*arguments, "--process", n, "--out", tmp_path / str(n)) for n in range(2)])
    assert [path.name for path in tmp_path.iterdir()] == ["0"]
    assert first.stdout.startswith("Pooled over 3 folds")
    assert second.stdout == ""
    together, alone = (
        [float(row["p_PTC"]) for row in read_csv(run / "predictions.csv")] for run in (tmp_path / "0", tiny / "run")
    )
    np.testing.assert_allclose(together, alone, atol=1e-4)


@pytest.mark.parametrize("verb", ["", *VERBS])
def test_help_has_an_example_and_needs_no_heavy_library(verb):
    heavy = ("jax", "sklearn", "scipy", "matplotlib", "numba", "torch", *READERS_OF_CINES)
    assert "Example" in hitan(*filter(None, [verb]), "--help", without=heavy).stdout


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--folds", 9], "9 folds need at least 9 patients"),
        (["--folds", 1], "--folds must be at least 2"),
        (["--fold", 3], "--fold must be from 0 to 2"),
        (["--fold", -1], "--fold must be from 0 to 2"),
        (["--model", "resnet"], "--model must be one of"),
        (["--epochs", 0], "--epochs must be at least 1"),
        (["--seed", -1], "--seed must be from 0"),
        (["--positive", "PTC"], "benign, malignant"),
        (["--size", 64], "was made with size 16"),
        (["--no-motion-correction"], "was made with motion_correction True"),
        (["--splits", "missing.json"], "missing.json"),
        (["--splits", "run/splits.json", "--folds", 4], "--folds 4 does not fit"),
        (["--init", "phantom"], "phantom is not a model"),
        (["--init", "run"], "has learned from 12 cases of this cohort"),
        (["--init", "run", "--init-fold", 7], "no finished fold 7"),
        (["--init", "run", "--width", 128], "was made with width 16"),
        (["--init", "run", "--recipe", "paper"], "--recipe paper cannot change that to hard"),
        (["--init", "run", "--recipe", "paper", "--selection", "straight-through"], "model's with --use-size"),
        (["--model", "c3d", "--coarse-weight", 1, "--biases"], "c3d has no use for --biases, --coarse-weight"),
        (["--model", "r2plus1d", "--width", 64], "r2plus1d has no use for --width"),
        (["--model", "nl-tan", "--selected-frames", 3], "nl-tan has no use for --selected-frames"),
        (["--no-use-watershed"], "hitan has no use for --use-watershed"),
        (["--model", "tcn", "--sweep", "coarse-weight=0,1"], "tcn has no use for --coarse-weight"),
        (["--sweep", "model=tcn,c3d", "--coarse-weight", 1], "tcn or c3d has no use for --coarse-weight"),
    ],
)
def test_bad_flags_are_refused_and_leave_no_folder(tiny, tmp_path, capsys, monkeypatch, flags, message):
    monkeypatch.chdir(tiny)
    folds = [] if "--folds" in flags else ["--folds", 3]
    printed = refusal(capsys, "cv", "cohort.npz", "--out", tmp_path / "run", *folds, *flags)
    assert message in " ".join(printed.replace("│", " ").split())
    assert not (tmp_path / "run").exists()


def test_a_taken_folder_is_refused_before_the_phantom_is_made(tmp_path, capsys):
    (out := tmp_path / "out").mkdir()
    (out / "notes.txt").write_text("mine")
    assert "holds something else" in refusal(capsys, "cv", "--out", out, "--cache", tmp_path / "cache")
    assert [path.name for path in tmp_path.rglob("*")] == ["out", "notes.txt"]


def test_patients_images_are_not_cached_inside_a_run(tmp_path, capsys):
    assert "inside --out" in refusal(capsys, "cv", "--out", tmp_path, "--cache", tmp_path / "cache")


def test_a_prepared_cohort_is_known_by_its_content(tiny, tmp_path):
    unnamed = shutil.copy(tiny / "cohort.npz", tmp_path / "cohort")
    here("cv", unnamed, "--out", tmp_path / "run", "--model", "size", "--folds", 3)
    assert len(read_csv(tmp_path / "run" / "predictions.csv")) == 18


@pytest.mark.parametrize(("flags", "epochs"), [([], 12), (["--epochs=50"], 50)])
def test_quick_shortens_training_unless_epochs_are_given(tiny, tmp_path, flags, epochs):
    here("cv", tiny / "cohort.npz", "--out", tmp_path, "--model", "size", "--folds", 3, "--quick", *flags)
    assert json.loads((tmp_path / "config.json").read_text())["settings"]["epochs"] == epochs


def test_fine_tuning_keeps_the_weights_renews_the_heads_and_remembers_both_cohorts(tiny, tmp_path):
    other = cohort_of(12, TWO_LABELS, key_frames=8)
    save_cohort(other, tmp_path / "other.npz")
    frozen = ("--learning-rate", 0, "--epochs", 1, "--batch-size", 4, "--folds", 3, "--fold", 0)
    here("cv", tmp_path / "other.npz", "--out", tmp_path / "tuned", "--init", tiny / "run", "--init-fold", 1, *frozen)

    source, tuned = open_model(tiny / "run"), open_model(tmp_path / "tuned")
    assert tuned.description.architecture == source.description.architecture
    before, after = (
        load_weights(model.fold(fold).folder, model.description.architecture, model.description.hierarchy)["params"]
        for model, fold in ((source, 1), (tuned, 0))
    )
    assert [weights.pop("label_head")["bias"].shape for weights in (before, after)] == [(4,), (2,)]
    np.testing.assert_equal(after, before)
    assert tuned.fold(0).learned_from - set(other.cases.contents) == source.fold(1).learned_from
    tested = read_csv(tmp_path / "tuned" / "predictions.csv")
    assert len(tuned.fold(0).learned_from & set(other.cases.contents)) == 12 - len(tested)


def test_a_damaged_checkpoint_is_named_and_nothing_is_overwritten(tiny, tmp_path, capsys):
    run = shutil.copytree(tiny / "run", tmp_path / "run")
    (run / "fold_1" / "fold.json").unlink()
    shutil.rmtree(run / "fold_1" / "best")
    for checkpoint in (run / "fold_0" / "best", *run.glob("fold_1/last-*")):
        largest = max((path for path in checkpoint.rglob("*") if path.is_file()), key=lambda path: path.stat().st_size)
        largest.write_bytes(largest.read_bytes()[:-9])
    before = snapshot(run)
    assert "fold_1/last-" in refusal(capsys, "cv", tiny / "cohort.npz", "--out", run, *TINY_RUN)
    assert "fold_0/best" in refusal(capsys, "predict", run, tiny / "cohort.npz", "--out", tmp_path / "scored")
    assert snapshot(run) == before
    assert not (tmp_path / "scored").exists()


def test_a_loss_that_is_not_finite_stops_the_run(tiny, tmp_path, capsys):
    wild = ("--learning-rate", 1e30)
    assert "finite" in refusal(capsys, "cv", tiny / "cohort.npz", "--out", tmp_path / "run", *TINY_RUN, *wild)
    assert not (tmp_path / "run" / "predictions.csv").exists()


def test_flags_that_a_baseline_cannot_use_are_named(tiny, tmp_path, capsys):
    flags = ("--model", "size", "--folds", 3, "--fold", 0, "--quick", "--no-use-size", "--batch-size=3")
    here("cv", tiny / "cohort.npz", "--out", tmp_path, *flags)
    printed = capsys.readouterr()
    assert "makes no use of --use-size, --batch-size." in printed.err
    assert "A --quick trial on 18 cases, not the full protocol" in printed.out


def test_cv_warns_on_preprocessing_mismatch():
    cohort = cohort_of(4, size=SIZE, key_frames=KEY_FRAMES)
    fitting = replace(cohort, preprocessing=DESCRIPTION.preprocessing)
    own, foreign = (
        InitialWeights(Path("theirs"), DESCRIPTION, StoredFold(0, Path(), frozenset(cines))) for cines in (["a"], [])
    )
    experiment = Experiment(architecture=DESCRIPTION.architecture)
    assert list(collect_config_warnings(experiment, own, fitting)) == []
    (repeated,) = collect_config_warnings(Experiment(), None, fitting)
    assert "--frames 20 is more than the 11 --key-frames" in repeated.message
    prepared, unknown = collect_config_warnings(experiment, foreign, replace(cohort, size_unit="px"))
    assert prepared.message.endswith("gamma 1.5, now 1.2; sizes in mm, now px.")
    assert "does not record" in unknown.message
