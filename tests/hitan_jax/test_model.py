"""Each module against the paper's equations, and what must not change the network's answer."""

import dataclasses
import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hitan_jax.model.attention import LGTA, NLTA, top_d_mask
from hitan_jax.model.backbone import Arithmetic, Backbone
from hitan_jax.model.gru import GRU
from hitan_jax.model.hitan import HiTAN, joint_loss
from hitan_jax.model.layers import Dropout
from hitan_jax.model.weights import initial_weights
from hitan_jax.settings import Architecture
from tests.hitan_jax import equations
from tests.hitan_jax.helpers import SMALL, assert_close, random_weights

WEIGHTS = random_weights(SMALL)
EXACT = jax.tree.map(np.float64, WEIGHTS)
FAST = SMALL.clone(arithmetic=Arithmetic("kernels"))
RANDOM = np.random.default_rng(0)
DESCRIPTORS = RANDOM.normal(size=(3, 6, 16)).astype("f")
CLIPS, SIZES = RANDOM.random((3, 6, 10, 14), "f"), RANDOM.normal(size=(3, 2)).astype("f")

classify = jax.jit(FAST.apply)


@pytest.mark.parametrize(
    ("convolution", "train", "shape"),
    [("plain", True, (16, 16)), ("plain", False, (9, 22)), ("packed", True, (7, 24)), ("kernels", True, (21, 13))],
)
def test_backbone(convolution, train, shape):
    frames = RANDOM.random((3, *shape), "f")
    apply = functools.partial(Backbone(Arithmetic(convolution)).apply, train=train, mutable=["batch_stats"])
    features, changed = jax.jit(apply)({kind: WEIGHTS[kind]["backbone"] for kind in WEIGHTS}, frames, np.ones(3, bool))
    expected, statistics = equations.backbone(EXACT, np.float64(frames), train)
    assert features.shape == (3, 21 * 32)
    assert_close(features, expected)
    assert_close(changed["batch_stats"], statistics if train else EXACT["batch_stats"]["backbone"])


def test_nlta():
    actual = jax.jit(NLTA(False).apply)({"params": WEIGHTS["params"]["nlta"]}, DESCRIPTORS, Dropout())
    for case, frames in enumerate(DESCRIPTORS):
        assert_close([each[case] for each in actual], equations.nlta(EXACT["params"]["nlta"], frames.T))


@pytest.mark.parametrize("straight_through", [False, True])
def test_masked_lgta_equals_one_that_gathers(straight_through):
    guides = RANDOM.normal(size=(3, 16)).astype("f")
    apply = jax.jit(LGTA(False, straight_through).apply)
    for d in (1, 3, 6):
        summary, selection = apply({"params": WEIGHTS["params"]["lgta"]}, DESCRIPTORS, guides, d, Dropout())
        for case in range(3):
            F2, A, chosen, C = equations.lgta(EXACT["params"]["lgta"], DESCRIPTORS[case].T, guides[case], d)
            assert np.flatnonzero(selection.selected[case]).tolist() == chosen.tolist()
            assert_close((summary[case], selection.scores[case], selection.attention[case, chosen]), (F2, A, C))
    assert apply._cache_size() == 1


def test_top_d_is_a_stable_sort():
    scores = RANDOM.integers(0, 4, (200, 9)).astype("f")
    ranks = np.argsort(np.argsort(-scores, axis=1, kind="stable"), axis=1)
    for d in range(1, 10):
        np.testing.assert_array_equal(top_d_mask(scores, d), ranks < d)


def test_gru():
    x, h = DESCRIPTORS[:, 0], DESCRIPTORS[:, 1]
    actual = jax.jit(GRU(False).apply)({"params": WEIGHTS["params"]["gru"]}, x, h)
    assert_close(actual, [columns.T for columns in equations.gru(EXACT["params"]["gru"], x.T, h.T)])


def test_whole_network_and_joint_loss():
    outputs = classify(WEIGHTS, CLIPS, SIZES)
    labels, groups = np.array([2, 0, 1]), np.array([1, 0, 0])
    losses = joint_loss(outputs, labels, groups, 0.25)
    for case in range(3):
        features, _ = equations.backbone(EXACT, np.float64(CLIPS[case]), train=False)
        coarse, fine = equations.heads(EXACT["params"], features, SIZES[case], D=3)
        assert_close((nn.softmax(outputs.group_logits[case]), nn.softmax(outputs.label_logits[case])), (coarse, fine))
        assert_close(losses[case], -0.25 * np.log(coarse[groups[case]]) - np.log(fine[labels[case]]))


def test_shuffled_frames_change_nothing():
    outputs = classify(WEIGHTS, CLIPS, SIZES)
    for _ in range(5):
        order = RANDOM.permutation(6)
        shuffled = classify(WEIGHTS, CLIPS[:, order], SIZES)
        assert_close(shuffled[:2], outputs[:2])
        np.testing.assert_array_equal(shuffled.selected, outputs.selected[:, order])


@pytest.mark.parametrize("selection", ["straight-through", "hard"])
def test_only_the_straight_through_selection_teaches_f(selection):
    model = FAST.clone(architecture=dataclasses.replace(SMALL.architecture, selection=selection))

    def loss(layer):
        params = {**WEIGHTS["params"], "lgta": {**WEIGHTS["params"]["lgta"], "F": layer}}
        return model.apply({**WEIGHTS, "params": params}, CLIPS, SIZES).label_logits.sum()

    gradient = jax.jit(jax.grad(loss))(WEIGHTS["params"]["lgta"]["F"])["kernel"]
    assert bool(jnp.any(gradient != 0)) == (selection == "straight-through")


def test_dropout_is_fair_and_independent():
    class Site(nn.Module):
        def __call__(self, dropout):
            return dropout(jnp.ones((50, 20, 128)), self)

    class TwoSites(nn.Module):
        @nn.compact
        def __call__(self, dropout):
            return Site()(dropout), Site()(dropout)

    first, second = np.array(TwoSites().apply({}, Dropout(jnp.arange(50, dtype=jnp.uint32), 0.1)))
    assert set(np.unique(first)) == {0, np.float32(1) / np.float32(0.9)}
    error = 4 / np.sqrt(first.size)
    assert abs(first.mean() - 1) < error
    for other in second, *(np.roll(first, 1, axis) for axis in range(3)):
        assert abs(np.corrcoef(first.ravel(), other.ravel())[0, 1]) < error


def test_first_weights():
    weights, other = (initial_weights(HiTAN(Architecture(), 7, 3), seed=0, fold=fold)["params"] for fold in (0, 1))
    assert (weights["label_head"]["kernel"].shape, weights["group_head"]["kernel"].shape) == ((128, 7), (128, 3))
    assert not weights["size"]["kernel"].any()
    np.testing.assert_allclose(weights["nlta"]["attend"]["U"]["norm"]["scale"], 128**-0.5)
    np.testing.assert_allclose(np.abs(weights["descriptor"]["kernel"]).max(), 672**-0.5, rtol=1e-3)
    assert (weights["descriptor"]["kernel"] != other["descriptor"]["kernel"]).mean() > 0.99


def test_wrong_shapes_are_refused():
    with pytest.raises(AssertionError, match="shape"):
        jax.eval_shape(SMALL.apply, WEIGHTS, CLIPS, SIZES[:2])
