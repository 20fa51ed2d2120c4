"""BatchNorm statistics of a network whose true moments follow from its weights."""

import dataclasses

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import pytest

from hitan_jax.model.base import ClipClassifier
from hitan_jax.model.weights import initial_weights
from hitan_jax.networks.convolutions import BatchNorm
from hitan_jax.settings import Architecture, Execution, Recipe
from hitan_jax.tasks import Task
from hitan_jax.training.calibration import STEPS_PER_REPLAY, plan_replay
from hitan_jax.training.feed import StreamedFeed
from hitan_jax.training.trainer import Fold, FoldState, Trainer, Training
from tests.hitan_jax.helpers import assert_identical, striped_examples

BATCH_SIZE = 4
EXAMPLES = striped_examples(cases=76)
FOLD = Fold(0, 0, np.arange(68), np.arange(68, 76))


class DriftingOffset(ClipClassifier):
    """Normalises `sizes + offset`. The offset's gradient is constant, so Adam adds the learning rate at each step."""

    @nn.compact
    def __call__(self, clips, sizes, *, train=False, valid=None, dropout_seeds=None):
        offset = self.param("offset", nn.initializers.zeros, ())
        values, valid = sizes + offset, jnp.ones(len(sizes), bool) if valid is None else valid
        BatchNorm(dataclasses.replace(self.arithmetic, convolution="plain"), name="ours")(values[:, None], valid, train)
        nn.BatchNorm(name="flax")(values, use_running_average=not train)
        nn.BatchNorm(name="frozen", use_running_average=True)(values)
        return jnp.broadcast_to(-offset, len(sizes))


class DriftingTask(Task):
    module = DriftingOffset

    def judge(self, outputs, batch, coarse_weight):
        return outputs, outputs


@pytest.mark.parametrize("is_streamed", [False, True])
def test_statistics_follow_drifting_weights(is_streamed):
    task, recipe = DriftingTask.build(Architecture(), 3, 2), Recipe(1, BATCH_SIZE, learning_rate=0.5)
    trainer = Trainer(task, recipe, Execution(), EXAMPLES, [FOLD])
    if is_streamed:
        trainer.feed = StreamedFeed(EXAMPLES, trainer.placement, BATCH_SIZE, block_bytes=1)
    initial = initial_weights(task.model, 0)
    training = Training(trainer, [FOLD], [FoldState.start(initial, 1)])
    list(training.epochs())
    sizes = EXAMPLES.sizes[FOLD.train]
    (state,) = training.states()
    for weights in state.learner.weights, state.best.weights:  # as validated, and as stored
        statistics, offset = weights["batch_stats"], weights["params"]["offset"]
        assert offset == pytest.approx(17 * 0.5, abs=1e-3)
        for layer in "ours", "flax":
            np.testing.assert_allclose(statistics[layer]["mean"], sizes.mean(axis=0) + offset, atol=1e-3)
        # The mean of the batches' variances differs from the cohort's by sampling error. Flax's are biased.
        np.testing.assert_allclose(statistics["ours"]["var"], sizes.var(axis=0, ddof=1), rtol=0.25)
        np.testing.assert_allclose(statistics["flax"]["var"], statistics["ours"]["var"] * 3 / 4, rtol=1e-3)
        assert_identical(statistics["frozen"], initial["batch_stats"]["frozen"])


def test_replay_selects_whole_batches_within_budget():
    random = np.random.default_rng(0)
    for case_count, batch_size in random.integers(1, [400, 20], (300, 2)):
        cases, step_count = np.arange(case_count), -(-case_count // batch_size)
        schedule = plan_replay(case_count, batch_size, random.choice([1, 0.1]))
        replayed = schedule.select_cases(cases, batch_size)
        steps = np.unique(replayed // batch_size)
        assert 1 <= len(steps) <= max(1, step_count // STEPS_PER_REPLAY)
        assert steps.tolist() == [schedule.offset + schedule.stride * index for index in range(len(steps))]
        assert replayed.tolist() == [case for case in cases if case // batch_size in steps]
