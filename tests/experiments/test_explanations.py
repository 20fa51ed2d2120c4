import json
import shutil
from dataclasses import replace

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import softmax

from data_pipeline.clips.crop import crop_cohort
from data_pipeline.cohort import ArrayClips
from data_pipeline.errors import InputError
from data_pipeline.geometry import Box
from data_pipeline.manifest.loading import read_input
from data_pipeline.settings import CineFlags, Preprocessing
from experiments.cohort_source import CohortSource
from experiments.cross_validation.plan import make_plan
from experiments.cross_validation.run import cross_validate
from experiments.explanations import explained_cases
from experiments.explanations.building import explain
from experiments.explanations.choosing import MOST_CASES, combined, comparable, most_telling
from experiments.explanations.storage import EXPLANATIONS
from experiments.methods.interface import Frames
from experiments.methods.network import start_runtime
from experiments.settings.experiment import Experiment
from hitan_jax.settings import Architecture, Execution, Recipe
from tests.data_pipeline.builders import NAME, RIGHT, screen, write_folder, write_mask
from tests.experiments.made_up import cases_of, cohort_of, noisy_predictions, predictions_of, read_csv
from tests.experiments.made_up_frames import frames_of, run_with_frames

NODULE = Box(RIGHT.x + 40, RIGHT.y + 60, 50, 30)


def filmed(folder, frames, gamma=1.2, **flags):
    """One cine, explained as if a network had seen all its 8 key frames and selected the second, fifth and last."""
    folder.mkdir(exist_ok=True)
    write_folder(folder / "cine", frames)
    preprocessing = Preprocessing(size=128, key_frames=8, gamma=gamma, key_frame_rule="even", motion_correction=False)
    cohort = crop_cohort(read_input(folder / "cine", CineFlags(**flags)), preprocessing, folder / "cache")
    selected = np.isin(np.arange(8), (1, 4, 7))[None]
    weighed = Frames(np.arange(8)[None], softmax(3.0 * selected, axis=1), selected)
    predictions, first = predictions_of(cases_of([0]), np.full((1, 4), 0.25)), np.arange(1)
    return explain(cohort, first, predictions, weighed, first)[0]


def with_a_bright_nodule(frames):
    for index, frame in enumerate(frames):
        frame[NODULE.slices] = 100 + 10 * index
    return frames


def share_of_selected_frames_that_tell(out, selection, fold=None):
    """Every frame holds one of eight patterns. Four are the labels', and only three frames of twelve have those."""
    random, cohort = np.random.default_rng(0), cohort_of(200, key_frames=12)
    down, across = np.abs(np.mgrid[:16, :16] - 7.5)
    radius, near, far = np.hypot(down, across), np.minimum(down, across), np.maximum(down, across)
    patterns = [radius < 3, abs(radius - 5) < 1, near < 1, near == far, radius > 8, far > 6, far % 4 < 2, near > 3]
    telling = random.permuted(np.tile(np.arange(12) < 3, (200, 1)), axis=1)
    which = np.where(telling, cohort.cases.labels[:, None], random.integers(4, 8, telling.shape))
    clips = (90 + 60 * np.array(patterns)[which] + random.normal(0, 25, (200, 12, 16, 16))).clip(0, 255)
    cohort = replace(cohort, clips=ArrayClips(clips.astype(np.uint8)), sizes=np.zeros_like(cohort.sizes))

    architecture = Architecture(frames=12, selected_frames=3, selection=selection)
    plan = make_plan(CohortSource.of(cohort), Experiment(folds=3, architecture=architecture, recipe=Recipe(epochs=20)))
    cross_validate(plan, out, start_runtime(Execution()), fold)

    cases = explained_cases(out)
    hits = [telling[cohort.cases.names.index(case.name), case.at[case.shown].astype(int)].mean() for case in cases]
    assert len(hits) > 60
    return np.mean(hits)


