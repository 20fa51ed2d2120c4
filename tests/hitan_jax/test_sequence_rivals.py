"""TCN and CNN-LSTM, against PyTorch's stock layers."""

import jax
import numpy as np
import torch

from hitan_jax.model.backbone import Arithmetic
from hitan_jax.model.layers import Dropout
from hitan_jax.networks.cnn_lstm import CNNLSTM
from hitan_jax.networks.tcn import TCN, CausalStack
from hitan_jax.porting.layouts import to_state_dict
from hitan_jax.porting.peers import cnn_lstm, tcn
from tests.hitan_jax.helpers import SMALL, assert_close, random_weights

RANDOM = np.random.default_rng(0)
CLIPS, SIZES = RANDOM.random((3, 6, 10, 14), "f"), RANDOM.normal(size=(3, 2)).astype("f")


def assert_same_logits(model, weights, peer, state):
    peer.double().eval().load_state_dict({name: torch.tensor(array) for name, array in state.items()})
    expected = peer(torch.tensor(CLIPS).double(), torch.tensor(SIZES).double()).detach().numpy()
    assert_close(jax.jit(model.apply)(weights, CLIPS, SIZES), expected)


def test_tcn_equals_pytorchs_dilated_convolutions():
    model = TCN(SMALL.architecture, 3, 2, Arithmetic("kernels"))
    weights = random_weights(model)
    state = to_state_dict(weights)
    for name, array in state.items():
        if name.startswith("tcn.") and array.ndim == 2:
            state[name] = np.stack(np.split(array, 1 if "shortcut" in name else 2, axis=1), axis=2)
    assert_same_logits(model, weights, tcn.TCN(3, width=16), state)


def test_tcn_sees_a_frame_and_the_fourteen_before_it():
    weights = {"params": random_weights(TCN(SMALL.architecture, 3, 2))["params"]["tcn"]}
    clips = np.tile(RANDOM.normal(size=(20, 16)).astype("f"), (21, 1, 1))
    clips[range(20), range(20)] += 3
    *disturbed, plain = np.array(jax.jit(CausalStack().apply)(weights, clips, Dropout()))
    lag = np.arange(20)[None] - np.arange(20)[:, None]
    np.testing.assert_array_equal(np.abs(disturbed - plain[None]).max(axis=2) > 1e-5, (lag >= 0) & (lag <= 14))


def test_cnn_lstm_equals_pytorchs_lstm():
    model = CNNLSTM(SMALL.architecture, 3, 2, Arithmetic("kernels"))
    weights = random_weights(model)
    state = to_state_dict(weights)
    for layer in 0, 1:
        for theirs, ours in ("weight_ih", "input.weight"), ("bias_ih", "input.bias"), ("weight_hh", "weight"):
            state[f"lstm.{theirs}_l{layer}"] = state.pop(f"lstm{layer + 1}.{ours}")
        state[f"lstm.bias_hh_l{layer}"] = np.zeros(256)
    assert_same_logits(model, weights, cnn_lstm.CNNLSTM(3, width=16), state)
