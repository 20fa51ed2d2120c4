import stat
from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import pearsonr, spearmanr

from data_pipeline.acquisition import Acquisition
from data_pipeline.check.findings import examine
from data_pipeline.clips.blank_cines import find_blank_cines
from data_pipeline.clips.case_warnings import count_skipped_frames
from data_pipeline.clips.content import measure_content
from data_pipeline.clips.crop import crop_cohort
from data_pipeline.manifest.loading import read_manifest, single_cine
from data_pipeline.metadata import decode_metadata, encode_metadata
from data_pipeline.npz import open_cohort, save_cohort
from data_pipeline.settings import CineFlags, Preprocessing
from tests.data_pipeline.builders import RIGHT, screen, write_video

SETTINGS = Preprocessing(size=16, key_frames=4)


def test_content_statistics_match_known_values():
    baseline, peak = np.random.default_rng(0).integers([[[10]], [[100]]], [[[30]], [[200]]], (2, 16, 16))
    weights = np.array([0, 0, 0.25, 0.5, 0.75, 1, 1])
    frames = np.round(baseline + weights[:, None, None] * (peak - baseline)).astype(np.uint8)
    statistics = measure_content(frames.repeat(3, axis=1).repeat(2, axis=2), 2.0 * np.arange(7))
    correlations = [function(baseline.ravel(), peak.ravel())[0] for function in (pearsonr, spearmanr)]
    assert statistics["enhancement"] == pytest.approx(1 - baseline.mean() / peak.mean(), abs=1e-4)
    assert statistics["pattern_change"] == pytest.approx(1 - np.mean(correlations), abs=1e-4)
    assert statistics["rise_rate"] == pytest.approx(1 / 8, abs=1e-3)
    assert statistics["duration_s"] == 10


def test_content_statistics_ignore_pixels_outside_the_view():
    frames = np.random.default_rng(0).integers(1, 255, (20, 64, 64), np.uint8)
    frames[:, :, :22] = 0
    statistics = measure_content(frames, np.full(20, np.nan))
    assert statistics["structure"] < 0.15
    assert not statistics.keys() & {"rise_rate", "duration_s"}


def test_count_skipped_frames_omits_usable_and_excluded():
    assert count_skipped_frames(np.array([1, 1, 0, 4, 4, 0, 2], np.uint8)) == {"black": 1, "flash": 2}


def test_metadata_survives_npz_round_trip(dual_cine, tmp_path, jobs):
    manifest = single_cine(dual_cine, CineFlags(box=(170, 80, 4, 30), mm_per_pixel=0.1, start_s=1))
    cohort = crop_cohort(manifest, SETTINGS, tmp_path)
    assert cohort.acquisition == (Acquisition(4.5, 2.0, 10, 240, 320, RIGHT.h, RIGHT.w, 0.1, "h264", 0.0),)
    assert cohort.case_warnings == (("the nodule is only 4×30 pixels",),)
    assert cohort.signatures[0] and cohort.content_statistics[0]["enhancement"] > 0.3

    save_cohort(cohort, tmp_path / "cohort.npz")
    assert open_cohort(tmp_path / "cohort.npz").get_metadata() == cohort.get_metadata()
    assert stat.S_IMODE((tmp_path / "cohort.npz").stat().st_mode) == 0o600
    with pytest.raises(ValueError, match="has 1 values; expected 2"):
        decode_metadata(encode_metadata(cohort.get_metadata()), 2)


def test_check_reports_cleanup_without_warning(tmp_path, jobs):
    frames = screen(count=24)
    for frame in frames:
        frame[100, 200:211] = frame[95:106, 205] = 255
    path = write_video(tmp_path / "a.mkv", [*frames, *[0 * frames[0]] * 4], "ffv1", fps=2)
    (finding,) = examine(single_cine(path, CineFlags()).entries, SETTINGS, tmp_path)
    record = finding.as_json()
    assert (record["skipped_frames"], record["problems"]) == ({"black": 4}, [])
    assert 21 <= record["overlay_pixels"] < 300
    assert "4 black" in finding.describe_cleanup()[1]


def test_find_blank_cines_returns_reasons_without_paths(study, jobs):
    write_video(study / "black.mp4", [np.zeros((240, 320, 3), np.uint8)] * 4)
    write_video(study / "no-bolus.mp4", screen(count=6, tint=(1, 1, 1), enhances=False))
    (study / "m.csv").write_text("cine\nblack.mp4\ncines/0.mp4\nno-bolus.mp4")
    reasons = find_blank_cines(read_manifest(study / "m.csv", training=False), replace(SETTINGS, size=8), study)
    assert list(reasons) == [0, 2]
    assert "no ultrasound image" in reasons[0] and "`layout`" in reasons[2] and ".mp4" not in str(reasons)
