"""`predict` against a model's training cases: rejections, copies, patient ids and frame sizes."""

import json
import shutil
import stat
from dataclasses import replace
from pathlib import Path

import av
import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

from data_pipeline.acquisition import Acquisition
from data_pipeline.clips.content import measure_content
from data_pipeline.errors import InputError
from data_pipeline.npz import open_cohort, save_cohort
from data_pipeline.phantom.writing import write_video
from experiments.cohort_source import CohortSource
from experiments.cross_validation.plan import make_plan
from experiments.cross_validation.planner import Planner
from experiments.methods.initial_weights import open_initial_weights
from experiments.model_input.content import find_content_mismatch, get_training_record
from experiments.predictor import FRAME_SIZE_NOTE, SHARED_ID_NOTE, Predictor
from experiments.settings.experiment import Experiment
from experiments.settings.flags import RunSettings
from experiments.storage.training_patients import find_serial_ids, hash_patient_id
from experiments.storage.training_record import BOLUS_RANGES, TrainingRecord, compute_ranges
from experiments.stored_model import ModelDescription, open_model
from tests.experiments.commands import here
from tests.experiments.made_up import cohort_of, read_csv, run_baseline

pytestmark = pytest.mark.usefixtures("no_score_pictures")

STORED = Path(__file__).parents[1] / "stored" / "version-1"
TIMES = np.arange(60.0)
BOLUS = np.interp(TIMES, [8, 16, 60], [0, 1, 0.4])[:, None, None]
ACQUISITION = Acquisition(60.0, 1.0, 61, 160, 256, 120, 112, None, "h264", 0.0)


@pytest.fixture(autouse=True)
def skip_figures(monkeypatch):
    monkeypatch.setattr("experiments.report.figures.score_pictures", lambda *arguments: [])


def simulate_statistics(kind, seed=0):
    random = np.random.default_rng(seed)
    fields = gaussian_filter(random.normal(size=(2, 48, 48)), (0, 4, 4))
    tissue, vessels = np.exp(0.4 * fields / fields.std())
    speckle = random.gamma(16, 1 / 16, (60, 48, 48))
    is_gland = np.hypot(*np.indices((48, 48)) - 24) > 14
    frames = {
        "bolus": (12 * tissue + 90 * BOLUS * vessels) * speckle,
        "weak bolus": (12 * tissue + 25 * BOLUS * vessels) * speckle,
        "unenhanced nodule": (12 * tissue + 90 * BOLUS * vessels * is_gland) * speckle,
        "bmode": 70 * tissue * speckle,
        "frozen": 70 * tissue * speckle[:1].repeat(60, axis=0),
        "noise": 70 * speckle,
        "gain": (15 + 70 * BOLUS) * tissue * speckle,
        "drift": (12 * tissue + 1.5 * TIMES[:, None, None] * vessels) * speckle,
        "truncated": ((12 * tissue + 90 * BOLUS * vessels) * speckle)[:14],
    }[kind]
    return measure_content(frames.clip(1, 255).astype(np.uint8), TIMES[: len(frames)])


def create_cohort(kinds, seed=0, **changes):
    statistics = {kind: simulate_statistics(kind, seed) for kind in set(kinds)}
    return replace(cohort_of(len(kinds), seed=seed, **changes), content_statistics=tuple(map(statistics.get, kinds)))


@pytest.fixture(scope="module")
def bolus_run(tmp_path_factory):
    """Three of its 40 cases are atypical. Its patients are `Secret Name 0` to `Secret Name 32`."""
    cohort = create_cohort(["frozen", "noise", "bmode", *["bolus"] * 37])
    cohort = replace(cohort, size_unit="px", acquisition=(ACQUISITION,) * 40)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("experiments.report.cv_report.score_pictures", lambda *arguments: [])
        return run_baseline(cohort, tmp_path_factory.mktemp("run"), folds=3, model="size").report.parent


def create_input(kinds, **changes):
    return replace(create_cohort(kinds, seed=1, **changes), size_unit="px", acquisition=(ACQUISITION,) * len(kinds))


