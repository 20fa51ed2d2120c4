import subprocess
import sys
import tracemalloc
from functools import cache
from itertools import combinations

import av
import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from data_pipeline.cines import open_cine
from data_pipeline.cines.base import luma
from data_pipeline.signatures import SignatureBuilder, builder, find_copies, matching
from data_pipeline.signatures.encoding import KEYPOINT, MAX_KEYPOINTS, STILL_FRAME, decode_signature, encode_signature
from data_pipeline.signatures.verification import score_pair
from data_pipeline.views import find_views
from tests.data_pipeline.builders import speckle, write_video

HEIGHT, WIDTH = 112, 128


@cache
def generate_cine(seed, frame_count=48):
    """Cines of all seeds share their anatomy and bolus curve, and differ only in their speckle."""
    random = np.random.default_rng(seed)
    anatomy = speckle(np.random.default_rng(1000), HEIGHT, WIDTH, grain=4)
    levels = np.interp(np.linspace(0, 1, frame_count), [0, 0.1, 0.3, 1], [40, 40, 300, 150])
    return (
        np.stack([level * anatomy * speckle(random, HEIGHT, WIDTH) for level in levels]).clip(0, 255).astype(np.uint8)
    )


def compute_signature(frames, area=None):
    signature_builder = SignatureBuilder(np.ones(frames[0].shape, bool) if area is None else area)
    for frame in frames:
        signature_builder.add(frame)
    return signature_builder.finish()


@cache
def get_signature(seed):
    return compute_signature(generate_cine(seed))


def recode_frames(path, frames, crf=28):
    write_video(path, [cv2.cvtColor(frame, cv2.COLOR_GRAY2RGB) for frame in frames], fps=10, options={"crf": str(crf)})
    with av.open(str(path)) as container:
        return np.stack([frame.to_ndarray(format="gray") for frame in container.decode(video=0)])


def resize_frames(frames, width, height):
    return np.stack([cv2.resize(frame, (width, height), interpolation=cv2.INTER_AREA) for frame in frames])


def draw_overlays(frames):
    """Static text, a running timer and a blinking label."""
    frames = frames.copy()
    for index, frame in enumerate(frames):
        for text, row in (("DOE JOHN 1957", 20), (f"00:{index:02}", 55), ("RIGHT LOBE", 100)):
            cv2.putText(frame, text, (10, row), cv2.FONT_HERSHEY_SIMPLEX, 0.45, 255)
        if index % 10 == 5:
            cv2.putText(frame, "FLASH", (70, 75), cv2.FONT_HERSHEY_SIMPLEX, 0.45, 255)
    return frames


def add_artefacts(frames):
    """Two flashes, a frozen stretch and a black tail."""
    frames = frames.copy()
    frames[[15, 25]] = (1.5 * frames[[15, 25]] + 120).clip(0, 255)
    frames[30:36], frames[42:] = frames[30], 0
    return frames


TRANSFORMS = {
    "recoded": lambda frames: frames,
    "trimmed": lambda frames: frames[20:30],
    "cropped": lambda frames: frames[:, 20:-4, 8:-20],
    "cropped_in_height": lambda frames: frames[:, :70],
    "halved": lambda frames: resize_frames(frames, 64, 56),
    "enlarged": lambda frames: resize_frames(frames, 320, 280),
    "stretched": lambda frames: resize_frames(frames, 128, 128),
    "dropped_frames": lambda frames: frames[np.random.default_rng(0).random(len(frames)) < 0.4],
    "repeated_frames": lambda frames: frames.repeat(3, axis=0),
    "gamma": lambda frames: (255 * (frames / 255) ** 0.6).astype(np.uint8),
    "overlaid": draw_overlays,
    "combined": lambda frames: resize_frames(draw_overlays(frames)[8:40:2, 12:, :-16], 84, 74),
}


@pytest.mark.parametrize("kind", TRANSFORMS)
def test_copy_matches_only_its_original(tmp_path, kind):
    copy = compute_signature(recode_frames(tmp_path / "copy.mp4", TRANSFORMS[kind](generate_cine(1))))
    assert find_copies([copy], [get_signature(seed) for seed in range(3)]) == [(0, 1)]


def test_shared_bolus_artefacts_and_overlays_score_below_threshold(tmp_path):
    cines = [recode_frames(tmp_path / "a.mp4", draw_overlays(add_artefacts(generate_cine(seed)))) for seed in range(6)]
    pairs = combinations([decode_signature(compute_signature(cine)) for cine in cines], 2)
    assert max(score_pair(*pair) for pair in pairs) < matching.MIN_SCORE


@pytest.mark.parametrize("frame_count", [1, 2, 7])
def test_short_cine_matches_only_its_copy(tmp_path, frame_count):
    cines = [draw_overlays(generate_cine(seed)[20 : 20 + frame_count]) for seed in range(4)]
    cines.append(recode_frames(tmp_path / "copy.mp4", resize_frames(cines[2], 96, 84), crf=20))
    assert find_copies([compute_signature(cine) for cine in cines]) == [(2, 4)]


