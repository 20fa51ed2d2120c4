import math

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from PIL import Image

from data_pipeline.perfusion.flow import optical_flow
from data_pipeline.perfusion.watershed import accumulation, flow_directions, runoff, threshold
from tests.data_pipeline.builders import speckle

WAYS = {1: (0, 1), 2: (1, 1), 4: (1, 0), 8: (1, -1), 16: (0, -1), 32: (-1, -1), 64: (-1, 0), 128: (-1, 1)}
ROWS, COLUMNS = np.indices((7, 9))


def literal(heights):
    """The supplement's Eq. 1 cell by cell, and a walk downhill from every cell."""
    codes, upstream = np.zeros(heights.shape, int), np.zeros(heights.shape, int)
    for (row, column), height in np.ndenumerate(heights.astype(float)):
        angles = {0: 0.0}
        for code, (down, right) in WAYS.items():
            if 0 <= row + down < heights.shape[0] and 0 <= column + right < heights.shape[1]:
                angles[code] = math.atan((height - heights[row + down, column + right]) / math.hypot(down, right))
        codes[row, column] = max(angles, key=angles.get)
    for row, column in np.ndindex(heights.shape):
        while codes[row, column]:
            row, column = np.add((row, column), WAYS[codes[row, column]])
            upstream[row, column] += 1
    return codes, upstream, 255 * (upstream >= min(upstream.max() / 2, np.median(upstream)))


@settings(derandomize=True, database=None, deadline=None, max_examples=80)
@given(
    st.sampled_from([2, 255]).flatmap(
        lambda top: arrays(
            np.uint8, array_shapes(min_dims=2, max_dims=2, max_side=9), elements=st.integers(0, top), fill=st.nothing()
        )
    )
)
def test_the_watershed_equals_its_literal_definition(heights):
    codes, upstream, network = literal(heights)
    assert np.array_equal(flow_directions(heights), codes)
    assert np.array_equal(accumulation(flow_directions(heights)), upstream)
    assert np.array_equal(runoff(heights, least=0), network)
    assert np.array_equal(runoff(heights), network * (upstream > 0))


@pytest.mark.parametrize("code", WAYS)
def test_a_plane_drains_down_its_slope(code):
    down, right = WAYS[code]
    assert (flow_directions(-down * ROWS - right * COLUMNS)[1:-1, 1:-1] == code).all()


def test_a_slope_a_bowl_and_a_valley_gather_what_lies_above():
    assert np.array_equal(accumulation(flow_directions(-COLUMNS)), COLUMNS)
    bowl = flow_directions(np.hypot(ROWS - 3, COLUMNS - 4))
    assert np.argwhere(bowl == 0).tolist() == [[3, 4]] and accumulation(bowl)[3, 4] == 62
    valley = accumulation(flow_directions(10 * abs(ROWS - 3) - COLUMNS))
    assert valley[3].tolist() == [7 * column + 6 for column in range(9)]


def test_a_flat_drains_nowhere():
    assert not flow_directions(np.ones((5, 5))).any() and not runoff(np.ones((5, 5))).any()


def test_one_river_through_a_whole_frame_is_followed_to_its_end():
    """Walking downhill from every cell would take 10¹⁰ steps."""
    codes = np.ones((400, 360), np.uint8)
    codes[1::2], codes[::2, -1], codes[1::2, 0], codes[-1, 0] = 16, 4, 4, 0
    assert accumulation(codes)[-1, 0] == codes.size - 1


def test_the_threshold_is_the_lesser_of_half_the_largest_and_the_median():
    assert threshold(np.array([[0, 1, 2, 90]])) == 1.5
    assert threshold(np.array([[0, 8, 9, 9]])) == 4.5


def test_the_flow_finds_a_shift_and_nothing_in_a_blank():
    tissue = cv2.convertScaleAbs(speckle(np.random.default_rng(0), 70, 90, grain=2), alpha=255)
    frames = np.stack([tissue[10:51, 10:73], tissue[11:52, 8:71]])
    flow = optical_flow(frames)
    assert np.abs(flow[0, 10:-10, 10:-10] - (2, -1)).max() < 0.1
    assert not flow[1].any() and not optical_flow(np.zeros_like(frames)).any()


def test_the_printed_threshold_marks_all_of_a_real_frame_and_ours_a_network(real_data):
    with Image.open(real_data / "thyroid-ceus/case-a/ceus-24.png") as picture:
        heights = np.linalg.norm(np.asarray(picture.convert("RGB"), float), axis=-1)
    assert runoff(heights, least=0).all() and 0.2 < np.mean(runoff(heights) > 0) < 0.5
