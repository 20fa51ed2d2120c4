"""Sweeps and the paper's tables: each cell is an ordinary run, made once."""

import json
from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from data_pipeline.clips.scenes import Scenes
from data_pipeline.cohort import Hierarchy
from data_pipeline.errors import InputError
from data_pipeline.npz import save_cohort
from experiments.cohort_source import CohortSource
from experiments.cross_validation.plan import make_plan
from experiments.cross_validation.planner import Planner
from experiments.paper import Paper
from experiments.report.study_figures import mean_roc
from experiments.settings.experiment import Experiment
from experiments.studies import published
from experiments.studies.paper_parts import cells_of
from experiments.studies.study import Study
from experiments.studies.subset import only_labels
from experiments.studies.sweep import parse
from hitan_jax.settings import Recipe
from hitan_jax.training import trainer
from tests.experiments.browser import check_report
from tests.experiments.commands import here, refusal
from tests.experiments.made_up import cases_of, cohort_of, noisy_predictions, read_csv, snapshot

pytestmark = pytest.mark.usefixtures("no_score_pictures")

PAPER_TYPES = Hierarchy(("Adenoma", "Nodular goiter", "PTC", "PTMC"), ("benign", "malignant"), (0, 0, 1, 1))
SMALL = ("--folds", 2, "--epochs", 4, "--frames", 7, "--width", 16, "--batch-size", 4)


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    path = tmp_path_factory.mktemp("study") / "cohort.npz"
    save_cohort(cohort_of(32, PAPER_TYPES, key_frames=8), path)
    return path


def probabilities(run):
    return np.array([[float(v) for k, v in row.items() if k[:2] == "p_"] for row in read_csv(run / "predictions.csv")])


@pytest.mark.parametrize(
    ("name", "values"),
    [("coarse-weight", (0.0, 2.0)), ("selected-frames", (3, 7)), ("learning-rate", (0.01, 0.002)), ("seed", (1, 2))],
)
def test_a_sweeps_runs_equal_those_made_alone_and_compile_nothing_more(cohort, tmp_path, name, values):
    here("cv", cohort, "--out", tmp_path / "alone", *SMALL, f"--{name}", values[1])
    programs = trainer._programs.cache_info().currsize
    here("cv", cohort, "--out", tmp_path / "sweep", *SMALL, "--sweep", f"{name}={values[0]},{values[1]}")
    assert trainer._programs.cache_info().currsize == programs
    first, second = (probabilities(tmp_path / "sweep" / "runs" / f"{name}={value}") for value in values)
    np.testing.assert_array_equal(second, probabilities(tmp_path / "alone"))
    assert np.abs(first - second).max() > 1e-4
    metrics = json.loads((tmp_path / "alone" / "metrics.json").read_text())
    row = read_csv(tmp_path / "sweep" / "sweep.csv")[1]
    assert (row[name], row["Label accuracy, %"].split()[0]) == (
        str(values[1]),
        f"{100 * metrics['mean']['accuracy']:.1f}",
    )


def test_a_sweep_grows_without_redoing_a_run_and_lists_what_the_cohort_cannot_support(cohort, tmp_path):
    here("cv", cohort, "--out", tmp_path, "--sweep", "model=size")
    before = snapshot(tmp_path / "runs")
    here("cv", cohort, "--out", tmp_path, "--sweep", "model=size,Thumbnail,size,hitan-dual")
    assert before.items() <= snapshot(tmp_path / "runs").items()
    rows = read_csv(tmp_path / "sweep.csv")
    assert [row["model"] for row in rows] == ["size", "thumbnail", "hitan-dual"]
    assert "B-mode" in rows[2]["Note"]
    check_report(tmp_path / "report.html", "choose nothing", "No result for model=hitan-dual")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("--coarse_weight= 0, .50,0.5,", ("coarse_weight", [0.0, 0.5])),
        ("use-size=true,False", ("use_size", [True, False])),
        ("recipe=default,paper", ("preset", ["default", "paper"])),
        ("mask-frame=peak,0", ("mask_frame", ["peak", 0])),
    ],
)
def test_a_sweep_is_read_as_the_flag_would_be(text, expected):
    assert parse(text)[1:] == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--sweep", "lambda=1,2"), "coarse-weight"),
        (("--sweep", "out=a,b"), "cannot vary out"),
        (("--sweep", "seed"), "values"),
        (("--sweep", "seed=1,../x"), "../x is no value for --seed"),
        (("--sweep", "model=hitan,../x"), "--model must be one of"),
        (("--sweep", "selected-frames=3,99"), "--selected-frames must be"),
        (("--sweep", "seed=1,2", "--seed", 3), "leave that flag out"),
        (("--sweep", "gamma=0.9,1.4"), "needs the manifest"),
    ],
)
def test_a_bad_sweep_is_refused_before_anything_is_written(cohort, tmp_path, capsys, arguments, message):
    assert message in refusal(capsys, "cv", cohort, "--out", tmp_path / "out", *arguments)
    assert not (tmp_path / "out").exists()


def test_a_run_that_diverges_fails_the_sweep_but_not_the_other_runs(cohort, tmp_path, capsys):
    flags = (*SMALL, "--sweep", "learning-rate=1e30,0.001")
    with pytest.raises(SystemExit) as stop:
        here("cv", cohort, "--out", tmp_path, *flags)
    assert stop.value.code == 2
    assert "not finite" in capsys.readouterr().err
    assert [row["Label accuracy, %"] == "n/a" for row in read_csv(tmp_path / "sweep.csv")] == [True, False]


