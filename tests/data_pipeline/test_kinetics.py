import numpy as np
import pytest

from data_pipeline.perfusion.curves import DYNAMIC_RANGE_DB
from data_pipeline.perfusion.kinetics import (
    ARTERIAL_NAMES,
    KINETIC_NAMES,
    WASH_IN,
    WASH_OUT,
    curve_values,
    kinetic_features,
    phase_samples,
)

TIMES = np.arange(0, 90, 0.5)
NAMES = WASH_IN + WASH_OUT


def bolus(times, arrival=10.0, rise=16.0, fall=50.0, peak=0.02):
    """Half a cosine up and half a cosine down, whose crossings and areas have closed forms."""
    up, down = ((times - arrival) / rise).clip(0, 1), ((times - arrival - rise) / fall).clip(0, 1)
    return 1e-3 + peak * (np.cos(np.pi * down) - np.cos(np.pi * up)) / 2


def values(times, power):
    return dict(zip(NAMES, curve_values(times, power), strict=True))


@pytest.mark.parametrize("jitter", [0, 0.15])
@pytest.mark.parametrize(("arrival", "rise", "fall", "peak"), [(10, 16, 50, 0.02), (4.2, 12, 40, 0.5)])
def test_a_curve_with_known_answers(arrival, rise, fall, peak, jitter):
    times = TIMES + np.random.default_rng(0).uniform(-jitter, jitter, len(TIMES))
    found = values(times, bolus(times, arrival, rise, fall, peak))
    foot, since = np.arccos(0.8) / np.pi, np.arange(0, 30.1, 0.5)
    assert found["arrival_s"] == pytest.approx(arrival + foot * rise, abs=0.1)
    assert found["rise_time_s"] == pytest.approx((1 - 2 * foot) * rise, abs=0.1)
    assert found["time_to_peak_s"] == pytest.approx(arrival + rise, abs=0.75)
    assert found["time_to_peak_s"] + found["half_fall_s"] == pytest.approx(arrival + rise + fall / 2, abs=0.1)
    assert found["peak_db"] == pytest.approx(10 * np.log10(peak), abs=0.05)
    assert found["steepest_slope_db"] == pytest.approx(10 * np.log10(peak * np.pi / rise / 2), abs=0.1)
    # The peak is found to within a sample or so, which moves half a second of the curve between the two areas.
    wash_in = peak * rise * (1 - foot + 0.6 / np.pi) / 2
    wash_out = peak * (15 + fall * np.sin(30 * np.pi / fall) / np.pi / 2)
    assert found["wash_in_area_db"] == pytest.approx(10 * np.log10(wash_in), abs=0.5)
    assert found["wash_out_area_db"] == pytest.approx(10 * np.log10(wash_out), abs=0.15)
    slope = np.polyfit(since, 20 * np.log10(np.cos(np.pi * since / fall / 2)), 1)[0]
    assert found["wash_out_db_per_s"] == pytest.approx(slope, rel=0.1)


@pytest.mark.parametrize("gain_db", [0, -6])
def test_a_late_dim_and_patchy_nodule_differs_from_its_ring_by_as_much_whatever_the_gain(gain_db):
    rows, columns = np.indices((40, 40))
    mask, patches = np.hypot(rows - 20, columns - 19.5) < 9, np.where(columns < 20, 1.5, 0.5)
    nodule, ring = (bolus(TIMES, arrival, peak=peak)[:, None, None] for arrival, peak in [(13, 0.1), (10, 0.4)])
    decibels = 10 * np.log10(np.where(mask, nodule * patches, ring)) + gain_db
    low_rate = (255 + decibels * 255 / DYNAMIC_RANGE_DB + np.random.default_rng(0).random((40, 40))).astype(np.uint8)
    low_rate[100:103] = 0  # the probe is lifted
    features = dict(zip(KINETIC_NAMES, kinetic_features(low_rate, TIMES, mask), strict=True))
    assert (len(ARTERIAL_NAMES), len(features)) == (19, 28)
    expected = [3, 3, 0, *[10 * np.log10(0.25)] * 3, 0, 0, 10 * np.log10(0.25)]
    np.testing.assert_allclose([features[f"difference_{name}"] for name in NAMES], expected, atol=0.05)
    assert features["ring_peak_db"] == pytest.approx(10 * np.log10(0.4) + gain_db, abs=0.05)
    assert features["nodule_spread_db"] == pytest.approx(5 * np.log10(3), abs=0.05)
    assert np.isnan(kinetic_features(low_rate, TIMES, np.zeros_like(mask))).all()


def test_a_flash_and_a_longer_recording_change_nothing():
    power = bolus(TIMES)
    flashed = np.where(TIMES == 85, 1.0, power)
    np.testing.assert_allclose(curve_values(TIMES, flashed), curve_values(TIMES[:130], power[:130]), atol=1e-9)


def test_what_the_cine_does_not_show_is_missing():
    found = values(TIMES[:70], bolus(TIMES[:70]))
    assert {name for name in NAMES if np.isnan(found[name])} == {"half_fall_s", "wash_out_area_db"}
    for power in (np.full(180, 0.3), np.zeros(180), np.exp(-TIMES), np.full(180, np.nan), np.arange(3.0)):
        assert np.isnan(curve_values(TIMES[: len(power)], power)).all()


def test_any_curve_gives_ordered_times_and_no_infinity():
    random = np.random.default_rng(0)
    for count in random.integers(1, 60, 150):
        times, power = random.exponential(1, count).cumsum(), random.gamma(0.5, 1, count).round(1)
        found = values(times, power)
        assert not np.isinf(list(found.values())).any()
        if np.isfinite(found["peak_db"]):
            assert times[0] <= found["arrival_s"] < found["arrival_s"] + found["rise_time_s"] < found["time_to_peak_s"]
        wash_in, peak, wash_out = phase_samples(power)
        assert 0 <= wash_in <= peak <= wash_out < count


def test_the_three_phases_are_halfway_up_the_peak_and_halfway_down():
    flashed = np.where(TIMES == 85, 1.0, bolus(TIMES))
    assert TIMES[list(phase_samples(flashed))].tolist() == pytest.approx([18, 26, 51], abs=0.5)
    assert phase_samples(np.array([0.0, 4, 9, 8, 6, 3])) == (1, 2, 4)
