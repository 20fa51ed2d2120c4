import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from data_pipeline.cines import open_cine
from data_pipeline.cines.base import ArrayFrame, Timeline, luma
from data_pipeline.errors import InputError
from data_pipeline.preparation.key_frames import LargestChanges
from data_pipeline.preparation.scan import peak_frame, scan
from data_pipeline.settings import CineFlags, Preprocessing
from data_pipeline.views import find_views
from tests.data_pipeline.builders import RIGHT, prepared, screen, write_folder

VIEWS = find_views(screen())
EVEN = Preprocessing(key_frames=5, key_frame_rule="even")


class MadeUpCine:
    """Flat frames of given greys at 15 a second, whose container may promise another count."""

    def __init__(self, greys, promised=None):
        self.greys, self.count = greys, promised or len(greys)

    def timeline(self):
        return Timeline(self.count, np.arange(self.count) / 15)

    def frames(self):
        yield from (ArrayFrame(np.full((240, 320, 3), grey, np.uint8)) for grey in self.greys)
        self.count = len(self.greys)


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(st.lists(st.lists(st.integers(0, 4), min_size=3, max_size=3), min_size=1, max_size=40), st.integers(1, 12))
def test_streaming_selection_equals_the_definition(histograms, count):
    histograms = np.array(histograms, np.float32)
    changes = LargestChanges(count)
    for index, histogram in enumerate(histograms):
        changes.add(index, f"frame {index}", histogram)
    padded = np.pad(histograms, ((2, 2), (0, 0)), mode="edge")
    scores = np.abs(padded[4:] - padded[:-4]).sum(axis=1)
    assert changes.finish() == {i: f"frame {i}" for i in np.argsort(np.negative(scores), kind="stable")[:count]}


def test_key_frames_bunch_in_the_wash_in():
    greys = [0] * 100 + list(range(4, 204, 4)) + [200] * 100
    assert set(scan(MadeUpCine(greys), VIEWS, CineFlags(), Preprocessing(), None).keys) <= set(range(98, 152))


@pytest.mark.parametrize("promised", [20, 41, 90])
def test_even_key_frames_span_the_frames_that_really_decode(promised):
    assert sorted(scan(MadeUpCine([9] * 41, promised), VIEWS, CineFlags(), EVEN, None).keys) == [0, 10, 20, 30, 40]


def test_a_flash_is_not_the_peak():
    greys = np.interp(range(600), [0, 100, 250, 599], [0, 0, 180, 60]).round()
    greys[400:415] = 255
    assert abs(peak_frame(scan(MadeUpCine(greys), VIEWS, CineFlags(), Preprocessing(), None)) - 250) <= 15


def test_ten_times_the_frames_take_no_more_memory():
    peaks = []
    for count in (1400, 14000):
        tracemalloc.start()
        scan(MadeUpCine([index % 256 for index in range(count)]), VIEWS, CineFlags(), Preprocessing(), None)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.05 * peaks[0]


@pytest.mark.parametrize("count", [1, 7, 30])
def test_short_cines_repeat_their_frames_evenly(tmp_path, count):
    frames = screen(count=count, enhances=False)
    case = prepared(write_folder(tmp_path / "a", frames))
    repeats = np.bincount(case.key_indices)
    assert len(case.key_indices) == 48 and len(repeats) == count and np.ptp(repeats) <= 1
    assert np.array_equal(case.key_indices, np.sort(case.key_indices))
    assert np.array_equal(case.contrast[-1], luma(frames[-1][RIGHT.slices]))
    np.testing.assert_allclose(
        case.magnitude[-1], np.linalg.norm(frames[-1][RIGHT.slices], axis=-1) / 3**0.5, atol=0.51
    )


def test_the_window_and_time_zero(dual_cine):
    case = prepared(dual_cine, EVEN, start_s=1, end_s=5, injection_s=0.5, mask_frame=0)
    assert case.key_indices.tolist() == [2, 4, 6, 8, 10]
    assert case.times[case.key_indices].tolist() == [0.5, 1.5, 2.5, 3.5, 4.5]
    assert case.reference == 0
    assert prepared(dual_cine, fps=10).times[-1] == pytest.approx(1.1)


def test_the_reference_is_the_rows_frame_or_the_cohorts_or_the_peak(dual_cine):
    assert prepared(dual_cine).reference == np.argmax(
        [f.rgb()[RIGHT.slices].mean() for f in open_cine(dual_cine).frames()]
    )
    assert prepared(dual_cine, Preprocessing(mask_frame=2)).reference == 2
    assert prepared(dual_cine, Preprocessing(mask_frame=2), mask_frame=11).reference == 11


@pytest.mark.parametrize(("flags", "message"), [({"start_s": 60}, "lasts 5.50 s"), ({"mask_frame": 12}, "0 to 11")])
def test_times_and_frames_past_the_end_are_refused(dual_cine, flags, message):
    with pytest.raises(InputError, match=message):
        prepared(dual_cine, **flags)
