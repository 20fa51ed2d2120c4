"""Overlay removal: what is drawn over the tissue disappears, and echoes stay."""

import os
import stat
from pathlib import Path

import cv2
import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from data_pipeline.cines import open_cine
from data_pipeline.cines.base import luma
from data_pipeline.files import atomic_path
from data_pipeline.preparation.inpainting import inpaint
from data_pipeline.preparation.overlays import OverlayDetector
from tests.data_pipeline.builders import AMBER, LEFT, RIGHT, prepared, screen, write_video

HEIGHT, WIDTH, FRAME_COUNT = 160, 200, 40
AREA = np.ones((HEIGHT, WIDTH), bool)
requires_real_data = pytest.mark.skipif("HITAN_REAL_DATA" not in os.environ, reason="HITAN_REAL_DATA is unset")


def generate_speckle(rng):
    parts = (cv2.GaussianBlur(rng.standard_normal((HEIGHT, WIDTH)), (0, 0), 2.4, sigmaY=1.2) for _ in range(2))
    amplitude = np.hypot(*parts)
    return (amplitude / amplitude.mean()) ** 0.7


def generate_view(rng, kind, echoes=0):
    """Returns RGB frames: static grey speckle, or amber speckle that changes and follows a bolus."""
    static = generate_speckle(rng)
    levels = np.interp(range(FRAME_COUNT), [5, 14, FRAME_COUNT], [8, 130, 60])
    greys = [
        80 * static + rng.normal(0, 2, AREA.shape) if kind == "bmode" else level * generate_speckle(rng)
        for level in levels
    ]
    tint = np.array((1, 1, 1) if kind == "bmode" else AMBER)
    return [(np.clip(grey + echoes, 0, 255)[..., None] * tint).astype(np.uint8) for grey in greys]


def compress_frame(frame):
    return cv2.imdecode(cv2.imencode(".jpg", frame, [cv2.IMWRITE_JPEG_QUALITY, 85])[1], cv2.IMREAD_COLOR)


def detect_overlays(frames):
    detector = OverlayDetector(np.ones(frames[0].shape[:2], bool), len(frames))
    for frame in frames:
        detector.add(luma(frame))
    return detector.finish(frames)


def draw_alpha(kind, index, x, y, shape=AREA.shape):
    alpha = np.zeros(shape, np.uint8)
    if kind in ("text", "black-text", "translucent-text") or (kind == "brief-text" and 16 <= index < 24):
        cv2.putText(alpha, "SOSA, ANA 35", (x, y), cv2.FONT_HERSHEY_SIMPLEX, 0.45, 255, 1, cv2.LINE_AA)
    if kind == "large-text":
        cv2.putText(alpha, "WU LI", (x, y), cv2.FONT_HERSHEY_SIMPLEX, 1.2, 255, 4, cv2.LINE_AA)
    if kind == "timer":
        cv2.putText(alpha, f"0:{index:02d}", (x, y), cv2.FONT_HERSHEY_SIMPLEX, 0.5, 255, 1, cv2.LINE_AA)
    if kind == "calipers":
        cv2.drawMarker(alpha, (x, y), 255, cv2.MARKER_CROSS, 7)
        cv2.drawMarker(alpha, (x + 60, y + 20), 255, cv2.MARKER_TILTED_CROSS, 9)
        for step in range(1, 10):
            alpha[y + 2 * step, x + 6 * step] = 255
    if kind in ("logo", "colored-logo"):
        cv2.rectangle(alpha, (x, y), (x + 24, y + 16), 255, -1)
    return alpha / 255 * (0.6 if kind == "translucent-text" else 1)


def blend_overlay(frame, alpha, color):
    return compress_frame((frame + (np.array(color) - frame) * alpha[..., None]).astype(np.uint8))


@pytest.mark.parametrize("view", ["contrast", "bmode"])
@pytest.mark.parametrize(
    "kind",
    ["text", "large-text", "black-text", "translucent-text", "brief-text", "timer", "calipers", "logo", "colored-logo"],
)
def test_overlay_is_masked_and_little_else(kind, view):
    rng = np.random.default_rng([len(kind), len(view)])
    x, y = int(rng.integers(10, 70)), int(rng.integers(40, 120))
    color = {"black-text": (0, 0, 0), "colored-logo": (30, 90, 200)}.get(kind, (250, 250, 250))
    alphas = [draw_alpha(kind, index, x, y) for index in range(FRAME_COUNT)]
    mask = detect_overlays([blend_overlay(*pair, color) for pair in zip(generate_view(rng, view), alphas, strict=True)])
    is_ink = np.max(alphas, axis=0) > 0.3
    assert mask[is_ink].all()
    assert not mask[cv2.dilate(is_ink.astype(np.uint8), np.ones((41, 41))) == 0].any()