def test_a_trained_model_selects_the_frames_that_carry_the_label(tmp_path, no_score_pictures):
    assert share_of_selected_frames_that_tell(tmp_path, Architecture.selection, fold=0) > 0.7  # chance is 0.25


def test_pictures_outline_times_and_curves_are_those_of_the_cine(tmp_path):
    write_mask(tmp_path / "mask.png", NODULE)
    frames = with_a_bright_nodule(screen(count=15))
    case = filmed(tmp_path, frames, gamma=2, mask=tmp_path / "mask.png", fps=2, injection_s=1)
    assert (case.axis, case.at[case.shown].tolist()) == ("seconds", [0, 3, 6])  # frames 2, 8 and 14
    np.testing.assert_allclose(case.pictures()[:, 24:56, 24:56].mean(axis=(1, 2)), [120, 180, 240], atol=1)
    assert case.aspect == pytest.approx(50 / 30)
    (outline,) = case.outlines
    np.testing.assert_allclose([outline.min(axis=0), outline.max(axis=0)], [[0.25] * 2, [0.75] * 2], atol=0.01)
    np.testing.assert_allclose(case.crop_curve, [(frame / 2 - 1, 100 + 10 * frame) for frame in range(0, 15, 2)], 0.03)
    greys = [cv2.cvtColor(frame[RIGHT.slices], cv2.COLOR_RGB2GRAY).mean() for frame in frames]
    np.testing.assert_allclose(case.view_curve, [(frame / 2 - 1, grey) for frame, grey in enumerate(greys)], 0.05)


def test_a_cine_without_timing_counts_in_its_frames(tmp_path):
    case = filmed(tmp_path, screen(count=15))
    assert (case.axis, case.at[case.shown].tolist(), case.outlines) == ("frame", [2, 8, 14], ())
    assert case.aspect == pytest.approx(RIGHT.w / RIGHT.h)


@pytest.mark.parametrize("flags", [{}, {"box": (RIGHT.x, RIGHT.y, 50, 30)}])
def test_no_picture_depends_on_the_name_in_the_banner(tmp_path, flags):
    one, other = (
        filmed(tmp_path / name[:2], screen(name=name), gamma=4, **flags) for name in (NAME, "MUELLER ANNA 1950-01-01")
    )
    assert one.jpegs == other.jpegs


@pytest.mark.parametrize("flags", [{}, {"box": (RIGHT.x + 10, RIGHT.y + 10, 110, 130)}])
def test_a_crop_of_most_of_the_view_is_too_coarse_for_text_over_the_tissue(tmp_path, flags):
    assert filmed(tmp_path, screen(), **flags).pictures().shape == (3, 48, 48)


def test_an_ensemble_shows_the_frames_that_most_folds_selected():
    scores = np.array([[0.97, 0.02, 0.01, 0], [0.1, 0.5, 0.4, 0], [0.1, 0.4, 0.05, 0.45], [0, 0.1, 0.6, 0.3]])
    folds = [Frames(np.arange(4)[None], row[None], (row >= np.sort(row)[-2])[None]) for row in scores]
    assert combined(folds).selected.tolist() == [[False, True, True, False]]  # 2 and 3 tie; 0 has the best mean
    np.testing.assert_allclose(combined(folds).scores, [[0.2925, 0.255, 0.265, 0.1875]])
    assert all((combined([fold]).selected == fold.selected).all() for fold in folds)
    shorter = Frames(np.array([[0, 3]]), np.array([[0.5, 0.5]]), np.array([[True, True]]))
    assert comparable([folds[0], shorter, folds[1]]) == folds[:2]