@pytest.mark.parametrize(
    ("training_kind", "kind", "expected"),
    [
        ("bolus", "bolus", ""),
        ("bolus", "weak bolus", ""),
        ("bolus", "unenhanced nodule", ""),
        ("bolus", "bmode", "enhancement"),
        ("bolus", "frozen", "temporal_change"),
        ("bolus", "noise", "structure"),
        ("bolus", "gain", "pattern_change"),
        ("bolus", "drift", "rise_rate"),
        ("bolus", "truncated", "duration_s"),
        ("bmode", "bmode", ""),
        ("bmode", "frozen", "temporal_change"),
        ("bmode", "noise", "structure"),
        ("bmode", "bolus", "enhancement"),
        ("frozen", "frozen", ""),
    ],
)
def test_content_mismatch_names_missing_statistic(training_kind, kind, expected):
    ranges = compute_ranges([simulate_statistics(training_kind, seed) for seed in range(3)])
    for seed in range(3, 6):
        reason = find_content_mismatch(simulate_statistics(kind, seed), ranges)
        assert reason.partition("(")[2].partition(" ")[0] == expected


def test_mixed_training_cohort_accepts_both_kinds():
    ranges = compute_ranges([simulate_statistics(kind) for kind in ("bolus", "bmode")] * 5)
    assert [find_content_mismatch(simulate_statistics(kind, 1), ranges) for kind in ("bolus", "bmode")] == ["", ""]


def test_training_record_excludes_test_cases():
    cohort = replace(create_cohort(["bolus", "bmode"]), signatures=(b"training", b"test"))
    record = TrainingRecord.from_cohort(cohort, [0], inherited=[b"earlier"])
    assert record.signatures == (b"earlier", b"training")
    assert record.content_ranges == {name: (value, value) for name, value in cohort.content_statistics[0].items()}
    assert TrainingRecord.from_record(json.loads(json.dumps(record.to_record()))) == record


def test_rejected_rows_are_empty_and_excluded_from_metrics(bolus_run, tmp_path, capsys):
    cohort = create_input(["bolus", "frozen", "weak bolus", "bmode", "bolus"])
    save_cohort(replace(cohort, case_warnings=((), (), ("a warning",), (), ())), tmp_path / "input.npz")
    here("predict", bolus_run, tmp_path / "input.npz", "--out", tmp_path / "scored")
    rows = read_csv(tmp_path / "scored" / "predictions.csv")
    for row, is_rejected in zip(rows, [False, True, False, True, False], strict=True):
        assert {not row[name] for name in row if name.startswith(("p_", "predicted"))} == {is_rejected}
        assert row["note"].startswith("rejected: ") == is_rejected
        assert row["patient_id_in_training"] == "no"  # an .npz has only anonymous numbers
    assert rows[2]["note"] == "a warning"
    metrics = json.loads((tmp_path / "scored" / "metrics.json").read_text())
    assert (metrics["cases"], metrics["baselines"]["majority"]["cases"], metrics["rejected"]) == (3, 3, 2)
    assert metrics["pooled"]["accuracy"] == np.mean([row["predicted"] == row["label"] for row in rows[::2]])
    for text in capsys.readouterr().out, (tmp_path / "scored" / "report.html").read_text("utf-8"):
        assert all(part in text for part in ("Rejected: 2 of 5 cases", "no contrast bolus", "a warning"))


@pytest.mark.parametrize("case_count", [1, 2])
def test_predict_succeeds_when_all_cases_are_rejected(bolus_run, tmp_path, case_count):
    save_cohort(create_input(["noise"] * case_count), tmp_path / "input.npz")
    here("predict", bolus_run, tmp_path / "input.npz", "--out", tmp_path / "scored")
    assert [row["predicted"] for row in read_csv(tmp_path / "scored" / "predictions.csv")] == [""] * case_count
    assert not (tmp_path / "scored" / "metrics.json").exists()
    assert "Most probable" not in (tmp_path / "scored" / "report.html").read_text("utf-8")


def test_new_frame_size_is_noted_for_pixel_sizes(bolus_run):
    cohort = create_input(["bolus"] * 2, patients=("a", "b"))
    cohort = replace(cohort, acquisition=(ACQUISITION, replace(ACQUISITION, frame_height=320, frame_width=512)))
    assert Predictor(bolus_run).score(cohort).format_notes() == ("", FRAME_SIZE_NOTE)


