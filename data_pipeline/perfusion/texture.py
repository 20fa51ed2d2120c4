"""66 texture features of one frame: our stand-in for those of MKL and DCCA, which their papers do not list."""

import numpy as np
from jaxtyping import Bool, Float, Int, UInt8
from scipy.special import entr

LEVELS = 32
"""Bins have a fixed width. Grey is in decibels, so a change of gain then moves them and keeps their differences."""
DISTANCES = (1, 2, 4, 8)
WAVELENGTH = 8
"""Of the band whose local phase is taken, in pixels."""
BANDWIDTH = 0.55
"""A log-Gabor filter's width over its centre frequency; this is about two octaves."""

FIRST_ORDER = (
    *("mean", "deviation", "skewness", "kurtosis", "minimum", "p10", "p25", "median", "p75", "p90", "maximum"),
    *("range", "interquartile_range", "mean_deviation", "robust_deviation", "rms", "entropy", "uniformity"),
)
PROPERTIES = ("contrast", "dissimilarity", "homogeneity", "energy", "correlation", "entropy")
TEXTURE_NAMES = (
    *FIRST_ORDER,
    *(f"{image}_{name}_{distance}" for image in ("grey", "phase") for distance in DISTANCES for name in PROPERTIES),
)

Region = Bool[np.ndarray, "height width"]


def texture_features(
    frame: UInt8[np.ndarray, "height width"], region: Region, zero: float = 0
) -> Float[np.ndarray, "66"]:
    """Of the pixels in `region`, in the order of `TEXTURE_NAMES`. NaN where the region is too small for a feature.

    First-order features count grey from `zero`.
    """
    if not region.any():
        return np.full(len(TEXTURE_NAMES), np.nan)
    values = frame[region]
    # Filled, or the region's own outline would be its strongest edge.
    phase = local_phase(np.where(region, frame, values.mean()))
    phase_levels = np.minimum((phase / np.pi + 0.5) * LEVELS, LEVELS - 1)
    images = (frame // (256 // LEVELS), phase_levels)
    matrices = np.concatenate([cooccurrences(image.astype(np.int16), region) for image in images])
    return np.concatenate([first_order(values, zero), cooccurrence_properties(matrices).ravel()])


def first_order(grey: UInt8[np.ndarray, "pixels"], zero: float) -> Float[np.ndarray, "18"]:
    values = grey.astype(np.float64) - zero
    mean, deviation = values.mean(), values.std()
    standard = (values - mean) / (deviation or 1)
    squares = standard * standard
    low, p10, p25, median, p75, p90, high = np.percentile(values, [0, 10, 25, 50, 75, 90, 100])
    middle = values[(values >= p10) & (values <= p90)]
    robust_deviation = np.abs(middle - middle.mean()).mean() if len(middle) else np.nan
    shares = np.bincount(grey // (256 // LEVELS)) / len(grey)
    moments = mean, deviation, np.mean(squares * standard), np.mean(squares * squares)
    spreads = high - low, p75 - p25, np.abs(values - mean).mean(), robust_deviation
    histogram = np.hypot(mean, deviation), entr(shares).sum(), shares @ shares
    return np.array([*moments, low, p10, p25, median, p75, p90, high, *spreads, *histogram])


def cooccurrences(levels: Int[np.ndarray, "height width"], region: Region) -> Int[np.ndarray, "distances 32 32"]:
    """Counts of the pairs of levels inside `region`, pooled over four directions, each taken both ways."""
    reach, (height, width), bins = max(DISTANCES), levels.shape, LEVELS + 1
    inside = np.where(region, levels, LEVELS)  # the extra level collects the pairs that leave the region
    padded, rows = np.pad(inside, reach, constant_values=LEVELS), inside * bins
    counts = []
    for distance in DISTANCES:
        slant = round(distance / 2**0.5)
        steps = reach + np.array([(0, distance), (slant, slant), (distance, 0), (slant, -slant)])
        pairs = np.stack([rows + padded[y : y + height, x : x + width] for y, x in steps])
        counts.append(np.bincount(pairs.ravel(), minlength=bins**2).reshape(bins, bins)[:LEVELS, :LEVELS])
    return np.add(counts, np.swapaxes(counts, 1, 2))


def cooccurrence_properties(counts: Int[np.ndarray, "matrices 32 32"]) -> Float[np.ndarray, "matrices 6"]:
    """Haralick's `PROPERTIES` of symmetric matrices; NaN for an empty one."""
    totals = counts.sum(axis=(1, 2))
    shares = counts / np.maximum(totals, 1)[:, None, None]
    level = np.arange(LEVELS)
    gap = np.abs(level[:, None] - level[None])
    contrast, dissimilarity, homogeneity = ((shares * by).sum(axis=(1, 2)) for by in (gap**2, gap, 1 / (1 + gap**2)))
    marginal = shares.sum(axis=1)
    variance = (marginal * (level[None] - (marginal @ level)[:, None]) ** 2).sum(axis=1)
    correlation = 1 - contrast / (2 * np.where(variance > 0, variance, 1))
    energy, entropy = np.sqrt((shares * shares).sum(axis=(1, 2))), entr(shares).sum(axis=(1, 2))
    properties = np.stack([contrast, dissimilarity, homogeneity, energy, correlation, entropy], axis=1)
    return np.where(totals[:, None] > 0, properties, np.nan)


def local_phase(image: Float[np.ndarray, "height width"]) -> Float[np.ndarray, "height width"]:
    """The monogenic signal's phase: π/2 on a ridge, 0 on an edge, -π/2 in a trough, whatever their contrast."""
    padded = np.pad(image - image.mean(), WAVELENGTH, "symmetric")
    down, across = np.fft.fftfreq(padded.shape[0])[:, None], np.fft.fftfreq(padded.shape[1])[None]
    frequency = np.hypot(down, across)
    frequency[0, 0] = 1e-9  # the filter is zero there
    band = np.fft.fft2(padded) * np.exp(-(np.log(frequency * WAVELENGTH) ** 2) / (2 * np.log(BANDWIDTH) ** 2))
    even, odd = np.fft.ifft2(band).real, np.abs(np.fft.ifft2(band * (1j * across - down) / frequency))
    return np.arctan2(even, odd)[WAVELENGTH:-WAVELENGTH, WAVELENGTH:-WAVELENGTH]