@pytest.mark.parametrize("gains", [np.ones(20), np.linspace(0.2, 1, 20)], ids=["frozen", "fading_in"])
def test_static_cine_matches_after_recoding(tmp_path, gains):
    cines = [(gains[:, None, None] * generate_cine(seed)[20]).astype(np.uint8) for seed in range(2)]
    cines.append(recode_frames(tmp_path / "copy.mp4", cines[0]))
    assert find_copies([compute_signature(cine) for cine in cines]) == [(0, 2)]


def test_long_cine_matches_excerpt_in_bounded_memory(monkeypatch):
    monkeypatch.setattr(builder, "BUFFER_FRAMES", 64)
    frames = np.random.default_rng(0).integers(256, size=(2000, 64, 64), dtype=np.uint8)
    signature_builder = SignatureBuilder(np.ones((64, 64), bool))
    tracemalloc.start()
    for frame in frames:
        signature_builder.add(frame)
    retained_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    signature = signature_builder.finish()
    assert retained_bytes < frames.nbytes / 4
    assert len(signature) < 4096
    assert find_copies([compute_signature(frames[part]) for part in (np.s_[:400], np.s_[1500:])], [signature]) == [
        (0, 0),
        (1, 0),
    ]


def test_pixels_outside_area_do_not_affect_signature():
    area = np.zeros((HEIGHT, WIDTH), bool)
    area[30:, 11:] = True
    frames = generate_cine(0)[:12]
    signature = compute_signature(frames * area, area)
    assert signature
    assert compute_signature(np.where(area, frames, generate_cine(1)[:12]), area) == signature


def test_dynamic_cine_stores_no_still_keypoints():
    assert STILL_FRAME not in decode_signature(compute_signature(draw_overlays(generate_cine(0))))["frame"]


@pytest.mark.parametrize("level", [0, 128, 255])
def test_uniform_cine_has_empty_signature(level):
    assert compute_signature(np.full((5, HEIGHT, WIDTH), level, np.uint8)) == b""


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(1, 300), st.integers(1, 300), st.integers(0, 3), st.sampled_from([0, 0.5, 1]))
def test_any_view_shape_gives_valid_signature(height, width, frame_count, area_fraction):
    random = np.random.default_rng(0)
    frames = random.integers(256, size=(frame_count, height, width), dtype=np.uint8)
    signature = compute_signature(frames, random.random((height, width)) < area_fraction)
    assert len(decode_signature(signature)) <= MAX_KEYPOINTS


def test_find_copies_index_conventions():
    first, second = get_signature(0), get_signature(1)
    assert find_copies([first, b"", second, first, b"", first]) == [(0, 3), (0, 5), (3, 5)]
    assert find_copies([second, b"", first, first], [first, b"", second, second]) == [(0, 2), (0, 3), (2, 0), (3, 0)]
    assert find_copies([first, first], []) == find_copies([]) == find_copies([b""], [b""]) == []


def test_every_one_of_many_identical_signatures_is_paired():
    signature = encode_signature([decode_signature(get_signature(0))[:40]])
    assert {second for _, second in find_copies([signature] * 30)} == set(range(1, 30))


def test_large_cohort_verifies_few_pairs(monkeypatch):
    random, verified_pairs = np.random.default_rng(0), []
    monkeypatch.setattr(matching, "score_pair", lambda *pair: verified_pairs.append(pair) or score_pair(*pair))
    signatures = [b"\x01" + random.bytes(MAX_KEYPOINTS * KEYPOINT.itemsize) for _ in range(300)]
    assert find_copies([get_signature(0), *signatures, compute_signature(generate_cine(0)[9:])]) == [(0, 301)]
    assert len(verified_pairs) < len(signatures)


@pytest.mark.parametrize(
    ("signature", "message"),
    [
        (b"\x02" + bytes(12), "version 2"),
        (b"\x01", "has 1 bytes"),
        (b"\x01" + bytes(13), "has 14 bytes"),
        (b"\x01" + bytes(12 * 321), "1 to 320 records"),
    ],
    ids=["version", "no_records", "truncated", "too_long"],
)
def test_malformed_signature_raises_value_error(signature, message):
    with pytest.raises(ValueError, match=message):
        find_copies([], [signature])


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.binary(min_size=12, max_size=12), min_size=1, max_size=8), st.integers(1, 40))
def test_arbitrary_records_match_no_cine(records, repeat_count):
    signature = b"\x01" + b"".join(records) * repeat_count
    assert find_copies([signature, signature, get_signature(0)]) == []


def test_find_copies_imports_without_opencv():
    code = "import sys; from data_pipeline.signatures import find_copies; sys.exit('cv2' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_lung_cines_match_only_their_copies(real_data, tmp_path):
    originals, copies = [], []
    for path in sorted((real_data / "lung/videos").iterdir())[:8]:
        cine = open_cine(path)
        view = find_views(cine.sample()).contrast
        frames = np.stack([luma(frame.rgb()[view.box.slices]) for frame in cine.frames()])
        originals.append(compute_signature(frames, view.area))
        copies.append(
            compute_signature(recode_frames(tmp_path / "copy.mp4", resize_frames(frames[10:, 20:, 20:], 200, 200)))
        )
    assert find_copies(originals) == []
    assert find_copies(copies, originals) == [(index, index) for index in range(8)]