@pytest.mark.parametrize("is_legacy_run", [False, True])
def test_training_patient_id_is_reported(bolus_run, tmp_path, is_legacy_run):
    ignored = shutil.ignore_patterns("patients.json" if is_legacy_run else "predictions.csv")
    predictor = Predictor(shutil.copytree(bolus_run, tmp_path / "run", ignore=ignored))
    result = predictor.score(create_input(["bolus"] * 3, patients=("secret name 7", "Secret Name 90", "other")))
    assert (result.seen, result.testable.tolist()) == (("patient", "no", "no"), [False, True, True])

    result = predictor.score(create_input(["bolus"] * 4, patients=tuple(f"Secret Name {n}" for n in range(31, 35))))
    assert result.testable.all()
    assert [row["patient_id_in_training"] for row in result.rows()] == ["yes", "yes", "no", "no"]
    assert result.format_notes() == (SHARED_ID_NOTE, SHARED_ID_NOTE, "", "")


def test_find_serial_ids_requires_dense_numbering():
    assert find_serial_ids(["p1", "p2", "p4", "q1", "Smith", "8812345", "0412377", "7734510"]) == {"p1", "p2", "p4"}
    assert find_serial_ids(["p3", "p30", "p31", "p32"]) == set()


def test_init_rejects_training_patient_id(bolus_run):
    init = open_initial_weights(bolus_run, 0, "size")
    patient_id = next(
        name for name in cohort_of().cases.patients if hash_patient_id(name) in init.fold.load_patient_hashes()
    )
    with pytest.raises(InputError, match="the `patient` of 1 case"):
        init.require_unseen(cohort_of(2, seed=1, patients=(patient_id, "other")).cases)


def test_legacy_model_infers_bolus_requirement():
    model = open_model(STORED / "run")
    assert get_training_record(model, model.folds[0]).content_ranges == BOLUS_RANGES
    cohort = open_cohort(STORED / "cohort.npz")
    assert cohort.get_metadata() == {}
    arrivals = np.where(np.arange(len(cohort.cases)) == 1, np.nan, 10).astype(np.float32)
    result = Predictor(STORED / "run").score(replace(cohort, arrivals=arrivals))
    assert np.flatnonzero(result.rejected).tolist() == [1] and result.screening.is_missing_statistics


def test_legacy_model_infers_ranges_from_explanations(tiny, tmp_path):
    model = open_model(shutil.copytree(tiny / "run", tmp_path / "run", ignore=shutil.ignore_patterns("training.json")))
    model = replace(model, description=replace(model.description, simulated=False))
    inferred = get_training_record(model, model.folds[0]).content_ranges
    recorded = open_model(tiny / "run").folds[0].training_record.content_ranges
    assert inferred["enhancement"] == pytest.approx(recorded["enhancement"], abs=0.1)


def test_model_without_record_scores_with_note(bolus_run, tmp_path):
    run = shutil.copytree(bolus_run, tmp_path / "run", ignore=shutil.ignore_patterns("training.json"))
    result = Predictor(run).score(create_input(["bolus", "bmode"], patients=("a", "b")))
    assert not result.rejected.any() and result.screening.is_missing_frame_sizes
    assert [note.partition(":")[0] for note in result.format_notes()] == ["", "not a contrast study"]


def test_stored_model_without_key_frame_rule_uses_histogram():
    record = json.loads((STORED / "run" / "config.json").read_text())["model"]
    del record["preprocessing"]["key_frame_rule"]
    assert ModelDescription.from_record(record).preprocessing.key_frame_rule == "histogram"


def test_planner_keeps_key_frame_rule_of_existing_run(tmp_path):
    def resolve_rule(output_directory):
        return Planner(RunSettings(out=output_directory), frozenset()).settled({}).preprocessing.key_frame_rule

    shutil.copytree(STORED / "run", tmp_path / "sweep" / "runs" / "first")
    directories = STORED / "run", tmp_path / "sweep", tmp_path / "new"
    assert [resolve_rule(directory) for directory in directories] == ["histogram", "histogram", "bolus"]
    planner = Planner(RunSettings(out=tmp_path / "sweep"), frozenset())
    assert planner.settled({"model": "hitan-time"}).preprocessing.key_frame_rule == "arrival"


