"""The lognormal bolus, and its least-squares fit to many curves at once.

The usual form is baseline + AUC / (sσ√2π) · exp(−(ln s − μ)² / 2σ²), with s = t − t₀. There t₀, μ and σ trade off,
which stalls a fit. The same curve is fitted here as baseline + peak · exp(−z² / 2), with
z = ln(1 + σ (t − peak_time) / width) / σ, whose parameters can each be read off a plot.
"""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from data_pipeline.perfusion.descent import REACH, descend

Times = Float[np.ndarray, "samples"]
Curves = Float[np.ndarray, "curves samples"]
Values = Float[np.ndarray, "curves"]
Vectors = Float[np.ndarray, "curves 5"]
"""A `Bolus` a row, with the logarithm of its width."""


class Bolus(NamedTuple):
    baseline: Values
    peak: Values
    """Above the baseline."""
    peak_time: Values
    width: Values
    """σ times the mode exp(μ − σ²)."""
    sigma: Values

    @classmethod
    def of(cls, vectors: Vectors) -> "Bolus":
        baseline, peak, peak_time, log_width, sigma = vectors.T
        return cls(baseline, peak, peak_time, np.exp(log_width), sigma)

    def at(self, times: Times) -> Curves:
        baseline, peak, peak_time, width, sigma = (values[:, None] for values in self)
        z = np.log(np.maximum(1 + sigma * (times - peak_time) / width, 1e-30)) / sigma
        return baseline + peak * np.where(np.abs(z) < REACH, np.exp(-(z**2) / 2), 0)

    @property
    def onset(self) -> Values:
        """t₀."""
        return self.peak_time - self.width / self.sigma

    @property
    def mean_transit_time(self) -> Values:
        """From the onset."""
        return self.width / self.sigma * np.exp(1.5 * self.sigma**2)

    def usual_terms(self) -> dict[str, Values]:
        mu = np.log(self.width / self.sigma) + self.sigma**2
        return {
            "baseline": self.baseline,
            "AUC": self.area_until(np.inf),
            "t0": self.onset,
            "mu": mu,
            "sigma": self.sigma,
        }

    def tangent(self, *, rising: bool) -> tuple[Values, Values]:
        """The steepest rise or fall: when its tangent meets the baseline, and its slope."""
        sigma = self.sigma
        z = (-sigma + (-1 if rising else 1) * np.sqrt(sigma**2 + 4)) / 2
        since_onset = self.width / sigma * np.exp(sigma * z)
        return self.onset + since_onset * (1 + sigma / z), -self.peak * np.exp(-(z**2) / 2) * z / (sigma * since_onset)

    def area_until(self, time: Values | float) -> Values:
        z = np.log1p(self.sigma * (time - self.peak_time) / self.width) / self.sigma
        share = np.vectorize(math.erfc, otypes=[float])((self.sigma - z) / math.sqrt(2)) / 2
        return self.peak * self.width * math.sqrt(2 * math.pi) * np.exp(self.sigma**2 / 2) * share


def fit(times: Times, curves: Curves) -> tuple[Bolus, Values]:
    """The best bolus for each curve, and the share of the curve's variance that it explains."""
    origin, span = times[0], times[-1] - times[0]
    unit_times, means = ((times - origin) / span).astype(np.float32), curves.mean(axis=1)
    standard = np.subtract(curves, means[:, None], order="C").astype(np.float32, copy=False)
    spreads = np.sqrt(np.einsum("cs,cs->c", standard, standard))
    standard /= np.maximum(spreads, np.float32(1e-30))[:, None]
    vectors = first_guess(unit_times, standard)
    errors = descend(unit_times, standard, vectors)
    unit = Bolus.of(vectors)
    scaled = (means + spreads * unit.baseline, spreads * unit.peak, origin + span * unit.peak_time, span * unit.width)
    return Bolus(*scaled, unit.sigma), np.where(spreads > 0, 1 - errors, 0)


def first_guess(times: Times, curves: Curves) -> Vectors:
    """The best of a few hundred fixed shapes, by one matrix product. `times` run from 0 to 1."""
    widths = [width for width in 0.5 ** np.arange(2, 8) if width * len(times) >= 1 or width == 0.25]
    candidates = np.array([(0, 1, at, np.log(width), 0.6) for width in widths for at in np.arange(width, 1.01, width)])
    shapes = Bolus.of(candidates).at(times)
    centred = shapes - shapes.mean(axis=1, keepdims=True)
    norms = np.maximum(np.linalg.norm(centred, axis=1), 0.1)  # one may fall into a gap between the samples
    matches = curves @ (centred / norms[:, None]).T.astype(curves.dtype)
    best = matches.argmax(axis=1)
    vectors = candidates[best]
    vectors[:, 1] = np.maximum(matches[np.arange(len(curves)), best] / norms[best], 0)
    vectors[:, 0] = curves.mean(axis=1) - vectors[:, 1] * shapes.mean(axis=1)[best]
    return vectors
