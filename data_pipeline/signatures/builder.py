"""Builds a cine's signature during the decoding pass, in bounded memory."""

import math

import cv2
import numpy as np
from jaxtyping import Bool, Float, UInt8, UInt16

from data_pipeline.cines.base import Grey
from data_pipeline.signatures.encoding import MAX_KEYPOINTS, STILL_FRAME, encode_signature
from data_pipeline.signatures.keypoints import Image, extract_keypoints, find_energy_outliers

Thumbnails = UInt8[np.ndarray, "frames height width"]
FrameAndBackground = tuple[Grey, UInt16[np.ndarray, "height width"]]
"""A thumbnail, and the sum of those within `BACKGROUND_RADIUS` of it."""

THUMBNAIL_SIDE = 64
"""The geometric mean of a thumbnail's sides, in pixels."""
MIN_CHANGE = 0.5
"""The mean absolute difference, in grey levels, below which a thumbnail repeats the previous one."""
BACKGROUND_RADIUS = 20
HIGH_PASS_KERNEL = (13, 13)
MIN_FRAMES = 53
MAX_FRAMES = 80
FRAME_STRIDE = 16
"""One frame in this many gets keypoints, within `MIN_FRAMES` and `MAX_FRAMES`."""
MAX_KEYPOINTS_PER_FRAME = 32
BUFFER_FRAMES = 1024
SALIENCY_BLOCK_FRAMES = 128
MAX_STATIC_RESIDUAL = 9
MAX_STATIC_RESIDUAL_FRACTION = 0.1
"""A cine is static if its residual energy is under both: in squared grey levels, and relative to its frames'."""


