"""The train step against PyTorch in float64, and what padding and sampling do."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
import torch

from hitan_jax.model.backbone import Arithmetic
from hitan_jax.model.task import HiTANTask
from hitan_jax.porting import twin
from hitan_jax.porting.layouts import to_state_dict
from hitan_jax.training.sampling import PADDING, Batch, Block, Draws, draw, frame_indices, sample
from hitan_jax.training.step import Controls, Steps
from hitan_jax.training.trainer import FoldState
from tests.hitan_jax.helpers import SMALL, assert_close, assert_identical, random_weights

RANDOM = np.random.default_rng(1)
LABELS = np.array([0, 1, 2, 1, 2], np.int32)
BLOCK = Block(RANDOM.integers(0, 256, (5, 6, 14, 14), np.uint8), RANDOM.random((5, 2), "f"), LABELS, LABELS // 2)
WEIGHTS = random_weights(SMALL)
LEARNER = FoldState.start(WEIGHTS, 1).learner
CONTROLS = Controls(np.uint32([1, 2]), 1, 0, 1e-3, 3, 0.25, True, 1.0)
NO_DROPOUT = dataclasses.replace(SMALL.architecture, dropout=0.0)


@functools.cache
def train_step(convolution, random):
    model = SMALL.clone(arithmetic=Arithmetic(convolution), architecture=SMALL.architecture if random else NO_DROPOUT)
    return jax.jit(Steps(HiTANTask(model), augment=random).train_step)


def twin_in_float64():
    network = twin.HiTAN(3, 2, **dataclasses.asdict(NO_DROPOUT)).double()
    state = {name: torch.tensor(array) for name, array in to_state_dict(WEIGHTS).items()}
    network.load_state_dict(network.state_dict() | state)
    return network


def twin_loss(network, rows):
    clips, sizes, labels, groups = (torch.tensor(column[rows]) for column in BLOCK[:4])
    return twin.joint_loss(network(clips.double() / 255, sizes.double()), labels.long(), groups.long())


@pytest.mark.parametrize("convolution", ["kernels", "plain", "packed"])
def test_gradients_equal_the_twins_with_a_padding_case(convolution):
    steps = Steps(HiTANTask(SMALL.clone(arithmetic=Arithmetic(convolution), architecture=NO_DROPOUT)))
    batch = Batch(BLOCK.clips / np.float32(255), *BLOCK[1:4], valid=np.arange(5) != 1)
    gradients, _, tally = jax.jit(steps.gradients)(WEIGHTS, batch, None, CONTROLS)
    network = twin_in_float64()
    loss = twin_loss(network, [0, 2, 3, 4])
    loss.backward()
    assert_close(tally.loss / tally.cases, loss.item())
    ours, theirs = to_state_dict({"params": gradients}), {n: p.grad.numpy() for n, p in network.named_parameters()}
    for attention in "nlta", "lgta":  # a shift of all keys moves no softmax, so this gradient is rounding alone
        name = f"{attention}.attend.V.norm.bias"
        assert np.abs(ours[name]).max() < 1e-6
        del ours[name], theirs[name]
    assert_close(ours, theirs, 1e-4)


def test_adam_steps_equal_the_twins():
    network, learner = twin_in_float64(), LEARNER
    adam = torch.optim.Adam(network.parameters(), 1e-3)
    for step, rows in enumerate(np.array([[0, 1, 2], [3, 4, PADDING], [4, 2, 0], [1, 3, 2], [0, 4, 1]])):
        learner, tally = train_step("kernels", False)(learner, BLOCK, rows, step, CONTROLS)
        adam.zero_grad()
        loss = twin_loss(network, rows[rows != PADDING])
        loss.backward()
        adam.step()
        assert_close(tally.loss / tally.cases, loss.item(), 1e-4)
    start, theirs = to_state_dict(WEIGHTS), network.state_dict()
    for name, ours in to_state_dict(learner.weights).items():
        if not name.endswith("V.norm.bias"):  # Adam scales its rounding noise up to whole steps
            moved = theirs[name].numpy() - start[name]
            assert np.linalg.norm(ours - start[name] - moved) <= 0.005 * np.linalg.norm(moved), name

    outputs = jax.jit(SMALL.apply)(learner.weights, BLOCK.clips / np.float32(255), BLOCK.sizes)
    with torch.no_grad():
        expected = network.eval()(torch.tensor(BLOCK.clips).double() / 255, torch.tensor(BLOCK.sizes).double())
    assert_close(outputs[:2], [logits.numpy() for logits in expected[:2]], 1e-4)
    np.testing.assert_array_equal(outputs.selected, expected.selected)


def test_padding_changes_nothing_even_with_dropout_and_augmentation():
    step = train_step("kernels", True)
    learner, tally = step(LEARNER, BLOCK, np.array([3, 1]), 0, CONTROLS)
    padded, padded_tally = step(LEARNER, BLOCK, np.array([3, 1, PADDING, PADDING]), 0, CONTROLS)
    assert_close((padded.weights["batch_stats"], padded_tally), (learner.weights["batch_stats"], tally))
    assert_close(
        *(np.concatenate([a.ravel() for a in jax.tree.leaves(each.optimiser.mu)]) for each in (padded, learner))
    )

    idle, idle_tally = step(learner, BLOCK, np.full(4, PADDING), 1, CONTROLS)
    assert_identical((idle, idle_tally[:3]), (learner, (0, 0, 0)))


def test_frames_are_spread_evenly_to_the_last():
    for key_frames, frames in [(48, 20), (48, 48), (10, 20), (48, 1)]:
        for start, actual in enumerate(frame_indices(np.arange(8), key_frames, frames)):
            np.testing.assert_array_equal(actual, np.floor(np.linspace(start, key_frames - 1, frames) + 0.5 + 1e-9))


def test_a_clip_is_turned_as_a_whole():
    rows = np.full(6, 2)
    clips = np.rint(255 * sample(BLOCK, rows, 6, Draws(np.zeros(6, int), np.arange(6))).clips)
    clip = BLOCK.clips[2]
    assert_identical(
        list(clips), [clip, clip[:, :, ::-1], clip[:, ::-1], *(np.rot90(clip, k, (1, 2)) for k in (1, 2, 3))]
    )


def test_draws_cover_the_papers_ranges():
    bits = jax.random.bits(jax.random.key(0), (2000, 3))
    draws = draw(bits, spare_frames=28)
    assert (np.unique(draws.start).tolist(), np.unique(draws.turn).tolist()) == (list(range(11)), list(range(6)))
    assert draw(bits, spare_frames=2).start.max() == 2
