import numpy as np
import pytest
from scipy import stats
from skimage.feature import graycomatrix, graycoprops

from data_pipeline.perfusion.texture import (
    DISTANCES,
    FIRST_ORDER,
    PROPERTIES,
    TEXTURE_NAMES,
    local_phase,
    texture_features,
)


def named(frame, region):
    return dict(zip(TEXTURE_NAMES, texture_features(frame, region), strict=True))


def speckle(seed):
    random = np.random.default_rng(seed)
    shape = random.integers(14, 40, 2)
    frame = (random.normal(0, 9, shape).cumsum(axis=1) + random.gamma(4, 25, shape)).clip(0, 255).astype(np.uint8)
    return frame, random.random(shape) < 0.8


@pytest.mark.parametrize("seed", range(4))
def test_cooccurrence_features_equal_scikit_images(seed):
    frame, region = speckle(seed)
    features = named(frame, region)
    phase = local_phase(np.where(region, frame, frame[region].mean()))
    images = {"grey": frame // 8, "phase": np.digitize(phase, np.linspace(-np.pi / 2, np.pi / 2, 33)[1:-1])}
    for image, levels in images.items():
        counts = graycomatrix(np.where(region, levels, 32), DISTANCES, np.arange(4) * np.pi / 4, 33, symmetric=True)
        pooled = counts[:32, :32].sum(axis=3, keepdims=True)
        for name in PROPERTIES:
            ours = [features[f"{image}_{name}_{distance}"] for distance in DISTANCES]
            np.testing.assert_allclose(ours, graycoprops(pooled, name)[:, 0], atol=1e-10)


def test_first_order_features_equal_scipys():
    frame, region = speckle(5)
    values = frame[region] - 30.0
    summary, percentiles = stats.describe(values, ddof=0), stats.scoreatpercentile(values, [10, 25, 50, 75, 90])
    middle = values[(percentiles[0] <= values) & (values <= percentiles[-1])]
    histogram = np.histogram(values, 32, (-30, 226))[0] / len(values)
    expected = [
        *(summary.mean, summary.variance**0.5, summary.skewness, summary.kurtosis + 3),
        *(summary.minmax[0], *percentiles, summary.minmax[1], np.ptp(values), stats.iqr(values)),
        *(np.mean(np.abs(each - each.mean())) for each in (values, middle)),
        *(stats.pmean(abs(values), 2), stats.entropy(histogram), np.sum(histogram**2)),
    ]
    assert (len(FIRST_ORDER), len(set(TEXTURE_NAMES))) == (18, 66)
    np.testing.assert_allclose(texture_features(frame, region, zero=30)[:18], expected, rtol=1e-10)


@pytest.mark.parametrize(("down", "across"), [(0, 1), (1, 0), (0.6, 0.8)])
def test_local_phase_follows_a_wave_in_any_direction_and_of_any_contrast(down, across):
    rows, columns = np.indices((64, 64))
    wave = np.cos(2 * np.pi * (down * rows + across * columns) / 8 + 0.3)
    phase = local_phase(100 + 40 * wave)
    np.testing.assert_allclose(phase[16:-16, 16:-16], np.arcsin(wave)[16:-16, 16:-16], atol=0.03)
    np.testing.assert_allclose(local_phase(7 + 2 * wave), phase, atol=1e-9)


def test_pixels_outside_the_region_count_for_nothing():
    frame, region = speckle(6)
    np.testing.assert_array_equal(texture_features(frame, region), texture_features(frame * region, region))


def test_what_a_tiny_or_flat_region_cannot_show_is_missing():
    flat, region = np.full((3, 3), 77, np.uint8), np.ones((3, 3), bool)
    features = named(flat, region)
    assert [features[name] for name in ("mean", "skewness", "grey_contrast_2", "grey_correlation_1")] == [77, 0, 0, 1]
    missing = {name for name, value in features.items() if np.isnan(value)}
    assert missing == {name for name in TEXTURE_NAMES if name.endswith(("_4", "_8"))}
    assert np.isnan(texture_features(flat, ~region)).all()
