"""The stored form of a signature: a version byte, then one fixed-size record per keypoint."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Shaped, UInt64

VERSION = 1
MAX_KEYPOINTS = 320
KEYPOINT = np.dtype([("descriptor", "<u8"), ("frame", "u1"), ("x", "u1"), ("y", "u1"), ("scale", "u1")])
"""`frame` is a rank among the selected frames, or `STILL_FRAME`. `x` and `y` are in `POSITION_STEPS` of the thumbnail's
longer side, and `scale` is log2 of the blob's sigma in that unit, times `SCALE_STEPS`."""
STILL_FRAME = 255
POSITION_STEPS = 255
SCALE_STEPS = 32

Keypoints = Shaped[np.ndarray, "keypoints"]


def create_keypoints(
    blobs: Float[np.ndarray, "blobs 3"], descriptors: UInt64[np.ndarray, "blobs"], frame: int
) -> Keypoints:
    """`blobs` holds x, y and sigma as fractions of the thumbnail's longer side."""
    x, y, sigma = blobs.T * POSITION_STEPS
    keypoints = np.empty(len(blobs), KEYPOINT)
    keypoints["descriptor"], keypoints["frame"] = descriptors, frame
    keypoints["x"], keypoints["y"], keypoints["scale"] = np.rint([x, y, np.log2(sigma) * SCALE_STEPS])
    return keypoints


def encode_signature(parts: Sequence[Keypoints]) -> bytes:
    """Returns no bytes at all if `parts` hold no keypoint."""
    records = b"".join(part.tobytes() for part in parts)
    return bytes([VERSION]) + records if records else b""


def decode_signature(signature: bytes) -> Keypoints:
    """Returns the `KEYPOINT` records. Raises ValueError if the version or the length is invalid."""
    if signature and signature[0] != VERSION:
        raise ValueError(f"signature has version {signature[0]}; expected {VERSION}")
    keypoint_count, remainder = divmod(len(signature[1:]), KEYPOINT.itemsize)
    if signature and (remainder or not 1 <= keypoint_count <= MAX_KEYPOINTS):
        raise ValueError(
            f"signature has {len(signature)} bytes; "
            f"expected a version byte and 1 to {MAX_KEYPOINTS} records of {KEYPOINT.itemsize} bytes"
        )
    return np.frombuffer(signature[1:], KEYPOINT)
