"""The contrast's arrival, the key frames that follow it, and what a cohort keeps of it and of the B-mode view."""

import zipfile
from dataclasses import replace

import numpy as np
import pytest

from data_pipeline.clips.crop import crop_scenes, resized
from data_pipeline.clips.scenes import Scenes
from data_pipeline.errors import InputError
from data_pipeline.manifest.loading import single_cine
from data_pipeline.npz import open_cohort, save_cohort
from data_pipeline.preparation.arrival import arrival_time, thinning
from data_pipeline.preparation.case import prepare_case
from data_pipeline.settings import CineFlags, Preprocessing
from tests.data_pipeline.builders import RIGHT, screen, write_video

SETTINGS = Preprocessing(size=16, key_frames=8, key_frame_rule="arrival")
NODULE = (RIGHT.x + 40, RIGHT.y + 50, 40, 30)


def bolus(random, fps):
    """Times, brightness, and when a tenth of the rise is passed."""
    times, (start, rise) = np.arange(0, 80, 1 / fps), random.uniform((8, 5), (20, 15))
    grey = np.interp(times, [start, start + rise, start + rise + 4, 80], [20, 110, 110, 60])
    return times, grey + random.normal(0, 0.3, len(times)), start + rise / 10


@pytest.mark.parametrize("fps", [2, 15, 60])
def test_the_arrival_is_found_whatever_else_happens(fps):
    random = np.random.default_rng(fps)
    for _ in range(10):
        times, grey, truth = bolus(random, fps)
        found = arrival_time(times, grey)
        assert found == pytest.approx(truth, abs=0.15)
        trimmed = times > truth - 6
        assert arrival_time(times[trimmed] - 7, grey[trimmed]) == pytest.approx(found - 7, abs=1e-6)
        assert arrival_time(times, np.where(times > truth - 2, grey, np.nan)) == pytest.approx(truth, abs=0.15)

        flash = np.where((abs(times - 3) < 0.4) | (abs(times - 60) < 0.4), 255, grey)
        refilled = np.where(times > 55, np.minimum(grey, 20 + 10 * (times - 55)), grey)
        black_start = np.where(times > 0, grey, 0)
        for disturbed in flash, refilled, black_start:
            assert arrival_time(times, disturbed) == pytest.approx(found, abs=0.05)


def test_a_probe_that_touches_the_skin_is_no_arrival():
    times = np.arange(0, 80, 0.1)
    assert arrival_time(times, np.interp(times, [2, 2.2, 16, 24], [0, 20, 20, 110])) == pytest.approx(16.8, abs=0.05)


def test_there_is_none_without_a_bolus_or_timing():
    times, grey, _ = bolus(np.random.default_rng(0), 5)
    breathing, fading = 70 + 4 * np.sin(times), 100 - times
    for series in (times, breathing), (times, fading), (times, 0 * grey), (times * np.nan, grey), (times[:1], grey[:1]):
        assert np.isnan(arrival_time(*series))


def test_key_frames_thin_out_to_the_last():
    places = thinning(np.arange(2500) / 15, 48)
    assert (places[0], places[-1]) == (0, 2499)
    assert np.diff(places).min() > 5 and np.diff(places)[-1] > 10 * np.diff(places)[0]
    assert thinning(np.zeros(1), 3).tolist() == [0, 0, 0]


def cohort_from(path, **flags):
    """As `predict` makes it, but in this process."""
    manifest = single_cine(path, CineFlags(box=NODULE, **flags))
    prepared = path.with_name(f"{path.stem}{''.join(flags)}.npz")
    prepare_case(manifest.sources[0], SETTINGS).save(prepared)
    return crop_scenes(Scenes((prepared,), (None,), SETTINGS.gamma), manifest.cases, SETTINGS, "px", None)


def views_of(cohort):
    return next(cohort.both_views([np.arange(1)]))


@pytest.fixture(scope="module")
def filmed(tmp_path_factory):
    """A moving cine with 6 s of idle start, coded without loss, and its cohort."""
    shifts = [(round(3 * np.sin(index / 4)), round(2 * np.cos(index / 7))) for index in range(40)]
    frames = screen(count=40, shifts=shifts)
    frames = frames[:5] * 5 + frames
    path = write_video(tmp_path_factory.mktemp("arrival") / "whole.mkv", frames, "ffv1", fps=5)
    return path, frames, cohort_from(path)


def test_trimming_or_naming_the_injection_changes_no_input(filmed):
    path, frames, whole = filmed
    assert whole.arrivals[0] == pytest.approx((25 + 39 * 0.185) / 5, abs=0.1)
    trimmed = write_video(path.with_name("trimmed.mkv"), frames[13:], "ffv1", fps=5)
    for other in cohort_from(trimmed), cohort_from(path, start_s=1.7, injection_s=3.1):
        np.testing.assert_array_equal(views_of(other), views_of(whole))
        np.testing.assert_allclose(other.elapsed, whole.elapsed, atol=2e-3)


def test_the_bmode_crop_shows_the_same_place(filmed):
    contrast, bmode = np.moveaxis(views_of(filmed[2])[0], -1, 0)
    assert np.corrcoef(contrast[4].ravel(), bmode[4].ravel())[0, 1] > 0.95
    assert np.ptp(bmode.mean(axis=(1, 2))) < 2 and np.ptp(contrast.mean(axis=(1, 2))) > 50


def test_a_resized_cohort_is_as_if_cropped_at_that_size(filmed):
    cohort = filmed[2]
    direct = crop_scenes(cohort.scenes, cohort.cases, replace(SETTINGS, size=24), "px", None)
    np.testing.assert_array_equal(views_of(resized(cohort, 24)), views_of(direct))
    assert resized(cohort, 24).preprocessing == direct.preprocessing


def test_an_npz_keeps_both_and_an_older_one_still_opens(filmed, tmp_path):
    cohort, new, old = filmed[2], tmp_path / "new.npz", tmp_path / "old.npz"
    save_cohort(cohort, new)
    np.testing.assert_array_equal(views_of(open_cohort(new)), views_of(cohort))
    np.testing.assert_array_equal(open_cohort(new).elapsed, cohort.elapsed)

    with zipfile.ZipFile(new) as source, zipfile.ZipFile(old, "w") as target:
        for name in source.namelist():
            if not name.startswith(("arrivals", "elapsed", "bmode")):
                target.writestr(name, source.read(name))
    older = open_cohort(old)
    assert (older.arrivals, older.bmode, older.fingerprint) == (None, None, cohort.fingerprint)

    data, bmode = new.read_bytes(), views_of(cohort)[..., 1].tobytes()
    new.write_bytes(data.replace(bmode, bmode[::-1]))
    with pytest.raises(InputError, match="damaged"):
        views_of(open_cohort(new))
