"""Whether another implementation gives our probabilities."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import softmax

from hitan_jax.inference import BATCH, Classifier, Clips, Sizes
from hitan_jax.model.frozen import FEATURES
from hitan_jax.settings import Architecture

Inputs = Sequence[np.ndarray]
Score = Callable[..., Sequence[np.ndarray]]
"""From `Inputs` to the probabilities of the labels, their sums by group, and those of the group head if any."""

TOLERANCE = 1e-4
PROBES = 5


def made_up_cases(count: int, key_frames: int, size: int) -> tuple[Clips, Sizes]:
    """Speckled waves that change from frame to frame, so that a wrong axis, bin or frame changes the result."""
    random = np.random.default_rng(0)
    rows, columns = np.ogrid[:size, :size]
    clips = np.empty((count, key_frames, size, size), np.uint8)
    for clip in clips:
        down, across, phase, brightness = random.uniform(0, 1, (4, key_frames, 1, 1))
        wave = np.sin(12 * (down * rows + (across - 0.5) * columns) / size + 7 * phase)
        clip[:] = (brightness * (140 + 90 * wave + random.normal(0, 25, clip.shape))).clip(0, 255)
    return clips, random.uniform(1.5, 4, (count, 2)).astype(np.float32)


def made_up_inputs(architecture: Architecture, key_frames: int, size: int, sized: bool) -> Inputs:
    """The clips, sizes and times that such a network takes."""
    count, views, random = max(BATCH, 2 * PROBES - 2), 1 + architecture.use_bmode, np.random.default_rng(1)
    clips, sizes = made_up_cases(count * views, key_frames, size)
    if architecture.encoder != "none":
        clips = random.normal(size=(len(clips), architecture.frames, FEATURES[architecture.encoder])).astype("f")
    clips = np.stack(np.split(clips, 2), axis=-1) if architecture.use_bmode else clips
    times = np.sort(np.sinh(random.uniform(-1, 5.5, clips.shape[:2]))).astype("f")
    return clips, sizes[:count] * sized, times


@dataclass(frozen=True)
class Probe:
    """Made-up cases, with our answers."""

    inputs: Inputs
    expected: Sequence[np.ndarray]

    @classmethod
    def of(cls, classifier: Classifier, parents: Sequence[int], inputs: Inputs) -> "Probe":
        outputs, clearest = classifier(*inputs), np.arange(PROBES)
        if outputs.selected is not None:
            # Where the last selected frame all but ties with the next, rounding may choose either. Leave those out.
            ranked = np.log(np.sort(outputs.frame_scores, axis=1)[:, ::-1].astype(np.float64) + 1e-300)
            last = int(outputs.selected[0].sum()) - 1
            clearest = np.argsort(-np.ptp(ranked[:, last : last + 2], axis=1))[:PROBES]
        labels, *coarse = (softmax(logits[clearest], 1) for logits in outputs[:2] if logits is not None)
        groups = labels @ np.eye(max(parents) + 1)[list(parents)]
        return cls([each[clearest] for each in inputs], (labels, groups, *coarse))

    def largest_difference(self, score: Score) -> float:
        """Over a batch and a single case. NaN if either side gives one."""
        differences = [
            np.abs(np.asarray(theirs) - ours[rows]).max()
            for rows in (slice(None), slice(1))
            for theirs, ours in zip(score(*(each[rows] for each in self.inputs)), self.expected, strict=True)
        ]
        return float(np.max(differences))