def test_detection_failures_reject_by_majority(bolus_run, monkeypatch):
    cohort, predictor = create_input(["bolus"] * 2, patients=("a", "b")), Predictor(bolus_run)
    by_fold = [Predictor(bolus_run, fold).score(cohort).predictions.probabilities[0] for fold in (1, 2)]
    failures = np.array([[True, True], [False, True], [False, False]])
    monkeypatch.setattr(predictor, "_find_detection_failures", lambda cohort: failures)
    result = predictor.score(cohort)
    assert result.format_notes() == ("", "rejected: the detector found no nodule in 2 of 3 folds")
    np.testing.assert_allclose(result.predictions.probabilities[0], np.mean(by_fold, axis=0))


def test_private_files_are_owner_only(tiny):
    for name in "cohort.npz", "run/fold_0/explanations.json", "run/fold_0/patients.json", "run/report.html":
        assert stat.S_IMODE((tiny / name).stat().st_mode) == 0o600


def test_imported_export_rejects_invalid_cines_and_recognises_copies(tiny, tmp_path):
    name = json.loads((tiny / "run" / "splits.json").read_text())[0]["train"][0]
    (row,) = (row for row in read_csv(tiny / "phantom" / "manifest.csv") if row["case"] == name)
    with av.open(str(tiny / "phantom" / row["cine"])) as container:
        frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    cines = {"black": [0 * frames[0]] * 4, "copy": frames[:-9], "no-bolus": frames[:4] * 4}
    lines = ["case,cine,mask,mm_per_pixel"]
    for case, content in cines.items():
        write_video(tmp_path / f"{case}.mp4", content, fps=1)
        lines.append(f"{case},{case}.mp4,{tiny / 'phantom' / row['mask']},{row['mm_per_pixel']}")
    (tmp_path / "input.csv").write_text("\n".join(lines))

    here("port", "export", tiny / "run", "--fold", 0, "--to", "torch", "--out", tmp_path / "export")
    assert hash_patient_id(row["patient"]).encode() not in (tmp_path / "export").read_bytes()
    here("port", "import", tmp_path / "export", "--out", tmp_path / "model")
    here(
        "predict",
        tmp_path / "model",
        tmp_path / "input.csv",
        "--out",
        tmp_path / "scored",
        "--cache",
        tmp_path / "cache",
    )
    black, copy, no_bolus = read_csv(tmp_path / "scored" / "predictions.csv")
    assert (black["case"], black["predicted"], black["note"]) == (
        "black",
        "",
        "rejected: the cine shows no ultrasound image",
    )
    assert copy["predicted"] and copy["seen_in_training"] == "cine"
    assert not no_bolus["predicted"] and "no contrast bolus" in no_bolus["note"]
    assert "Rejected: 2 of 3 cases" in (tmp_path / "scored" / "report.html").read_text("utf-8")

    cohort = open_cohort(tiny / "cohort.npz")
    cohort = replace(cohort, cases=replace(cohort.cases, contents=cohort.cases.names))  # as if every file were recoded
    init = open_initial_weights(tmp_path / "model", 0, "hitan")
    plan = make_plan(CohortSource.of(cohort), Experiment(folds=3), init)
    with pytest.raises(InputError, match=f"has learned from {len(init.fold.learned_from)} cases"):
        plan.require_unseen(cohort)


def test_real_stills_pass_and_lung_clip_is_rejected(tiny, real_data, tmp_path):
    predictor = Predictor(tiny / "run", cache=tmp_path)
    for path in (real_data / "thyroid-ceus").glob("case-*"):
        assert predictor.predict(path, mask=path / "mask.png", mm_per_pixel=0.1).rows()[0]["predicted"]
    result = predictor.predict(real_data / "lung/videos/patient_10_L1.mp4", box=(250, 200, 60, 40), mm_per_pixel=0.1)
    assert "no contrast bolus" in result.rows()[0]["note"]