def test_text_on_the_last_frame_alone_is_masked():
    frames, alpha = generate_view(np.random.default_rng(0), "contrast"), draw_alpha("text", 0, 40, 80)
    assert detect_overlays([*frames[:-1], blend_overlay(frames[-1], alpha, (250, 250, 250))])[alpha > 0.3].all()


@pytest.mark.parametrize("view", ["contrast", "bmode"])
@pytest.mark.parametrize("seed", range(3))
def test_static_reflectors_and_saturated_tissue_are_not_masked(view, seed):
    rng, echoes = np.random.default_rng(seed), np.zeros((HEIGHT, WIDTH), np.float32)
    cv2.line(echoes, (0, 20), (WIDTH, int(rng.integers(10, 40))), 330, 3)  # a fascia
    cv2.ellipse(echoes, (60, 100), (30, 22), 0, 0, 360, 200, 3)  # a calcified rim
    cv2.circle(echoes, (150, 110), 14, 300, -1)  # saturated tissue
    for point in rng.integers((110, 50), (190, 80), (4, 2)).tolist():  # microcalcifications
        cv2.circle(echoes, point, 2, 400, -1)
    frames = generate_view(rng, view, cv2.GaussianBlur(echoes, (0, 0), 2.4, sigmaY=1.2))
    assert not detect_overlays(list(map(compress_frame, frames))).any()


def test_inpainted_region_has_the_statistics_of_speckle():
    rng, mask = np.random.default_rng(0), np.zeros((HEIGHT, WIDTH), bool)
    mask[70:83, 90:103] = True
    images = np.array([100 * generate_speckle(rng) for _ in range(120)]).clip(0, 255).astype(np.uint8)
    is_marked, original = np.arange(120) % 2 == 0, images.copy()
    images[::2, mask] = 255
    inpaint(images[::2], mask, AREA)
    np.testing.assert_array_equal(images[:, ~mask], original[:, ~mask])
    for statistic in np.mean, np.std, np.max:
        assert roc_auc_score(is_marked, statistic(images[:, mask], axis=1)) == pytest.approx(0.5, abs=0.15)


def test_no_cached_image_shows_a_name_over_the_tissue(tmp_path):
    frames = screen(count=24)
    for frame in frames:
        for view in LEFT, RIGHT:
            cv2.putText(frame, "LI MEI", (view.x + 30, view.y + 80), cv2.FONT_HERSHEY_SIMPLEX, 0.5, (255, 255, 255), 2)
    case = prepared(write_video(tmp_path / "cine.mkv", frames, "ffv1", fps=2))
    assert 0.02 < case.overlay_mask[0].mean() < 0.1 and 0.02 < case.overlay_mask[1].mean() < 0.1
    for name in "contrast", "magnitude", "bmode", "low_rate", "close_up", "previews":
        assert getattr(case, name).max() < 215, name


@pytest.mark.parametrize("is_directory", [False, True])
def test_private_output_is_readable_by_its_owner_only(tmp_path, is_directory):
    with atomic_path(tmp_path / "output", private=True) as partial:
        partial.mkdir() if is_directory else partial.write_text("pixels")
        assert stat.S_IMODE(partial.parent.stat().st_mode) == 0o700
    assert [stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()] == [0o700 if is_directory else 0o600]


@requires_real_data
@pytest.mark.parametrize("name", ["case-a", "case-b"])
def test_real_contrast_frames_lose_the_text_and_no_tissue(name):
    cine = open_cine(Path(os.environ["HITAN_REAL_DATA"], "thyroid-ceus", name))
    frames = [frame[52:, :330].copy() for frame in cine.sample()]  # without the scanner's own logo and scale
    assert not detect_overlays(frames).any() and not detect_overlays(frames[3:4] * 8).any()
    alpha = draw_alpha("text", 0, 100, 120, frames[0].shape[:2])
    assert detect_overlays([blend_overlay(frame, alpha, (230, 230, 230)) for frame in frames])[alpha > 0.3].all()
