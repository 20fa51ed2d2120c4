"""A run whose method scores frames, without a network to compile."""

from dataclasses import replace
from unittest.mock import patch

import numpy as np
from scipy.special import softmax

from experiments.methods.interface import Frames
from experiments.statistics.predictions import score_cases
from tests.experiments.made_up import run_baseline


def frames_of(cohort, rows, fold, selected=7):
    """Twenty frames, with scores that differ by case and by fold."""
    logits = np.array([np.random.default_rng([fold, row]).normal(0, 3, 20) for row in rows])
    keys = np.linspace(0, cohort.times.shape[1] - 1, 20).round().astype(int)
    return Frames(np.tile(keys, (len(rows), 1)), softmax(logits, axis=1), (-logits).argsort().argsort() < selected)


def run_with_frames(cohort, out, selected=7, **settings):
    def score(model, cohort, rows, folder):
        frames = frames_of(cohort, rows, int(folder.name.removeprefix("fold_")), selected)
        return replace(score_cases(model, cohort, rows, folder), frames=frames)

    with patch("experiments.cross_validation.run.score_cases", score):
        return run_baseline(cohort, out, **{"model": "size", **settings})
