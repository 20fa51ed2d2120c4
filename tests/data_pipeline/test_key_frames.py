"""The rule `bolus` and the frame statuses, on seeded cines whose artefacts are known."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from data_pipeline.cines.base import ArrayFrame, Timeline, evenly
from data_pipeline.geometry import Box
from data_pipeline.phantom.artefacts import Artefacts
from data_pipeline.phantom.lesions import draw_lesions
from data_pipeline.phantom.scene import COMPACT, Scene
from data_pipeline.preparation import key_frames
from data_pipeline.preparation.frame_status import FrameStatus
from data_pipeline.preparation.scan import peak_frame, scan
from data_pipeline.settings import CineFlags, Preprocessing
from data_pipeline.views import View, Views
from tests.data_pipeline.builders import prepared, write_video

SIDE = 16
CONTRAST, BMODE = (View(Box(x, 0, SIDE, SIDE), np.ones((SIDE, SIDE), bool)) for x in (0, SIDE))
SINGLE, DUAL = Views(CONTRAST, None, False), Views(CONTRAST, BMODE, False)


class SpeckleCine:
    """Fresh speckle at the given mean levels. Frames where `frozen` is true repeat the previous one."""

    def __init__(self, times, contrast, bmode=90, frozen=False, timed=True):
        levels = np.stack(np.broadcast_arrays(contrast, bmode, times)[:2], axis=1).repeat(SIDE, axis=1)
        speckle = np.random.default_rng(0).uniform(0.8, 1.2, (len(times), SIDE, 2 * SIDE))
        sources = np.maximum.accumulate(np.where(frozen, 0, np.arange(len(times))))
        self.pixels = (levels[:, None] * speckle).clip(0, 255).astype(np.uint8)[sources]
        self.times, self.pass_count = times if timed else None, 0

    def timeline(self):
        return Timeline(len(self.pixels), self.times)

    def frames(self):
        self.pass_count += 1
        return (ArrayFrame(np.dstack([pixels] * 3)) for pixels in self.pixels)


def compute_bolus(times, arrival, rise=8.0, baseline=15.0):
    elapsed = np.maximum(times - arrival, 0)
    return baseline + 110 * np.where(elapsed < rise, elapsed / rise, 0.3 + 0.7 * np.exp((rise - elapsed) / 35))


def is_within(times, start, duration):
    return (times >= start) & (times < start + duration)


def scan_cine(cine, views=SINGLE):
    scanned = scan(cine, views, CineFlags(), Preprocessing(), None)
    assert all(np.array_equal(frame.rgb()[..., 0], cine.pixels[index]) for index, frame in scanned.keys.items())
    assert len(scanned.plan.keys) == 48 and set(scanned.plan.keys) == set(scanned.keys)
    return scanned, np.array(scanned.plan.keys)


@pytest.mark.parametrize(("fps", "idle_s"), [(2, 12), (7.5, 100), (15, 5), (15, 60), (30, 12)])
def test_key_times_are_independent_of_frame_rate_and_idle_start(fps, idle_s):
    times = np.arange(0, idle_s + 120, 1 / fps)
    cine = SpeckleCine(times, compute_bolus(times, idle_s))
    elapsed = times[scan_cine(cine)[1]] - idle_s
    start = 0.8 - 2  # a tenth of the rise, less the lead
    expected = start + 10 * np.expm1(np.linspace(0, np.log1p((120 - start) / 10), 48))
    assert (np.abs(elapsed - expected) <= 0.6 * np.gradient(expected) + 0.5 / fps).all()
    before, wash_in, peak, wash_out = np.histogram(elapsed, [-np.inf, 0, 6, 16, np.inf])[0]
    assert before <= 4 and min(wash_in, peak) >= 7 and wash_out >= 20
    assert cine.pass_count == 1


@pytest.mark.parametrize("fps", [1, 4, 15])
@pytest.mark.parametrize("seed", range(3))
def test_artefacts_are_classified_and_skipped(fps, seed):
    rng, times = np.random.default_rng([seed, fps]), np.arange(0, 170, 1 / fps)
    arrival = rng.uniform(8, 15)
    flash_s, lift_s, freeze_s = rng.permutation([35, 70, 105]) + rng.uniform(0, 8, 3)
    flash, lift = is_within(times, flash_s, max(0.5, 1 / fps)), is_within(times, lift_s, rng.uniform(2, 20))
    frozen, black = is_within(times, freeze_s, rng.uniform(3, 15)), (times >= 150) | (times < 2)
    levels = compute_bolus(times, arrival, rng.uniform(5, 12))
    levels = np.where(times > flash_s, levels * (1 - 0.85 * np.exp(-abs(times - flash_s - 0.5) / 2)), levels)
    cine = SpeckleCine(times, np.select([flash, lift, black], [230, 6, 0], levels), frozen=frozen)
    scanned, keys = scan_cine(cine)
    expected = {"FLASH": flash | is_within(times, flash_s, 2), "PROBE_LIFT": lift, "FROZEN": frozen, "BLACK": black}
    for name, flags in expected.items():
        assert (scanned.status[flags] == FrameStatus[name]).all(), name
        assert not flags[keys].any(), name
    is_clean = ~(lift | frozen | black | is_within(times, flash_s, 8))
    assert (scanned.status[is_clean] == FrameStatus.USABLE).all()
    assert scanned.arrival == pytest.approx(arrival + 0.85, abs=0.7) and times[keys[-1]] > 145
    assert cine.pass_count == 1


def test_bmode_reveals_a_probe_lift_with_unchanged_contrast_brightness():
    times = np.arange(0, 80, 0.2)
    cine = SpeckleCine(times, compute_bolus(times, 10), bmode=np.where(is_within(times, 40, 15), 15, 90))
    assert not is_within(times[scan_cine(cine, DUAL)[1]], 40.5, 14).any()


@pytest.mark.parametrize(
    ("interval", "level"), [((0, 8), 150), ((2, 6), 150), ((90, 30), 190)], ids=["start", "after-contact", "end"]
)
def test_a_brighter_mode_before_or_after_does_not_replace_the_bolus(interval, level):
    times = np.arange(0, 120, 0.2)
    scanned, keys = scan_cine(
        SpeckleCine(times, np.where(is_within(times, *interval), level, compute_bolus(times, 20)))
    )
    assert scanned.arrival == pytest.approx(20.8, abs=0.4) and is_within(times[keys], 20, 8).sum() >= 8
    assert interval[0] > 20 or times[peak_frame(scanned)] == pytest.approx(28, abs=2)


@pytest.mark.parametrize("fps", [1, 15])
@pytest.mark.parametrize("change", ["halved-gain", "long-flash", "bmode-interval", "bmode-tail"])
def test_changes_of_gain_or_mode_keep_the_wash_in_and_wash_out(change, fps):
    times = np.arange(0, 120, 1 / fps)
    levels = 8 + (compute_bolus(times, 15, baseline=0) * (0.3 if change == "bmode-tail" else 1))
    is_bright = is_within(times, *{"long-flash": (50, 3), "bmode-interval": (50, 10)}.get(change, (0, 0)))
    levels = np.where(is_bright | ((change == "bmode-tail") & (times > 100)), 170, levels)
    scanned, keys = scan_cine(SpeckleCine(times, np.where((change == "halved-gain") & (times > 40), 0.45, 1) * levels))
    assert scanned.arrival == pytest.approx(15.8, abs=0.3) and times[keys[-1]] > 115 and not is_bright[keys].any()


def test_a_gain_step_or_a_replenishment_is_no_arrival():
    times = np.arange(0, 120, 0.2)
    replenished = compute_bolus(times, -10) * np.where(times > 60, 1 - 0.9 * np.exp(-abs(times - 60) / 3), 1)
    for levels in np.where(times > 110, 80, 60), replenished:
        assert np.isnan(scan_cine(SpeckleCine(times, levels))[0].arrival)


def test_a_noise_free_black_baseline_is_usable():
    times = np.arange(0, 60, 0.1)
    scanned, _ = scan_cine(SpeckleCine(times, compute_bolus(times, 10, baseline=0)))
    assert not scanned.status.any() and scanned.arrival == pytest.approx(10.8, abs=0.2)


@pytest.mark.parametrize("timed", [True, False])
def test_frames_are_even_without_a_bolus_or_timing(timed):
    times = np.arange(0, 60, 0.1)
    levels = 70 + 5 * np.sin(times) if timed else compute_bolus(times, 10)
    cine = SpeckleCine(times, levels, timed=timed)
    assert scan_cine(cine)[1].tolist() == evenly(600, 48).tolist() and cine.pass_count == 1
    mostly_frozen = SpeckleCine(times, 70, frozen=times >= 9.95, timed=timed)
    assert scan_cine(mostly_frozen)[1].tolist() == evenly(100, 48).tolist()


def test_repeated_frames_of_a_higher_export_rate_are_not_frozen():
    times = np.arange(0, 30, 1 / 30)
    assert not scan_cine(SpeckleCine(times, compute_bolus(times, 8), frozen=np.arange(900) % 4 > 0))[0].status.any()


def test_a_second_pass_selects_the_same_frames(monkeypatch):
    times = np.arange(0, 100, 0.1)
    cine = SpeckleCine(times, compute_bolus(times, 10))
    buffered = scan_cine(cine)[1]
    monkeypatch.setattr(key_frames, "MAX_BUFFERED_PIXELS", 0)
    assert scan_cine(cine)[1].tolist() == buffered.tolist() and cine.pass_count == 3


def test_scanner_phantom_through_h264(tmp_path):
    scene = Scene(draw_lesions(1, seed=0)[0], replace(COMPACT, fps=15, seconds=50, has_artefacts=True))
    scene.artefacts = Artefacts((30.0,), has_text=True, has_calipers=True, end_time=42)
    frames, options = list(scene.frames()), {"preset": "ultrafast", "g": "15"}
    case = prepared(write_video(tmp_path / "cine.mp4", frames, fps=15, options=options))
    key_times = case.times[case.key_indices]
    assert case.arrival == pytest.approx(scene.lesion.gland_arrival_s, abs=1.5) and 40.5 < key_times[-1] < 42.2
    assert (
        not is_within(key_times, 30, 1.5).any() and (case.frame_status[case.times > 42.2] == FrameStatus.FROZEN).all()
    )
    assert case.registered.all()
    is_ink = np.min([frame[COMPACT.contrast.slices].max(axis=-1) for frame in frames[:120:15]], axis=0) > 200
    assert is_ink.sum() > 100 and case.overlay_mask[0][is_ink].all()
    assert case.overlay_mask[0].mean() < 0.15 and not case.overlay_mask[1].any()


@pytest.mark.skipif("HITAN_REAL_DATA" not in os.environ, reason="HITAN_REAL_DATA is unset")
def test_real_lung_cine_skips_only_its_black_start():
    case = prepared(Path(os.environ["HITAN_REAL_DATA"], "lung/videos/patient_26_L1.mp4"))
    assert case.frame_status.tolist() == [FrameStatus.BLACK] * 2 + [FrameStatus.USABLE] * 58
    assert np.isnan(case.arrival) and case.key_indices.tolist() == (2 + evenly(58, 48)).tolist()
