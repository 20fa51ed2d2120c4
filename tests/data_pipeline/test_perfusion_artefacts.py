"""Perfusion on recordings with artefacts, and on curves that a lognormal does not fit."""

import numpy as np
import pytest
from scipy import ndimage, signal, special

from data_pipeline.perfusion import parameters
from data_pipeline.perfusion.analysis import analyse
from data_pipeline.perfusion.fit_free import measure_curve
from data_pipeline.perfusion.smoothing import smooth_curve
from data_pipeline.preparation.frame_status import FrameStatus
from tests.data_pipeline.builders import prepared, write_video
from tests.data_pipeline.loops import create_prepared_case, displayed, dual_screen, echo, lognormal, true_parameters

TIMES = np.arange(0, 50, 0.25)
BOLUS = (1e-4, 0.05, 8, 2.3, 0.5)
SHAPE = (48, 64)
NODULE = np.hypot(*(np.indices(SHAPE) - np.reshape((26, 32), (2, 1, 1)))) <= 12


def generate_frames(curve, static_power=0.0):
    """Returns speckled grey frames at 50 dB. `static_power` fluctuates by 2 dB, as a reflector does under the probe."""
    random = np.random.default_rng(0)
    powers = (value * echo(random, SHAPE, 0.8) + static_power * 10 ** random.normal(0, 0.2) for value in curve)
    return np.stack([displayed(power, 50).clip(1, 255).round() for power in powers]).astype(np.uint8)


def assert_matches_bolus(analysis, region):
    values, expected = analysis.readings[region].values, true_parameters(*BOLUS)
    assert [values[name] for name in ("AT", "TTP", "FT")] == pytest.approx(
        [expected[name] for name in ("AT", "TTP", "FT")], rel=0.06
    )
    assert values["PE_dB"] == pytest.approx(expected["PE_dB"], abs=0.7)


@pytest.mark.parametrize("status", [FrameStatus.BLACK, FrameStatus.FROZEN])
def test_black_and_frozen_tails_do_not_extend_the_recording(tmp_path, status):
    random = np.random.default_rng(0)
    tissue, contrast = displayed(0.01 * echo(random, SHAPE, 1.5), 55), generate_frames(lognormal(TIMES[:88], *BOLUS))
    frames = [dual_screen(tissue + random.normal(0, 3, SHAPE), view.astype(np.float32)) for view in contrast]
    frames += [frames[-1] * (status == FrameStatus.FROZEN)] * 100
    analysis = analyse(vars(prepared(write_video(tmp_path / "cine.mp4", frames, fps=4), layout="right")), 50)
    reading = analysis.readings["view"]
    assert analysis.times[-1] == pytest.approx(TIMES[87], abs=0.5)
    assert analysis.recording.skipped_counts[status] == pytest.approx(100, abs=2)
    assert reading.values["TTP"] == pytest.approx(true_parameters(*BOLUS)["TTP"], rel=0.05)
    assert (reading.reason, reading.values["mTT"]) == (parameters.ENDS_BEFORE_WASH_OUT, None)


@pytest.mark.parametrize("mask", [None, NODULE], ids=["view", "nodule"])
def test_static_reflectors_are_excluded(mask):
    static_power = np.zeros(SHAPE)
    static_power[2:8], static_power[24:27, 28:33] = 0.2, 0.5
    analysis = analyse(create_prepared_case(generate_frames(lognormal(TIMES, *BOLUS), static_power), TIMES, mask), 50)
    assert analysis.reflectors[static_power > 0].all()
    assert not analysis.reflectors[ndimage.distance_transform_edt(static_power == 0) > 4].any()
    assert np.isnan(analysis.maps["TTP"][static_power > 0]).all()
    assert "Static reflectors" in analysis.notes[-1]
    for region in analysis.regions:
        assert_matches_bolus(analysis, region)


def test_echogenic_nodule_with_weak_enhancement_is_not_a_reflector():
    frames = generate_frames(lognormal(TIMES, *BOLUS))
    frames[:, NODULE] = generate_frames(lognormal(TIMES, 2e-3, *BOLUS[1:]))[:, NODULE]
    analysis = analyse(create_prepared_case(frames, TIMES, NODULE), 50)
    assert not analysis.reflectors[NODULE].any()
    assert_matches_bolus(analysis, "nodule")


def test_drifting_b_mode_tissue_has_no_enhancement():
    tissue = displayed(0.003 * echo(np.random.default_rng(0), SHAPE, 3), 50).clip(1, 255).astype(np.uint8)
    frames = np.stack([np.roll(tissue, round(max(time - 10, 0) / 3), axis=1) for time in TIMES])
    analysis = analyse(create_prepared_case(frames, TIMES), 50)
    assert analysis.readings["view"].bolus is None
    assert set(analysis.fit_free["view"].values.values()) == {None}