@settings(deadline=None, derandomize=True, database=None, max_examples=40)
@given(st.integers(1, 200), st.integers(16, 60), st.floats(-2, 5))
def test_the_room_goes_to_the_surest_mistakes_and_to_each_labels_best_example(count, most, skill):
    predictions = noisy_predictions(cases_of(np.arange(count) % 4), np.random.default_rng(count), skill)
    chosen, sureness = most_telling(predictions, most).tolist(), predictions.probabilities.max(axis=1)
    surest = sorted(range(count), key=lambda row: -sureness[row])
    wrong = [row for row in surest if predictions.predicted[row] != row % 4][: 3 * most // 4]
    best = {row % 4: row for row in reversed(surest) if predictions.predicted[row] == row % 4}
    assert len(set(chosen)) == len(chosen) == min(most, count)
    assert chosen[: len(wrong)] == wrong
    assert set(best.values()) <= set(chosen)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return run_with_frames(cohort_of(), tmp_path_factory.mktemp("run"), folds=3, repeats=2).report.parent


def test_each_prediction_is_explained_by_its_own_fold(run):
    cohort, cases = cohort_of(), {(str(case.fold), case.name): case for case in explained_cases(run)}
    rows = read_csv(run / "predictions.csv")
    assert set(cases) == {(row["fold"], row["case"]) for row in rows}
    for row in rows:
        case, index = cases[row["fold"], row["case"]], cohort.cases.names.index(row["case"])
        frames = frames_of(cohort, [index], case.fold)
        assert (case.label, case.predicted) == (row["label"], row["predicted"])
        np.testing.assert_array_equal(case.scores, frames.scores[0])
        seen = cohort.clips.array[index, frames.keys[frames.selected]]
        assert np.abs(case.pictures() - seen.astype(float)).mean() < 8  # another frame would differ by 22


def test_folds_run_apart_give_the_same_report(run, tmp_path):
    run_with_frames(cohort_of(), tmp_path, fold=4, folds=3, repeats=2)
    assert {case.fold for case in explained_cases(tmp_path)} == {4}
    run_with_frames(cohort_of(), tmp_path, folds=3, repeats=2)
    for name in ("report.html", *(f"fold_{fold}/{EXPLANATIONS}" for fold in range(6))):
        assert (tmp_path / name).read_bytes() == (run / name).read_bytes()


def test_a_run_without_pictures_lists_its_mistakes(run, tmp_path, no_score_pictures):
    shutil.copytree(run, tmp_path, dirs_exist_ok=True)
    for path in tmp_path.rglob(EXPLANATIONS):
        path.unlink()
    page = run_with_frames(cohort_of(), tmp_path, folds=3, repeats=2).report.read_text()
    assert "image/jpeg" not in page
    assert "<figcaption>The most confident mistakes." in page


@pytest.mark.parametrize(
    "damage",
    [{"shown": [99] * 7}, {"jpegs": ["<"] * 7}, {"jpegs": []}, {"at": [1]}, {"axis": "x"}, {"crop_curve": []}],
    ids=str,
)
def test_a_damaged_file_is_named(run, tmp_path, damage):
    shutil.copytree(run, tmp_path, dirs_exist_ok=True)
    record = json.loads((path := tmp_path / "fold_1" / EXPLANATIONS).read_text())
    record["cases"][0] |= damage
    path.write_text(json.dumps(record))
    with pytest.raises(InputError, match=f"{EXPLANATIONS} is damaged"):
        explained_cases(tmp_path)


def test_a_large_cohort_of_incompressible_clips_keeps_a_small_report(tmp_path):
    cohort = cohort_of(2 * MOST_CASES, size=16, key_frames=2)
    noise = np.random.default_rng(0).integers(0, 256, (2, 96, 96), np.uint8)
    cohort = replace(cohort, clips=ArrayClips(np.broadcast_to(noise, (2 * MOST_CASES, 2, 96, 96))))
    report = run_with_frames(cohort, tmp_path, selected=20, folds=3).report
    assert report.read_text().count("<article") == MOST_CASES
    assert len(explained_cases(tmp_path)) < MOST_CASES + 5
    assert report.stat().st_size < 30e6
