"""The run folder, filled by a method that needs no compiling."""

import json
import shutil
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import accuracy_score, f1_score, roc_auc_score

from data_pipeline.cohort import UNLABELLED, Hierarchy
from data_pipeline.errors import InputError
from data_pipeline.settings import Preprocessing
from experiments.cohort_source import CohortSource
from experiments.cross_validation.plan import make_plan
from experiments.cross_validation.run import cross_validate
from experiments.settings.experiment import Experiment
from experiments.storage.run_folder import RunFolder
from experiments.stored_model import new_model, open_model, positive_group
from hitan_jax.settings import Execution, Recipe
from tests.experiments.made_up import OneProcess, cohort_of, read_csv, run_baseline, snapshot

pytestmark = pytest.mark.usefixtures("no_score_pictures")

COHORT = cohort_of()


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    out = tmp_path_factory.mktemp("finished") / "run"
    run_baseline(COHORT, out, folds=3)
    return out


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "moved")


def test_metrics_are_scikit_learns_on_the_predictions_file(finished):
    rows, metrics = read_csv(finished / "predictions.csv"), json.loads((finished / "metrics.json").read_text())
    assert ",".join(rows[0]) == (
        "case,patient,cine,fold,label,predicted,p_PTC,p_PTMC,p_adenoma,p_goiter,"
        "group,predicted_group,p_group_benign,p_group_malignant"
    )
    assert tuple(row["case"] for row in rows) == COHORT.cases.names

    def expected(rows):
        truth, called = [row["label"] for row in rows], [row["predicted"] for row in rows]
        malignant = [float(row["p_PTC"]) + float(row["p_PTMC"]) for row in rows]
        auc = roc_auc_score([row["group"] == "malignant" for row in rows], malignant)
        return [accuracy_score(truth, called), f1_score(truth, called, average="macro"), auc]

    def reported(values):
        return pytest.approx([values[name] for name in ("accuracy", "macro_f1", "group_auc")])

    by_fold = [expected([row for row in rows if row["fold"] == str(fold)]) for fold in range(3)]
    assert by_fold == [reported(fold) for fold in metrics["folds"]]
    assert list(np.mean(by_fold, axis=0)) == reported(metrics["mean"])
    assert list(np.std(by_fold, axis=0, ddof=1)) == reported(metrics["std"])
    assert expected(rows) == reported(metrics["pooled"])
    assert metrics["pooled"]["accuracy"] > metrics["baselines"]["majority"]["pooled"]["accuracy"] + 0.2


def test_each_case_is_scored_by_the_fold_that_held_it_out(finished):
    splits, model = json.loads((finished / "splits.json").read_text()), open_model(finished)
    for row, cine in zip(read_csv(finished / "predictions.csv"), COHORT.cases.contents, strict=True):
        assert row["case"] in splits[int(row["fold"])]["test"]
        assert [fold.index for fold in model.folds if cine not in fold.learned_from] == [int(row["fold"])]


def test_patients_and_paths_are_in_the_predictions_file_alone(finished):
    files = snapshot(finished)
    assert [str(path) for path, content in files.items() if b"secret" in content.lower()] == ["predictions.csv"]
    assert not any(str(finished.parent).encode() in content for content in files.values())


def test_folds_run_apart_and_in_any_order_give_the_same_folder(finished, tmp_path, monkeypatch):
    monkeypatch.undo()  # the pictures too must be the same
    first = run_baseline(COHORT, tmp_path, fold=2, folds=3)
    assert not first.metrics["complete"]
    assert "1 of 3 folds" in first.report.read_text()
    assert {row["fold"] for row in read_csv(tmp_path / "predictions.csv")} == {"2"}
    for folder in (tmp_path, tmp_path / "tables"):
        (folder / ".partial-0123.csv").write_text("left by a job that was killed")
    assert run_baseline(COHORT, tmp_path, folds=3).metrics["complete"]
    assert snapshot(tmp_path) == snapshot(finished)


