"""Whether two methods differ on the same cases: intervals by bootstrap, p-values by permutation, both over patients."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import chex
import numpy as np
from jaxtyping import Float
from scipy import stats

from experiments.statistics.bootstrap import (
    DRAWS,
    ROUNDING,
    Interval,
    PerPatient,
    in_batches,
    percentile_interval,
    resample,
)
from experiments.statistics.metrics import Values, metrics_of, weighted_metrics
from experiments.statistics.predictions import Predictions, concatenate, number_patients

PERMUTATIONS = 9999


@dataclass(frozen=True)
class Difference:
    """The first method's metric less the second's. NaN where the metric is undefined."""

    value: float
    interval: Interval
    p: float
    """Two-sided, and not yet corrected for multiple comparisons."""


def paired_differences(
    first: Predictions, second: Predictions, names: Sequence[str], draws: int = DRAWS, permutations: int = PERMUTATIONS
) -> dict[str, Difference]:
    """Both must hold the same cases under the same patient ids. Either may have scored them several times."""
    patients = number_patients([*first.patients, *second.patients])
    of_first, of_second = np.split(patients, [len(first)])

    def resampled(counts: PerPatient) -> dict[str, Values]:
        ours, theirs = weighted_metrics(first, counts[:, of_first]), weighted_metrics(second, counts[:, of_second])
        return {name: ours[name] - theirs[name] for name in names}

    # A difference has little skew, and in simulations BCa's estimate of it only lowers the coverage.
    differences = resample(resampled, patients.max() + 1, draws)
    intervals = {name: percentile_interval(differences[name], patients.max() + 1) for name in names}
    p_values = _permutation_p_values(_ranked(first), _ranked(second), names, permutations)
    if "group_brier" in names:  # the one metric that ranking changes
        p_values |= _permutation_p_values(first, second, ["group_brier"], permutations)
    ours, theirs = metrics_of(first), metrics_of(second)
    return {name: Difference(ours[name] - theirs[name], intervals[name], p_values[name]) for name in names}


def holm(p_values: Float[np.ndarray, "tests"]) -> Float[np.ndarray, "tests"]:
    """Holm's correction, which bounds the chance of any false finding however the tests depend on each other."""
    chex.assert_rank(p_values, 1)
    order = np.argsort(p_values)[: np.isfinite(p_values).sum()]
    corrected = np.full(len(p_values), np.nan)
    corrected[order] = np.minimum(np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1)), 1.0)
    return corrected


def _permutation_p_values(
    first: Predictions, second: Predictions, names: Sequence[str], permutations: int
) -> dict[str, float]:
    """If the methods are alike, swapping their answers for any patient leaves the difference as likely as before."""
    both = concatenate([replace(first, coarse=None), replace(second, coarse=None)])
    patients = number_patients(both.patients)
    is_first = np.arange(len(both)) < len(first)
    # A method that was run in three repeats must weigh no more than one that was run once.
    share = np.where(is_first, 1 / len(first), 1 / len(second))

    def gaps(swapped: PerPatient) -> dict[str, Values]:
        counts_as_first = is_first[None, :] != swapped[:, patients]
        ours, theirs = weighted_metrics(both, share * counts_as_first), weighted_metrics(both, share * ~counts_as_first)
        return {name: np.abs(ours[name] - theirs[name]) for name in names}

    random = np.random.default_rng(0)
    observed = gaps(np.zeros((1, patients.max() + 1), np.int64))
    permuted = in_batches(lambda batch: gaps(random.integers(2, size=(len(batch), patients.max() + 1))), permutations)
    as_large = {name: 1 + np.sum(~(permuted[name] < observed[name] - ROUNDING)) for name in names}
    return {
        name: float(as_large[name] / (1 + permutations)) if np.isfinite(observed[name][0]) else np.nan for name in names
    }


def _ranked(predictions: Predictions) -> Predictions:
    """Ranks keep a method's AUC, and put two methods on one scale, without which their scores cannot be swapped."""
    ranks = (stats.rankdata(predictions.group_probabilities, axis=0) - 0.5) / len(predictions)
    return replace(predictions, group_probabilities=ranks)
