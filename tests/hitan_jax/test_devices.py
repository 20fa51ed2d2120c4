"""Several CPU devices against one. The number of devices is fixed as JAX starts, so each case has its own process."""

import os
import subprocess
import sys

import numpy as np
import pytest

from hitan_jax.settings import Execution, Recipe
from hitan_jax.training.placement import Placement
from hitan_jax.training.trainer import Fold
from tests.hitan_jax.helpers import assert_close
from tests.hitan_jax.test_trainer import train

# Small steps, since training magnifies rounding. Every fold has a part-filled batch.
RECIPE = Recipe(epochs=2, batch_size=5, learning_rate=1e-5)
FOLDS = [Fold(index, 0, np.arange(index, cases), np.arange(20, 27)) for index, cases in enumerate([11, 5, 9, 6, 12])]


def summary(**execution):
    """Per fold: the steps, each epoch's losses and accuracies, and samples of the statistics, gradients and weights."""
    return {
        f"{index}-{name}": np.array(values)
        for index, state in enumerate(train(RECIPE, FOLDS, **execution))
        for name, values in {
            "steps": state.learner.optimiser.count,
            "scores": [epoch[3:7] for epoch in state.epochs],
            "variance": state.best.weights["batch_stats"]["backbone"]["conv6"]["var"],
            "validated": state.learner.weights["batch_stats"]["backbone"]["conv6"]["var"],
            "gradients": state.learner.optimiser.mu["descriptor"]["kernel"],
            "head": state.best.weights["params"]["label_head"]["bias"],  # it starts at zero, so this is how it moved
            "conv1": state.learner.optimiser.mu["backbone"]["conv1"]["kernel"],
        }.items()
    }


@pytest.mark.parametrize(
    ("devices", "execution"),
    [
        (3, {"parallel": "batch", "resident_mb": 0}),
        (2, {"parallel": "folds", "together": "vmap"}),
        (3, {"parallel": "folds"}),
    ],
)
def test_several_devices_equal_one(devices, execution, tmp_path):
    program = f"import sys; from {__name__} import *; np.savez(sys.argv[1], **summary(**{execution}))"
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)}
    subprocess.run([sys.executable, "-c", program, tmp_path / "out.npz"], env=environment, check=True, timeout=300)
    with np.load(tmp_path / "out.npz") as arrays:
        several, one = dict(arrays), summary()
    # About one fold in twenty meets a value on ReLU's kink, where rounding decides a share of the backbone's gradient.
    pairs = [(several.pop(f"{fold.index}-conv1"), one.pop(f"{fold.index}-conv1")) for fold in FOLDS]
    assert sum(np.abs(got - wanted).max() < 1e-4 * np.abs(wanted).max() for got, wanted in pairs) >= len(FOLDS) - 1
    assert_close(several, one, 1e-4)


@pytest.mark.parametrize(
    ("devices", "cpu", "folds", "expected"),
    [
        (1, True, 5, Placement("none", 1)),
        (1, False, 5, Placement("none", 5)),
        (1, False, 12, Placement("none", 4)),
        (2, False, 5, Placement("folds", 3)),
        (8, False, 5, Placement("folds", 1)),
        (3, False, 1, Placement("batch", 1)),
    ],
)
def test_the_default_goes_by_what_is_there(monkeypatch, devices, cpu, folds, expected):
    monkeypatch.setattr("jax.device_count", lambda: devices)
    monkeypatch.setattr("hitan_jax.training.placement.on_cpu", lambda: cpu)
    assert Placement.choose(Execution(), folds) == expected


def test_a_large_network_has_a_gpu_to_itself_unless_asked(monkeypatch):
    monkeypatch.setattr("hitan_jax.training.placement.on_cpu", lambda: False)
    chosen = [Placement.choose(Execution(parallel="none", together=way), 5, 11_000_000) for way in ("auto", "vmap")]
    assert [placement.folds for placement in chosen] == [1, 5]
