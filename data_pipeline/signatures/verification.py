"""Scores the evidence that two signatures show the same recording."""

from bisect import bisect_right

import numpy as np
from jaxtyping import Bool, UInt8

from data_pipeline.signatures.encoding import SCALE_STEPS, STILL_FRAME, Keypoints

MAX_DISTANCE = 18
"""The Hamming distance up to which two descriptors match."""
MAX_MATCHES = 400
HYPOTHESIS_COUNT = 24
POSITION_TOLERANCE = 5
"""In `POSITION_STEPS`, as is `CELL_SIDE`."""
SCALE_TOLERANCE = 0.35
"""In octaves."""
CELL_SIDE = 16
MAX_REPEAT_DISTANCE = 17
MAX_FULL_WEIGHT_REPEATS = 2
STILL_WEIGHT = 0.7
"""A still has no neighbouring frames to cancel its overlays, so it needs more matches."""


def score_pair(first: Keypoints, second: Keypoints) -> float:
    """Returns the weighted count of grid cells with a match that agrees on one crop, zoom and order of frames."""
    first_is_still, second_is_still = first["frame"] == STILL_FRAME, second["frame"] == STILL_FRAME
    still_score = _score_keypoints(first[first_is_still], second[second_is_still])
    return max(STILL_WEIGHT * still_score, _score_keypoints(first[~first_is_still], second[~second_is_still]))


def _score_keypoints(first: Keypoints, second: Keypoints) -> float:
    distances = _compute_distances(first, second).ravel()
    indices = np.flatnonzero(distances <= MAX_DISTANCE)
    if not len(indices):
        return 0
    rows, columns = np.divmod(indices[np.argsort(distances[indices], kind="stable")[:MAX_MATCHES]], len(second))
    inliers = _find_geometric_inliers(first[rows], second[columns])
    rows, columns = rows[inliers], columns[inliers]
    chain = _find_ordered_chain(first["frame"][rows], second["frame"][columns])
    return min(_score_cells(first[rows[chain]], first), _score_cells(second[columns[chain]], second))


def _compute_distances(first: Keypoints, second: Keypoints) -> UInt8[np.ndarray, "first second"]:
    return np.bitwise_count(first["descriptor"].copy()[:, None] ^ second["descriptor"].copy())  # aligned is faster


def _find_geometric_inliers(first: Keypoints, second: Keypoints) -> Bool[np.ndarray, "matches"]:
    """Takes matched keypoints, best first. Each of the best proposes a transform, and the most supported is refined."""
    source, target = (np.stack([keypoints["x"], keypoints["y"]]).astype(np.float32) for keypoints in (first, second))
    log_zooms = (second["scale"].astype(np.float32) - first["scale"]) / SCALE_STEPS
    proposed_log_zooms = log_zooms[:HYPOTHESIS_COUNT, None]
    source_offsets, target_offsets = (
        points[:, None] - points[:, :HYPOTHESIS_COUNT, None] for points in (source, target)
    )
    errors = np.abs(target_offsets - 2**proposed_log_zooms * source_offsets)
    # One keypoint gives the zoom only to about 15%.
    support = (errors < POSITION_TOLERANCE + 0.15 * np.abs(target_offsets)).all(axis=0)
    support &= np.abs(log_zooms - proposed_log_zooms) < SCALE_TOLERANCE
    inliers = support[support.sum(axis=1).argmax()]
    for tolerance in POSITION_TOLERANCE * np.array([2, 1.3, 1]):
        if inliers.sum() < 3:
            break
        source, target = (points - points[:, inliers].mean(axis=1, keepdims=True) for points in (source, target))
        zooms = (((source * target) @ inliers + 1) / ((source * source) @ inliers + 1)).clip(1e-3)
        inliers = np.hypot(*(target - zooms[:, None] * source)) < tolerance
        inliers &= np.abs(log_zooms - np.log2(zooms).mean()) < SCALE_TOLERANCE
    return inliers


def _find_ordered_chain(
    first_frames: UInt8[np.ndarray, "matches"], second_frames: UInt8[np.ndarray, "matches"]
) -> list[int]:
    """Returns the indices of the longest sequence of matches that goes backwards in neither cine."""
    last_frames: list[int] = []
    chains: list[list[int]] = [[]]
    for index in np.lexsort((second_frames, first_frames)).tolist():
        length = bisect_right(last_frames, second_frames[index])
        last_frames[length : length + 1] = [second_frames[index]]
        chains[length + 1 : length + 2] = [[*chains[length], index]]
    return chains[-1]


def _score_cells(matched: Keypoints, keypoints: Keypoints) -> float:
    """Timers, cursors and blinking labels match across cines, but stay in few cells or repeat within their own cine."""
    repeat_counts = (_compute_distances(matched, keypoints) <= MAX_REPEAT_DISTANCE).sum(axis=1)
    cells = np.zeros((256 // CELL_SIDE,) * 2)
    weights = np.minimum(MAX_FULL_WEIGHT_REPEATS / repeat_counts, 1)
    np.maximum.at(cells, (matched["y"] // CELL_SIDE, matched["x"] // CELL_SIDE), weights)
    return float(cells.sum())
