from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from data_pipeline import phantom
from data_pipeline.cines.base import luma
from data_pipeline.geometry import Box
from data_pipeline.manifest.loading import read_manifest
from data_pipeline.phantom.lesions import draw_lesions
from data_pipeline.phantom.scene import COMPACT, FULL_SIZE, Scene
from data_pipeline.preparation.alignment import undo


def test_the_default_cohort_has_the_papers_counts():
    lesions = draw_lesions(336, seed=0)
    assert Counter(lesion.label for lesion in lesions) == {"Nodular goiter": 77, "Adenoma": 84, "PTC": 101, "PTMC": 74}
    assert len({lesion.patient for lesion in lesions}) == 325
    assert (FULL_SIZE.width, FULL_SIZE.height, FULL_SIZE.fps, FULL_SIZE.seconds) == (800, 600, 15, 180)


def test_a_types_values_follow_its_distributions():
    lesions = [lesion for lesion in draw_lesions(20_000, seed=1) if lesion.label == "PTC"]
    for name, mean, spread in [
        ("peak_db", -3, 3),
        ("delay_s", 2.2, 2),
        ("gland_arrival_s", 12, 2),
        ("patchy", 0.75, 0.433),
    ]:
        values = [getattr(lesion, name) for lesion in lesions]
        assert (np.mean(values), np.std(values)) == pytest.approx((mean, spread), abs=0.04 * spread)


@pytest.mark.parametrize(("peak_db", "delay_s"), [(3, -2), (-5, 3)])
def test_the_frames_show_the_lesions_values(peak_db, delay_s):
    plain = {"ring": False, "patchy": False, "centre_delay_s": 0, "diameter_mm": 16, "gain_db": 0, "washout": 1}
    scanner = replace(COMPACT, fps=4, seconds=35)
    scene = Scene(replace(draw_lesions(1, 0)[0], peak_db=peak_db, delay_s=delay_s, **plain), scanner)
    views = [luma(frame[scanner.contrast.slices]) for frame in scene.frames()]
    power = 10 ** ((np.array([*map(undo, views, scene.motion)]) / 255 - 1) * 4)
    nodule, gland = scene.mask()[scanner.contrast.slices], np.zeros(views[0].shape, bool)
    gland[25:100, 10:-10] = True
    inside, around = (power[:, region].mean(axis=1) for region in (nodule, gland & ~nodule))
    assert 10 * np.log10(inside.max() / around.max()) == pytest.approx(peak_db, abs=1)
    half_rises = [scene.times[np.argmax(curve > curve.max() / 2)] for curve in (inside, around)]
    assert half_rises[0] - half_rises[1] == pytest.approx(delay_s, abs=0.75)
    assert max(Box.around(nodule)[2:]) * scanner.mm_per_pixel == pytest.approx(16, abs=0.75)


def test_the_command_and_the_cache_write_the_same_simulated_cohort(tmp_path, capsys):
    phantom.main([str(tmp_path / "a"), "--cases", "4", "--seed", "3"])
    written = read_manifest(capsys.readouterr().out.strip())
    path = phantom.ensure_phantom(tmp_path / "cache", cases=4, seed=3)
    assert written.cases.simulated and written.cases.contents == read_manifest(path).cases.contents
    assert len(written.cases.hierarchy.labels) == 4 and written.sources[0].spacing == (0.36, 0.36)
    stamp = path.stat().st_mtime_ns
    assert phantom.ensure_phantom(tmp_path / "cache", cases=4, seed=3).stat().st_mtime_ns == stamp
    with pytest.raises(SystemExit, match="2"):
        phantom.main([str(tmp_path / "a")])
    assert "already holds something" in capsys.readouterr().err