class SignatureBuilder:
    """Takes the contrast view of each frame in order. Pixels outside `area` are ignored."""

    def __init__(self, area: Bool[np.ndarray, "height width"]) -> None:
        zoom = THUMBNAIL_SIDE / math.sqrt(area.size)
        height, width = (2 * min(max(round(side * zoom / 2), 4), THUMBNAIL_SIDE) for side in area.shape)
        self._size = width, height
        self._mask = (self._create_thumbnail(area.astype(np.uint8) * 255) == 255).astype(np.uint8)
        self._interior = cv2.erode(self._mask, np.ones((7, 7), np.uint8), borderValue=0).astype(bool)
        self._blur_weights = self._mask / np.maximum(cv2.blur(self._mask.astype(np.float32), HIGH_PASS_KERNEL), 1e-3)
        self._pixel_count = max(int(self._mask.sum()), 1)
        self._buffer: list[Grey] = []
        self._flushed_count = 0
        self._saliencies: dict[int, float] = {}
        self._selected: dict[int, FrameAndBackground] = {}

    def add(self, contrast: Grey) -> None:
        thumbnail = self._create_thumbnail(contrast) * self._mask
        if self._buffer and self._measure_change(thumbnail, self._buffer[-1]) < MIN_CHANGE:
            return
        if len(self._buffer) == BUFFER_FRAMES + BACKGROUND_RADIUS:
            self._flush_buffer(BUFFER_FRAMES, MAX_FRAMES)
        self._buffer.append(thumbnail)

    def finish(self) -> bytes:
        """Returns the signature, which is empty if no frame has texture."""
        if not self._buffer or not self._interior[::2, ::2].any():
            return b""
        frame_count = self._flushed_count + len(self._buffer)
        self._flush_buffer(len(self._buffer), min(max(frame_count // FRAME_STRIDE, MIN_FRAMES), MAX_FRAMES))
        frames, backgrounds = (
            np.stack([self._apply_high_pass(image) for image in images])
            for images in zip(*self._selected.values(), strict=True)
        )
        residuals = _subtract_projection(*(images.reshape(len(frames), -1) for images in (frames, backgrounds)))
        residual_energy = np.median(np.vecdot(residuals, residuals)) if frame_count > 1 else 0
        limit = MAX_STATIC_RESIDUAL_FRACTION * np.vdot(frames, frames) / len(frames)
        parts = []
        # Recoding can erase a weak residual, so a static cine also gets the keypoints of a still.
        if residual_energy < min(MAX_STATIC_RESIDUAL * self._pixel_count, limit):
            still = frames.mean(axis=0)
            interior = self._interior & ~find_energy_outliers(still, self._interior)
            parts.append(extract_keypoints(still, interior, MAX_KEYPOINTS_PER_FRAME, STILL_FRAME))
        if frame_count > 1:
            max_count = min((MAX_KEYPOINTS - sum(map(len, parts))) // len(frames), MAX_KEYPOINTS_PER_FRAME)
            for rank, residual in enumerate(residuals.reshape(frames.shape)):
                parts.append(extract_keypoints(residual, self._interior, max_count, rank))
        return encode_signature(parts)

    def _create_thumbnail(self, view: Grey) -> Grey:
        # Area interpolation is fast only for a factor of exactly 2.
        while view.shape[1] >= 2 * self._size[0] and view.shape[0] >= 2 * self._size[1]:
            height, width = view.shape[0] // 2, view.shape[1] // 2
            view = cv2.resize(view[: 2 * height, : 2 * width], (width, height), interpolation=cv2.INTER_AREA)
        return cv2.resize(view, self._size, interpolation=cv2.INTER_AREA)

    def _measure_change(self, first: Grey, second: Grey) -> float:
        return cv2.norm(first, second, cv2.NORM_L1) / self._pixel_count

    def _flush_buffer(self, flush_count: int, selected_count: int) -> None:
        """Consumes `flush_count` thumbnails, and keeps `selected_count` frames of the cine so far."""
        thumbnails, start = self._buffer, self._flushed_count
        for offset in range(0, flush_count, SALIENCY_BLOCK_FRAMES):  # in blocks, to keep the float arrays small
            margin, count = min(offset, BACKGROUND_RADIUS), min(SALIENCY_BLOCK_FRAMES, flush_count - offset)
            block = np.stack(thumbnails[offset - margin : offset + count + BACKGROUND_RADIUS])
            saliencies = _compute_saliencies(block, self._interior)[margin : margin + count]
            self._saliencies |= enumerate(saliencies.tolist(), start + offset)
        selected = _select_frames(self._saliencies, selected_count)
        self._saliencies = {index: self._saliencies[index] for index in selected}
        self._selected = {
            index: self._selected[index] if index < start else _get_frame_and_background(thumbnails, index - start)
            for index in selected
        }
        self._flushed_count += flush_count
        del self._buffer[:flush_count]

    def _apply_high_pass(self, image: np.ndarray) -> Image:
        pixels = image.astype(np.float32)
        return pixels - cv2.blur(pixels, HIGH_PASS_KERNEL) * self._blur_weights


def _get_frame_and_background(thumbnails: list[Grey], index: int) -> FrameAndBackground:
    window = thumbnails[max(index - BACKGROUND_RADIUS, 0) : index + BACKGROUND_RADIUS + 1]
    return thumbnails[index], np.sum(window, axis=0, dtype=np.uint16) - thumbnails[index]


def _subtract_projection(
    frames: Float[np.ndarray, "*frames pixels"], backgrounds: Float[np.ndarray, "*frames pixels"]
) -> Float[np.ndarray, "*frames pixels"]:
    """Returns the residuals. With a fitted gain, static anatomy and overlays cancel even during a bolus or a flash."""
    gains = np.vecdot(frames, backgrounds) / np.maximum(np.vecdot(backgrounds, backgrounds), 1e-3)
    return frames - gains[..., None] * backgrounds


def _compute_saliencies(
    thumbnails: Thumbnails, interior: Bool[np.ndarray, "height width"]
) -> Float[np.ndarray, "frames"]:
    """Returns how far each frame's strongest blob stands out, at one scale and half the resolution."""
    # Stacked into one tall image, all frames are filtered in one call. `interior` excludes the seams.
    tall = cv2.resize(thumbnails.reshape(-1, interior.shape[1]), None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    filtered = cv2.Laplacian(tall, cv2.CV_16S, ksize=5).reshape(len(thumbnails), -1)
    responses = np.multiply(filtered, interior[::2, ::2].ravel() / np.float32(25))
    kernel = (1, 2 * BACKGROUND_RADIUS + 1)
    window_sums = cv2.boxFilter(responses, -1, kernel, normalize=False, borderType=cv2.BORDER_CONSTANT)
    energies = _subtract_projection(responses, window_sums - responses) ** 2
    return energies.max(axis=1) / (energies.mean(axis=1) + 0.01)


def _select_frames(saliencies: dict[int, float], count: int) -> list[int]:
    """Returns, sorted, the `count` frame indices that are farthest from a more salient frame.

    They are spread over the cine and chosen by content, so a trimmed copy selects mostly the same frames.
    """
    indices = np.array(sorted(saliencies, key=saliencies.__getitem__, reverse=True), np.int32)
    radii = np.array([np.abs(indices[:rank] - index).min(initial=2**31 - 1) for rank, index in enumerate(indices)])
    return sorted(indices[np.argsort(-radii, kind="stable")[:count]].tolist())