def test_changing_test_labels_changes_nothing_that_the_fold_learned(finished, tmp_path):
    tested = np.isin(COHORT.cases.names, json.loads((finished / "splits.json").read_text())[0]["test"])
    relabelled = cohort_of(labels=np.where(tested, (COHORT.cases.labels + 1) % 4, COHORT.cases.labels))
    run_baseline(relabelled, tmp_path, fold=0, splits=finished / "splits.json")
    assert snapshot(tmp_path / "fold_0") == snapshot(finished / "fold_0")


def test_repeats_score_each_case_once_in_each_round(finished, tmp_path):
    outcome = run_baseline(COHORT, tmp_path, folds=3, repeats=2)
    rows = read_csv(tmp_path / "predictions.csv")
    assert [(row["case"], row.pop("repeat")) for row in rows] == [
        (name, repeat) for repeat in "01" for name in COHORT.cases.names
    ]
    assert rows[:40] == read_csv(finished / "predictions.csv")
    assert (len(outcome.metrics["folds"]), outcome.metrics["cases"]) == (6, 40)


@pytest.mark.parametrize(
    ("cohort", "settings", "message"),
    [
        (COHORT, {"seed": 1}, "seed: 0 there, 1 now"),
        (COHORT, {"folds": 4}, "folds: 3 there, 4 now"),
        (COHORT, {"model": "size"}, 'method: "thumbnail" there, "size" now'),
        (COHORT, {"recipe": Recipe(epochs=3)}, "epochs: 50 there, 3 now"),
        (COHORT, {"positive": "Benign"}, 'positive: "malignant" there, "benign" now'),
        (cohort_of(labels=np.roll(COHORT.cases.labels, 1)), {}, "labels: not the same"),
        (cohort_of(contents=COHORT.cases.contents[::-1]), {}, "cines: not the same"),
        (replace(COHORT, preprocessing=Preprocessing(16, 1.5, 24)), {}, "gamma: 1.2 there, 1.5 now"),
        (replace(COHORT, fingerprint="other masks"), {}, "fingerprint of the clips: not the same"),
    ],
)
def test_other_settings_or_data_are_refused_by_name_and_nothing_changes(finished, copy, cohort, settings, message):
    with pytest.raises(InputError, match=message):
        run_baseline(cohort, copy, **{"folds": 3, **settings})
    assert snapshot(copy) == snapshot(finished)


@pytest.mark.parametrize(
    ("name", "out", "message"),
    [
        ("thesis.docx", ".", "holds something else"),
        ("config.json", ".", "not in the format"),
        ("file", "file/run", "is a file"),
    ],
)
def test_a_folder_of_something_else_is_refused_before_the_clips_are_loaded(tmp_path, name, out, message):
    (tmp_path / name).write_text("{}")
    source = CohortSource(COHORT.cases, COHORT.preprocessing, load=lambda: pytest.fail("the clips were loaded"))
    with pytest.raises(InputError, match=message):
        cross_validate(make_plan(source, Experiment()), tmp_path / out, OneProcess())
    assert [path.name for path in tmp_path.iterdir()] == [name]


@pytest.mark.parametrize(
    ("cohort", "message"),
    [
        (cohort_of(labels=np.r_[UNLABELLED, COHORT.cases.labels[1:]]), "there is none for case0-0"),
        (cohort_of(hierarchy=Hierarchy(("a",), ("a",), (0,))), "at least two"),
        (cohort_of(hierarchy=Hierarchy(("a", "group_a"), ("a", "b"), (0, 1))), "share the column p_group_a"),
        (cohort_of(contents=("one cine",) * 40), "the cine of"),
    ],
)
def test_a_cohort_that_cannot_be_cross_validated_is_refused(cohort, message):
    with pytest.raises(InputError, match=message):
        make_plan(CohortSource.of(cohort), Experiment())


