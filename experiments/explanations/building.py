"""From a cohort's clips and a model's frame scores to pictures, outlines and curves."""

import io

import numpy as np
from jaxtyping import Bool, Float, UInt8
from PIL import Image

from data_pipeline.cohort import UNLABELLED, Cohort
from data_pipeline.geometry import cut
from experiments.explanations.case import Axis, ExplainedCase, Points
from experiments.methods.interface import Frames, Rows
from experiments.statistics.predictions import Predictions

# These bound a card's size.
MOST_PICTURES = 10
LARGEST_SIDE = 80
CURVE_POINTS = 120
WHOLE_VIEW_SIDE = 48
"""A name can be printed over the tissue itself. At this size, a view's text cannot be read."""
READ_AT_ONCE = 32


def explain(cohort: Cohort, rows: Rows, predictions: Predictions, frames: Frames, chosen: Rows) -> list[ExplainedCase]:
    """`predictions` and `frames` are those of the cohort's `rows`, and `chosen` are positions among them."""
    parts = np.split(chosen, range(READ_AT_ONCE, len(chosen), READ_AT_ONCE))
    return [
        _explain(cohort, int(rows[position]), clip, predictions, frames, position)
        for part, clips in zip(parts, cohort.clips.blocks([rows[part] for part in parts]), strict=True)
        for position, clip in zip(part, clips, strict=True)
    ]


def _explain(
    cohort: Cohort,
    row: int,
    clip: UInt8[np.ndarray, "key_frames size size"],
    predictions: Predictions,
    frames: Frames,
    position: int,
) -> ExplainedCase:
    indices, scores, selected = frames.keys[position], frames.scores[position], frames.selected[position]
    shown = np.sort(np.lexsort((-scores, ~selected))[: min(selected.sum(), MOST_PICTURES)])
    axis, key_times, view_curve = _timing(cohort, row)
    nodule, aspect, is_most_of_view = _region(cohort, row)
    size = clip.shape[-1]
    weights = np.ones((size, size)) if nodule is None else _resized(nodule.astype(np.float32), size)
    greys = clip.reshape(len(clip), -1) @ weights.ravel() / weights.sum()
    side = min(size, WHOLE_VIEW_SIDE if is_most_of_view else LARGEST_SIDE)
    labels, label = predictions.hierarchy.labels, predictions.labels[position]
    return ExplainedCase(
        name=predictions.cases[position],
        fold=int(predictions.folds[position]),
        label=None if label == UNLABELLED else labels[label],
        predicted=labels[predictions.predicted[position]],
        confidence=float(predictions.probabilities[position].max()),
        axis=axis,
        at=key_times[indices],
        scores=scores,
        selected=selected,
        shown=shown,
        jpegs=tuple(_jpeg(_resized(frame, side)) for frame in clip[indices[shown]]),
        aspect=aspect,
        outlines=() if nodule is None else _outlines(nodule),
        crop_curve=np.stack([key_times, greys], axis=1),
        view_curve=view_curve,
    )


def _timing(cohort: Cohort, row: int) -> tuple[Axis, Float[np.ndarray, "key_frames"], Points]:
    """The axis, each key frame's place on it, and the whole view's curve."""
    key_times = cohort.times[row].astype(np.float64)
    timed = np.isfinite(key_times).all()
    if cohort.scenes is None:
        numbers = np.arange(len(key_times), dtype=np.float64)
        return ("seconds", key_times, np.empty((0, 2))) if timed else ("key frame", numbers, np.empty((0, 2)))
    brightness, times, keys = cohort.scenes.read(row, "brightness", "times", "key_indices")
    times = times if timed else np.arange(len(times), dtype=np.float64)
    points = np.stack([times, brightness], axis=1)[~np.isnan(brightness)]
    starts = np.linspace(0, len(points), min(len(points), CURVE_POINTS), endpoint=False).astype(int)
    means = np.add.reduceat(points, starts) / np.diff(starts, append=len(points))[:, None]
    return "seconds" if timed else "frame", times[keys], means


def _region(cohort: Cohort, row: int) -> tuple[Bool[np.ndarray, "height width"] | None, float, bool]:
    """The nodule inside the crop, the crop's aspect, and whether the crop is most of the view."""
    if cohort.scenes is None:
        height, width = cohort.sizes[row]
        return None, float(np.exp(width - height)), cohort.size_unit is None
    mask, box = cohort.scenes.mask(row), cohort.scenes.box(row)
    if mask is None:
        return None, box.w / box.h, True
    nodule = cut(mask, box)  # a small --gamma can leave none of a ring
    return nodule if nodule.any() else None, box.w / box.h, box.area > mask.size / 2


def _outlines(nodule: Bool[np.ndarray, "height width"]) -> tuple[Points, ...]:
    import cv2  # a server that trains on an .npz need not have it, and has no masks

    contours, _ = cv2.findContours(nodule.astype(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    largest = sorted(contours, key=cv2.contourArea, reverse=True)[:3]
    corners = (cv2.approxPolyDP(contour, cv2.arcLength(contour, True) / 400, True) for contour in largest)
    return tuple((points.reshape(-1, 2) + 0.5) / np.array([nodule.shape[::-1]]) for points in corners)


def _resized(image: np.ndarray, side: int) -> np.ndarray:
    return np.asarray(Image.fromarray(image).resize((side, side), Image.Resampling.BILINEAR))


def _jpeg(frame: UInt8[np.ndarray, "side side"]) -> bytes:
    Image.fromarray(frame).save(file := io.BytesIO(), "JPEG", quality=85, optimize=True)
    return file.getvalue()
