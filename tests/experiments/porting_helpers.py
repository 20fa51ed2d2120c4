"""What the tests of `hitan port` share. They use one small shape, so that little is compiled."""

import pytest

from data_pipeline.labels import KNOWN_GROUPS, build_hierarchy
from data_pipeline.settings import Preprocessing
from experiments import port
from experiments.methods.network import build_model, load_weights
from experiments.stored_model import ModelDescription, new_model, open_model
from hitan_jax.settings import Architecture
from hitan_jax.training import checkpoint
from tests.hitan_jax.helpers import random_weights

FRAMES, KEY_FRAMES, SIZE = 5, 11, 22
"""Sampling must round halves, pooling drops a row, and the pyramid's bins overlap."""
DESCRIPTION = ModelDescription(
    "hitan",
    Architecture(frames=FRAMES, selected_frames=3, width=16),
    build_hierarchy(list(KNOWN_GROUPS.items()))[0],
    Preprocessing(size=SIZE, key_frames=KEY_FRAMES, gamma=1.5),
    "mm",
    "malignant",
    simulated=False,
)


def store_model(path, description=DESCRIPTION, learned_from=()):
    weights = random_weights(build_model(description.architecture, description.hierarchy))
    with new_model(path, description, learned_from) as folder:
        checkpoint.save_best(folder, weights)
    return path


def weights_in(path, fold=0):
    model = open_model(path)
    return load_weights(model.fold(fold).folder, model.description.architecture, model.description.hierarchy)


def run(*words, command=port):
    command.main([str(word) for word in words])


def refusal(capsys, *words, command=port):
    """The message with which a command stops, having left nothing at `--out`."""
    out = words[words.index("--out") + 1]
    before = set(out.parent.rglob("*"))
    capsys.readouterr()
    with pytest.raises(SystemExit) as stop:
        run(*words, command=command)
    printed = capsys.readouterr()
    assert (stop.value.code, printed.out) == (2, "")
    assert set(out.parent.rglob("*")) == before
    return printed.err