def test_a_fold_that_is_being_trained_cannot_be_taken_again(tmp_path):
    with ExitStack() as locks:
        assert RunFolder(tmp_path).take_unfinished([1], locks) == [1]
        with pytest.raises(InputError, match="Another process is training fold 1"):
            run_baseline(COHORT, tmp_path, folds=3)
        assert [fold["fold"] for fold in run_baseline(COHORT, tmp_path, fold=0, folds=3).metrics["folds"]] == [0]


def test_a_process_that_is_not_the_writer_leaves_the_folder_alone(tmp_path, monkeypatch):
    class Follower(OneProcess):
        is_writer = False

    monkeypatch.setattr("experiments.cross_validation.run.on_writer", lambda work: [[0, 1, 2]])
    plan = make_plan(CohortSource.of(COHORT), Experiment(model="size", folds=3))
    assert cross_validate(plan, tmp_path / "run", Follower()) is None
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("name", ["config.json", "splits.json", "fold_1/scores.json", "fold_1/fold.json"])
@pytest.mark.parametrize("damage", [lambda text: text[: len(text) // 2], lambda text: "", lambda text: "[]"])
def test_a_damaged_file_is_named_and_kept(copy, name, damage):
    (copy / name).write_text(damage((copy / name).read_text()))
    before = snapshot(copy)
    with pytest.raises(InputError, match=name):
        run_baseline(COHORT, copy, folds=3)
    assert snapshot(copy) == before


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda config: config.update(format_version=2), "config.json has format version 2"),
        (lambda config: config["model"].pop("hierarchy"), "config.json is damaged: it lacks 'hierarchy'"),
        (lambda config: config["model"]["hierarchy"].update(parents=[0, 1]), "do not fit"),
        (lambda config: config["model"]["architecture"].update(heads=4), "config.json.*heads"),
        (lambda config: config["model"].update(method="future"), "config.json.*future"),
    ],
)
def test_a_model_that_cannot_be_understood_is_refused(copy, edit, message):
    config = json.loads((copy / "config.json").read_text())
    edit(config)
    (copy / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=message):
        open_model(copy)


def test_an_imported_model_appears_whole_or_not_at_all(finished, tmp_path):
    description, path = open_model(finished).description, tmp_path / "imported"
    with pytest.raises(ZeroDivisionError), new_model(path, description):
        raise ZeroDivisionError
    assert list(tmp_path.iterdir()) == []
    with new_model(path, description, ["digest"]) as folder:
        (folder / "weights").write_text("1")
    model = open_model(path)
    assert (model.description, model.fold(0).learned_from) == (description, {"digest"})
    assert (model.fold(0).folder / "weights").read_text() == "1"
    with pytest.raises(InputError, match="holds something else"), new_model(path, description):
        pass


def test_a_read_only_folder_is_refused_before_the_clips_are_loaded(tmp_path, monkeypatch):
    monkeypatch.setattr("os.access", lambda path, mode: path != tmp_path)  # permissions would not stop root
    source = CohortSource(COHORT.cases, COHORT.preprocessing, load=lambda: pytest.fail("the clips were loaded"))
    with pytest.raises(InputError, match=f"{tmp_path} is read-only"):
        cross_validate(make_plan(source, Experiment()), tmp_path / "runs" / "first", OneProcess())


def test_how_the_work_was_placed_is_recorded_and_may_change(finished, copy):
    assert json.loads((finished / "config.json").read_text())["execution"]["convolution"] == "auto"
    assert run_baseline(COHORT, copy, folds=3, execution=Execution(convolution="plain")).metrics["complete"]


def test_weights_are_still_the_same_without_what_only_resuming_needs(tiny, tmp_path):
    slim = shutil.copytree(tiny / "run", tmp_path / "slim", ignore=shutil.ignore_patterns("last-*", "events.*"))
    whole = [fold.digest() for fold in open_model(tiny / "run").folds]
    (slim / "fold_2" / "best" / "checksums.json").write_text("other weights")
    assert [fold.digest() in whole for fold in open_model(slim).folds] == [True, True, False]


def test_the_positive_group_may_be_spelled_as_in_the_manifest():
    assert positive_group(COHORT.cases.hierarchy, " 良性") == "benign"
