"""The ablations, time and the B-mode view, against their equations in float64 and the twin's gradients."""

import dataclasses

import jax
import numpy as np
import pytest
import torch
from scipy.special import log_softmax, softmax

from hitan_jax.model.backbone import Arithmetic
from hitan_jax.model.hitan import joint_loss
from hitan_jax.model.timing import RunningStandardiser
from hitan_jax.porting import twin
from hitan_jax.porting.layouts import to_state_dict
from tests.hitan_jax import equations
from tests.hitan_jax.equations import linear, project
from tests.hitan_jax.helpers import SMALL, assert_close, random_weights

RANDOM = np.random.default_rng(0)
VIEWS, SIZES = RANDOM.random((3, 6, 10, 14, 2), "f"), RANDOM.normal(size=(3, 2)).astype("f")
TIMES = np.sort(np.sinh(RANDOM.uniform(-1, 5, (3, 6)))).astype("f")
LABELS = np.array([2, 0, 1])


def variant(**settings):
    architecture = dataclasses.replace(SMALL.architecture, dropout=0.0, **settings)
    model = SMALL.clone(architecture=architecture, arithmetic=Arithmetic("kernels"))
    return model, random_weights(model)


def attend(params, asking, asked):
    """Eq. 6-8 between any two sets of columns."""
    U, V, P, H = (params["attend"][name] for name in "UVPH")
    C = softmax(project(U, asking).T @ project(V, asked), axis=1)
    return (asking + project(H, project(P, asked) @ C.T)).mean(axis=1)


def label_logits(params, G, second_level):
    overall = equations.nlta(params["nlta"], G)[0]
    if second_level == "none":
        return linear(params["label_head"], overall)
    o1, h1 = equations.gru(params["gru"], overall, np.zeros(len(G)))
    frames = {"global": G}
    if "local" in second_level:
        frames["local"] = G[:, equations.lgta(params["lgta"], G, o1, 3)[2]]
    summary = attend(params["lgta"], *map(frames.get, second_level.split("-")))
    return linear(params["label_head"], equations.gru(params["gru"], summary, h1)[0])


@pytest.mark.parametrize("second_level", ["none", "local-local", "global-global", "global-local"])
def test_ablations_follow_their_equations(second_level):
    model, weights = variant(second_level=second_level)
    outputs = jax.jit(model.apply)(weights, VIEWS[..., 0], SIZES)
    params = jax.tree.map(np.float64, weights["params"])
    expected = np.array([label_logits(params, np.float64(G.T), second_level) for G in np.array(outputs.descriptors)])
    assert_close(outputs.label_logits, expected)
    assert (outputs.selected is not None) == ("local" in second_level)
    if second_level == "none":
        assert set(params) == {"backbone", "descriptor", "size", "nlta", "label_head"}
        assert_close(joint_loss(outputs, LABELS, LABELS // 2, 0.25), -log_softmax(expected, 1)[range(3), LABELS])


def timed(weights, G, clip, times):
    params, running = weights["params"]["time"], weights["batch_stats"]["time"]["standardiser"]
    bells = np.array([np.exp(-((np.arcsinh(times) / 0.75 - phase) ** 2)) for phase in range(8)])
    phases = bells / bells.sum(axis=0)
    G = G + linear(params["code"], phases) + 10 * linear(params["change"], phases) * (G - G.mean(axis=1)[:, None])
    rows, columns = np.indices(clip.shape[1:])
    radii = np.hypot((rows - 4.5) / 5, (columns - 6.5) / 7)
    greys = [255 * clip[:, (a <= radii) & (radii < b)].mean(axis=1) for a, b in ((0, 0.6), (0.6, 0.95), (0.95, 2))]
    curves = np.array([[np.average(zone, weights=bell) for zone in greys] for bell in bells]) / 10
    shapes = np.append(curves[1:] - curves[:-1], curves[:, :2] - curves[:, 2:])
    return G + linear(params["curves"], 2 * (shapes - running["mean"]) / np.sqrt(running["var"] + 0.01))[:, None]


def test_time_and_the_bmode_view_follow_their_equations():
    model, weights = variant(use_time=True, use_bmode=True)
    outputs = jax.jit(model.apply)(weights, VIEWS, SIZES, times=TIMES)
    exact, views = jax.tree.map(np.float64, weights), np.float64(VIEWS[1])
    second = {kind: {"backbone": exact[kind]["bmode_backbone"]} for kind in exact}
    G = linear(exact["params"]["size"], SIZES[1])[:, None]
    for layer, backbone, clip in ("descriptor", exact, views[..., 0]), ("bmode_descriptor", second, views[..., 1]):
        G = G + linear(exact["params"][layer], equations.backbone(backbone, clip, train=False)[0].T)
    G = timed(exact, G, views[..., 0], np.float64(TIMES[1]))
    assert_close(outputs.descriptors[1], G.T)
    assert_close(outputs.label_logits[1], label_logits(exact["params"], G, "local-global"))


def test_training_equals_the_twins_with_a_padding_case():
    """GL-HCN's F learns only through the attention's prior."""
    model, weights = variant(second_level="global-local", use_time=True)
    clips, valid = VIEWS[..., 0], np.array([True, False, True])

    def loss(params):
        mode = {"times": TIMES, "train": True, "valid": valid, "mutable": ["batch_stats"]}
        outputs, changed = model.apply({**weights, "params": params}, clips, SIZES, **mode)
        return joint_loss(outputs, LABELS, LABELS // 2, 0.25).mean(where=valid), changed

    gradients, changed = jax.jit(jax.grad(loss, has_aux=True))(weights["params"])
    network = twin.HiTAN(3, 2, **dataclasses.asdict(model.architecture)).double()
    network.load_state_dict({name: torch.tensor(array) for name, array in to_state_dict(weights).items()})
    *inputs, times = (torch.tensor(each[valid]).double() for each in (clips, SIZES, TIMES))
    labels = torch.tensor(LABELS[valid])
    twin.joint_loss(network(*inputs, times=times), labels, labels // 2).backward()
    theirs = {name: each.grad for name, each in network.named_parameters()} | dict(network.named_buffers())
    ours = to_state_dict({"params": gradients, **changed})
    names = [name for name in ours if not name.endswith("V.norm.bias")]  # that gradient is rounding alone
    assert np.abs(ours["lgta.F.weight"]).max() > 0
    assert_close({name: ours[name] for name in names}, {name: theirs[name].numpy() for name in names}, 1e-4)


def test_a_split_batch_gives_the_same_running_statistics():
    values, valid = RANDOM.normal(2, 3, (2, 4, 5)).astype("f"), np.arange(8).reshape(2, 4) < 3

    def statistics(values, valid, axis="devices"):
        return RunningStandardiser(axis).apply({}, values, valid, True, mutable=True)[1]["batch_stats"]

    split = jax.vmap(statistics, axis_name="devices")(values, valid)
    counted = np.float64(values[valid])
    expected = {"mean": 0.05 * counted.mean(axis=0), "var": 0.95 + 0.05 * (counted**2).mean(axis=0)}
    assert_close(split, jax.tree.map(lambda each: np.stack([each, each]), expected))