def test_symmetric_curve_has_no_mean_transit_time():
    """Its best lognormal has a tiny sigma, and so an onset long before the recording."""
    times = np.arange(0, 30, 0.1)
    reading = parameters.read_curve(times, 0.001 + np.exp(-(((times - 15) / 3.7) ** 2) / 2))
    assert (reading.reason, reading.values["mTT"]) == (parameters.ONSET_UNDETERMINED, None)
    assert reading.values["TTP"] == pytest.approx(15, abs=0.3)


def test_reported_times_lie_within_the_recording():
    random, transit_count = np.random.default_rng(0), 0
    for _ in range(150):
        times = np.arange(random.uniform(0, 10), random.uniform(25, 90), 0.25)
        mode, sigma = random.uniform(4, 40), random.uniform(0.06, 1.0)
        terms = 1e-4, 1, random.uniform(12, 24) - mode, np.log(mode) + sigma**2, sigma
        curve = lognormal(times, *terms) * random.gamma(400, 1 / 400, len(times))
        values = parameters.read_curve(times, curve).values | measure_curve(times, curve).values
        for name in ("AT", "TTP", "fit_free_TTP"):
            assert values[name] is None or times[0] < values[name] < times[-1]
        if values["mTT"] is not None:
            transit_count += 1
            assert values["mTT"] < times[-1] - times[0]
            assert values["mTT"] == pytest.approx(np.exp(terms[3] + sigma**2 / 2), rel=0.2)
    assert transit_count >= 10


def test_gap_over_the_peak_gives_no_peak():
    times = TIMES[(TIMES < 12) | (TIMES > 19)]
    curve = lognormal(times, *BOLUS)
    fitted, fit_free = parameters.read_curve(times, curve), measure_curve(times, curve)
    assert (fitted.reason, fitted.values["TTP"]) == (parameters.INTERRUPTED, None)
    assert (fit_free.values["fit_free_TTP"], fit_free.values["fit_free_PE"]) == (None, None)


@pytest.mark.parametrize("frame_rate", [1, 12])
@pytest.mark.parametrize(
    "compute_enhancement",
    [
        lambda times: lognormal(times, 0, 0.6, 10, 2.5, 0.5) + lognormal(times, 0, 0.5, 40, 2.3, 0.4),
        lambda times: 0.05 * special.expit(times - 15) + lognormal(times, 0, 0.08, 12, 2.2, 0.3),
    ],
    ids=["second bolus", "plateau"],
)
def test_fit_free_values_match_the_true_curve(compute_enhancement, frame_rate):
    times, dense_times = np.arange(0, 70, 1 / frame_rate), np.linspace(0, 70 - 1 / frame_rate, 7000)
    noise = np.random.default_rng(0).gamma(1000, 1 / 1000, len(times))
    values = measure_curve(times, (0.002 + compute_enhancement(times)) * noise).values
    expected = compute_enhancement(dense_times)
    assert values["fit_free_PE"] == pytest.approx(expected.max(), rel=0.08)
    assert values["fit_free_TTP"] == pytest.approx(dense_times[expected.argmax()], abs=1.5)
    assert values["fit_free_AUC"] == pytest.approx(np.trapezoid(expected, dense_times), rel=0.03)


@pytest.mark.parametrize(
    ("start_s", "end_s", "expected"),
    [(0, 15.5, {"AUC", "AUC_duration"}), (11, 50, {"TTP"}), (20, 50, set())],
)
def test_truncated_curve_gives_only_supported_fit_free_values(start_s, end_s, expected):
    times = TIMES[(start_s <= TIMES) & (end_s >= TIMES)]
    reading = measure_curve(times, lognormal(times, *BOLUS))
    assert {name.removeprefix("fit_free_") for name, value in reading.values.items() if value is not None} == expected
    assert reading.reason


def test_noise_and_breathing_give_no_fit_free_values():
    random = np.random.default_rng(0)
    curves = [*random.exponential(1, (100, len(TIMES))), np.ones(len(TIMES))]
    curves += [1.2 + np.sin(2 * np.pi * TIMES / period + phase) for period in (1, 3, 5) for phase in range(6)]
    assert {value for curve in curves for value in measure_curve(TIMES, curve).values.values()} == {None}


def test_smoothing_matches_scipy():
    curve = np.random.default_rng(0).exponential(1, len(TIMES))
    median = ndimage.median_filter(curve, 3, mode="nearest")
    expected = np.maximum(signal.savgol_filter(median, 21, 2), median.min())
    np.testing.assert_allclose(smooth_curve(TIMES, curve, 5.0)[1], expected, atol=1e-12)
