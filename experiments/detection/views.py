"""From a prepared case to what CEUS-Net reads."""

import cv2
import numpy as np
from jaxtyping import UInt8
from scipy.ndimage import binary_fill_holes

from hitan_jax.networks.ceus_net import FRAMES
from hitan_jax.networks.detection import View


def shrunk_shape(shape: tuple[int, ...], longest_side: int) -> tuple[int, int]:
    height, width = (max(1, round(side * min(1, longest_side / max(shape)))) for side in shape)
    return height, width


def shrunk(image: UInt8[np.ndarray, "height width"], longest_side: int) -> UInt8[np.ndarray, "rows columns"]:
    return cv2.resize(image, shrunk_shape(image.shape, longest_side)[::-1], interpolation=cv2.INTER_AREA)


def detector_view(key_frames: UInt8[np.ndarray, "keys height width"], longest_side: int) -> View:
    """Neighbouring key frames are averaged, which calms speckle, and each result is measured from its median.

    What is left is how a place differs from the tissue at large, whatever the scanner's gain and the dose.
    """
    small = np.stack([shrunk(frame, longest_side) for frame in key_frames])
    keys, height, width = small.shape
    frames = cv2.resize(small.reshape(keys, -1), (height * width, FRAMES), interpolation=cv2.INTER_AREA)
    tissue = binary_fill_holes(small.any(axis=0)).ravel()  # a cyst is as black as the screen around the view
    inside = tissue.astype(np.uint8)[None]
    for frame in frames:
        counts = cv2.calcHist([frame[None]], [0], inside, [256], [0, 256]).cumsum()
        median = np.searchsorted(counts, counts[-1] / 2)
        frame[:] = cv2.LUT(frame, (np.arange(256) - median).clip(-128, 127).astype(np.int8).view(np.uint8)).ravel()
    frames[:, ~tissue] = 0
    return cv2.transpose(frames).reshape(height, width, FRAMES).view(np.int8)