def test_the_paper_shares_its_runs_and_keeps_earlier_parts(cohort, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(published, "TABLE_1", {name: published.TABLE_1[name] for name in ("svm-a", "hitan")})
    monkeypatch.setattr(published, "TABLE_3", published.TABLE_3[:1])
    monkeypatch.setattr(published, "SELECTED_FRAMES", (1, 7, 10))
    monkeypatch.setattr(published, "COARSE_WEIGHTS", (0.0, 0.25))
    command = ("paper", cohort, "--out", tmp_path, *SMALL)
    here(*command, "--only", "table1,fig7")
    assert capsys.readouterr().err.startswith("2 runs to make, in roughly")
    before = snapshot(tmp_path / "runs")
    here(*command, "--only", "table3", "fig4,fig5,fig6")
    assert before.items() <= snapshot(tmp_path / "runs").items()
    runs = {path.name for path in (tmp_path / "runs").iterdir()}
    assert runs == {"hitan", "hitan_coarse-weight=0.0", "hitan_selected-frames=1", "hitan_types-1"}

    rival, hitan = read_csv(tmp_path / "table1.csv")
    metrics = json.loads((tmp_path / "runs/hitan/metrics.json").read_text())
    spread = f"{100 * metrics['mean']['macro_f1']:.1f} ± {100 * metrics['std']['macro_f1']:.1f}"
    assert (rival["Method"], bool(rival["Note"]), hitan["Method"], hitan["Macro F1, %"]) == (
        "SVM-A",
        1,
        "HiTAN",
        spread,
    )
    subset = json.loads((tmp_path / "runs/hitan_types-1/config.json").read_text())
    assert (subset["model"]["hierarchy"]["labels"], subset["settings"]["coarse_weight"]) == (
        ["Nodular goiter", "PTC"],
        0.65,
    )
    assert (tmp_path / "table3.tex").read_text().isascii()
    for figure in "fig4", "fig5", "fig7":
        assert (tmp_path / f"{figure}.pdf").read_bytes().startswith(b"%PDF")
        assert (tmp_path / f"{figure}.png").read_bytes().startswith(b"\x89PNG")
    text = check_report(tmp_path / "report.html", "80.18 ± 2.36", "private data", "Fig. 7", "needs the manifest")
    assert "Secret" not in text
    assert "seed: 0 there, 1 now" in refusal(capsys, *command, "--seed", 1, "--only", "fig7")


def paper_cells(part, cohort, folder, **experiment):
    save_cohort(cohort, folder / "cohort.npz")
    settings = Paper(cohort=folder / "cohort.npz", out=folder / "out", experiment=Experiment(**experiment))
    return cells_of(part, Study(Planner(settings, frozenset()), "paper", {}))


def test_fig_6_knows_the_gamma_that_an_npz_was_cropped_with(tmp_path):
    cohort = cohort_of()
    cells = paper_cells("fig6", replace(cohort, preprocessing=replace(cohort.preprocessing, gamma=1.4)), tmp_path)
    assert {gamma: cell.name for gamma, cell in cells.items() if cell.plan} == {1.4: "hitan"}


def test_pre_training_is_for_the_methods_with_a_backbone(tmp_path):
    cells = paper_cells("table1", cohort_of(), tmp_path, recipe=Recipe(pretrain_epochs=3))
    epochs = [cell.planned.experiment.recipe.pretrain_epochs for cell in cells.values()]
    assert epochs == 4 * [0] + 7 * [3]


def test_gamma_is_not_swept_on_whole_views(tmp_path, capsys):
    save_cohort(replace(cohort_of(), size_unit=None, sizes=np.zeros((40, 2), "f")), path := tmp_path / "cohort.npz")
    flags = "--model", "thumbnail", "--sweep", "gamma=1.2"
    assert "needs a `mask`" in refusal(capsys, "cv", path, "--out", tmp_path / "out", *flags)


def test_a_run_on_curves_is_not_reused_for_other_masks_or_another_clock():
    cohort = cohort_of()
    plan, mask = make_plan(CohortSource.of(cohort), Experiment(model="svm-a")), np.eye(4, dtype=bool)

    def identity(mask, shift):
        scenes = Scenes((), (), 1.2, found=lambda row: mask)
        return plan.identity(replace(cohort, scenes=scenes, times=cohort.times + shift))

    assert identity(mask[::-1], 0) != identity(mask, 0) == identity(mask.copy(), 0) != identity(mask, 1)


def test_a_subset_keeps_each_case_in_its_folds_with_its_own_clip():
    whole = cohort_of(60, PAPER_TYPES)
    plan = make_plan(CohortSource.of(whole), Experiment())
    subset = only_labels(plan, ("PTC", "Adenoma"))
    part = subset.source.load()
    rows = np.array([whole.cases.names.index(name) for name in part.cases.names])
    assert [part.cases.hierarchy.labels[label] for label in part.cases.labels] == ["Adenoma", "PTC"] * 15
    np.testing.assert_array_equal(next(part.clips.blocks([np.array([3, 1])])), whole.clips.array[rows[[3, 1]]])
    np.testing.assert_array_equal(part.sizes, whole.sizes[rows])
    for own, theirs in zip(subset.named_splits(), plan.named_splits(), strict=True):
        assert own == {key: [name for name in names if name in part.cases.names] for key, names in theirs.items()}
    with pytest.raises(InputError, match="no case of FTC"):
        only_labels(plan, ("PTC", "FTC"))


@pytest.mark.parametrize("seed", range(5))
def test_the_area_under_the_mean_roc_curve_is_scikit_learns_macro_auc(seed):
    predictions = noisy_predictions(cases_of(np.arange(50) % 4), np.random.default_rng(seed))
    across, up, area = mean_roc(predictions)
    expected = roc_auc_score(predictions.labels, predictions.probabilities, multi_class="ovr")
    np.testing.assert_allclose([area, np.trapezoid(up, across)], expected, atol=1e-6)
