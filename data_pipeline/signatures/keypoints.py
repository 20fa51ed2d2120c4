"""Detects blobs in the scale space of an image, and describes the patch around each in 64 bits."""

from functools import lru_cache

import cv2
import numpy as np
from jaxtyping import Bool, Float, UInt64

from data_pipeline.signatures.encoding import Keypoints, create_keypoints

Mask = Bool[np.ndarray, "height width"]
Image = Float[np.ndarray, "height width"]
Blobs = Float[np.ndarray, "blobs 3"]
"""x, y and sigma, in pixels."""

ENERGY_KERNEL = (11, 11)
RELATIVE_ENERGY_FLOOR = 0.2
ABSOLUTE_ENERGY_FLOOR = 0.25
"""Normalisation amplifies no region below this fraction of the image's energy, or these squared grey levels."""
OUTLIER_ENERGY_RATIO = 3
LEVELS_PER_OCTAVE = 3
SIGMAS = 2 ** (np.arange(7) / LEVELS_PER_OCTAVE)
LEVEL_WEIGHTS = (SIGMAS[:-1, None, None] ** 0.75).astype(np.float32)
"""Without them, speckle would peak at the finest scale only."""
MIN_RESPONSE = 0.05
MIN_ROUNDNESS = 0.1
"""Of the Hessian's determinant over its squared trace, which is 0.25 for a round blob and 0 for a line."""
PATCH_RADIUS = 5.0
"""In sigmas."""
PATCH_SIDE = 20
PATCH_OFFSETS = (np.mgrid[:PATCH_SIDE, :PATCH_SIDE][::-1].reshape(2, 1, -1) + 0.5) / PATCH_SIDE * 2 - 1
"""x and y of a patch's samples, from -1 to 1."""


def extract_keypoints(image: Image, interior: Mask, max_count: int, frame: int) -> Keypoints:
    """Returns up to `max_count` keypoints of the high-passed `image`, centred in `interior` and tagged with `frame`."""
    # With equal contrast everywhere, a bright timer cannot take all the keypoints.
    energy = _compute_local_energy(image)
    normalised = image / np.sqrt(energy + (RELATIVE_ENERGY_FLOOR * energy.mean() + ABSOLUTE_ENERGY_FLOOR))
    blobs = _detect_blobs(normalised, interior, max_count)
    return create_keypoints(blobs / max(image.shape), _describe_blobs(normalised, blobs), frame)


def find_energy_outliers(image: Image, interior: Mask) -> Mask:
    """Returns the pixels with far more local energy than the median of `interior`, as text on dim tissue has."""
    energy = _compute_local_energy(image)
    return energy > OUTLIER_ENERGY_RATIO * np.median(energy[interior])


def _compute_local_energy(image: Image) -> Image:
    return cv2.blur(image * image, ENERGY_KERNEL)


def _detect_blobs(image: Image, interior: Mask, max_count: int) -> Blobs:
    """Returns the strongest extrema of the difference of Gaussians within `interior`, which excludes the border."""
    height, width = image.shape
    blurred = _create_blur_matrices(height) @ image @ _create_blur_matrices(width)
    response = np.abs(blurred[1:] - blurred[:-1]) * LEVEL_WEIGHTS
    dilated = cv2.dilate(response.reshape(-1, width), np.ones((3, 3), np.uint8)).reshape(response.shape)
    maxima = np.maximum(np.maximum(dilated[:-2], dilated[2:]), dilated[1:-1])
    indices = np.flatnonzero((response[1:-1] >= maxima) & (maxima > MIN_RESPONSE) & interior) + height * width

    # A parabola along each of x, y and level locates the peak between samples.
    values, strides = response.ravel(), np.array([[1], [width], [height * width]])
    centre, after, before = values[indices], values[indices + strides], values[indices - strides]
    curvature = np.minimum(after + before - 2 * centre, -1e-9)
    offsets = (before - after) / (2 * curvature)
    strength = centre + (offsets * (after - before)).sum(axis=0) / 4
    mixed = values[indices[:, None] + [width + 1, -width - 1, width - 1, 1 - width]] @ [0.25, 0.25, -0.25, -0.25]
    is_round = curvature[0] * curvature[1] - mixed**2 > MIN_ROUNDNESS * (curvature[0] + curvature[1]) ** 2
    order = np.argsort(-strength, kind="stable")
    order = order[is_round[order]][:max_count]
    blobs = (np.unravel_index(indices[order], response.shape)[::-1] + offsets[:, order]).T
    blobs[:, 2] = 2 ** ((blobs[:, 2] + 0.5) / LEVELS_PER_OCTAVE)
    return blobs


@lru_cache(maxsize=8)
def _create_blur_matrices(length: int) -> Float[np.ndarray, "levels length length"]:
    """Returns a symmetric Gaussian filter for each of `SIGMAS`. On a thumbnail, this is faster than a convolution."""
    distances = (np.arange(length)[:, None] - np.arange(length)) / SIGMAS[:, None, None]
    weights = np.exp(-0.5 * distances**2) * (np.abs(distances) < 4)  # subnormal numbers would slow the product
    return (weights / (np.sqrt(2 * np.pi) * SIGMAS[:, None, None])).astype(np.float32)


def _describe_blobs(image: Image, blobs: Blobs) -> UInt64[np.ndarray, "blobs"]:
    """Returns the signs of each patch's 64 lowest spatial frequencies."""
    if not len(blobs):
        return np.empty(0, np.uint64)
    x, y = (blobs.T[:2, :, None] + PATCH_RADIUS * blobs[:, 2:] * PATCH_OFFSETS).astype(np.float32)
    patches = cv2.remap(image, x, y, cv2.INTER_LINEAR)
    return np.packbits(patches @ _create_basis() > 0, axis=1).view("<u8")[:, 0]


@lru_cache(maxsize=1)
def _create_basis() -> Float[np.ndarray, "samples 64"]:
    """Returns windowed cosines. None is constant along a row, since horizontal layers look alike in all cines."""
    x, y = np.pi * (PATCH_OFFSETS[:, 0] + 1) / 2
    frequencies = sorted(((u, v) for v in range(10) for u in range(1, 10)), key=lambda uv: uv[0] ** 2 + uv[1] ** 2)
    window = np.sqrt(np.sin(x) * np.sin(y))
    basis = np.stack([np.cos(u * x) * np.cos(v * y) * window for u, v in frequencies[:64]], axis=1)
    # Every patch has a blob at its centre, which would otherwise set the same bits in every descriptor.
    squared_radii = ((PATCH_RADIUS * PATCH_OFFSETS[:, 0]) ** 2).sum(axis=0)
    common = np.stack([np.exp(-squared_radii / (2 * sigma**2)) for sigma in (0.8, 1.6, np.inf)], axis=1)
    return (basis - common @ np.linalg.lstsq(common, basis)[0]).astype(np.float32)
