"""Whole trainings: every way of running them gives the same weights."""

import dataclasses
import functools
import itertools
import logging

import jax
import numpy as np
import pytest
import torch

from hitan_jax.errors import HitanError
from hitan_jax.inference import Classifier
from hitan_jax.model.weights import initial_weights
from hitan_jax.porting import twin
from hitan_jax.porting.layouts import to_state_dict
from hitan_jax.settings import Execution, Recipe
from hitan_jax.training import checkpoint
from hitan_jax.training.feed import Delivery, StreamedFeed
from hitan_jax.training.optimiser import Optimiser
from hitan_jax.training.trainer import Fold, FoldState, Trainer, Training
from tests.hitan_jax.helpers import SMALL, assert_close, assert_identical, striped_examples

EXAMPLES = striped_examples()
FOLDS = [Fold(0, 0, np.arange(22), np.arange(22, 29)), Fold(1, 0, np.arange(10, 23), np.arange(5))]
UNSEEN = np.arange(29, 36)
RECIPE = Recipe(epochs=50, batch_size=5)


def start(fold, recipe=RECIPE):
    return FoldState.start(initial_weights(SMALL, fold.seed, fold.index), recipe.epochs)


def finish(training, epochs=None):
    list(itertools.islice(training.epochs(), epochs))
    return training.states()


def train(recipe=RECIPE, folds=FOLDS, examples=EXAMPLES, epochs=None, **execution):
    trainer = Trainer(SMALL, recipe, Execution(**execution), examples, folds)
    trainings = (Training(trainer, group, [start(fold, recipe) for fold in group]) for group in trainer.groups(folds))
    return [state for training in trainings for state in finish(training, epochs)]


reference = functools.cache(train)


def timeless(states):
    return [
        (state.learner, state.best, [epoch._replace(train_seconds=0) for epoch in state.epochs]) for state in states
    ]


def compute_twin_statistics(weights, clips, sizes):
    """Returns PyTorch's BatchNorm statistics of all `clips` as one batch, by layer."""
    network = twin.HiTAN(3, 2, **dataclasses.asdict(SMALL.architecture)).double()
    network.load_state_dict({name: torch.tensor(array) for name, array in to_state_dict(weights).items()}, strict=False)
    layers = [module for module in network.modules() if isinstance(module, torch.nn.BatchNorm2d)]
    for layer in layers:
        layer.momentum = 1.0
    network(torch.tensor(clips), torch.tensor(sizes))
    return [(layer.running_mean.numpy(), layer.running_var.numpy()) for layer in layers]


def measure_statistics_error(batch_stats, expected):
    """Returns the largest error of a mean in standard deviations, or of the logarithm of a standard deviation."""
    errors = [
        ((layer["mean"] - mean) / np.sqrt(variance), np.log(layer["var"] / variance) / 2)
        for layer, (mean, variance) in zip(batch_stats["backbone"].values(), expected, strict=True)
    ]
    return max(np.abs(error).max() for error in errors)


def accuracy(state):
    outputs = Classifier(SMALL, state.best.weights)(next(EXAMPLES.blocks([UNSEEN])), EXAMPLES.sizes[UNSEEN])
    return np.mean(outputs.label_logits.argmax(axis=1) == EXAMPLES.labels[UNSEEN])


def test_it_learns_by_the_papers_schedule_and_keeps_the_best_epoch():
    for fold, state in zip(FOLDS, reference(), strict=True):
        epochs = state.epochs
        assert [epoch.selected_frames for epoch in epochs] == [6] * 5 + [3] * 45
        np.testing.assert_allclose([epoch.learning_rate for epoch in epochs], [1e-3] * 10 + [1e-4] * 40)
        assert state.learner.optimiser.count == sum(epoch.steps for epoch in epochs) == 50 * -(-len(fold.train) // 5)
        assert state.best.epoch == min(epochs[5:], key=lambda epoch: epoch.validation_loss).epoch
    assert accuracy(reference()[0]) == 1


def test_the_best_weights_are_those_of_the_best_epoch_and_never_of_the_warm_up():
    labels = EXAMPLES.labels.copy()
    labels[FOLDS[0].validation] = (labels[FOLDS[0].validation] + 1) % 3  # so learning makes validation worse
    misled = dataclasses.replace(EXAMPLES, labels=labels, groups=labels // 2)
    (state,) = train(folds=FOLDS[:1], examples=misled)
    assert 5 < state.best.epoch < 50
    assert min(epoch.validation_loss for epoch in state.epochs[:5]) < state.best.loss
    (stopped,) = train(folds=FOLDS[:1], epochs=int(state.best.epoch))
    assert_identical(state.best.weights["params"], stopped.learner.weights["params"])


@pytest.mark.parametrize(
    ("epochs", "warm_up", "full_rate"), [(1, 0, 1), (5, 1, 4), (12, 1, 10), (50, 5, 10), (200, 5, 10)]
)
def test_the_schedule_shrinks_with_the_epochs(epochs, warm_up, full_rate):
    assert (Recipe(epochs).warm_up_epochs, Optimiser().full_rate_epochs(epochs)) == (warm_up, full_rate)


def test_a_sweeps_d_gives_no_warm_up_to_a_network_that_selects_no_frames():
    fold, delivery = dataclasses.replace(FOLDS[0], selected_frames=2), Delivery(None, None, 0, True)
    selects_none = SMALL.clone(architecture=dataclasses.replace(SMALL.architecture, second_level="none"))
    for model, may_be_best, last_d in (SMALL, False, 2), (selects_none, True, 0):
        trainer = Trainer(model, RECIPE, Execution(), EXAMPLES, [fold])
        assert trainer.controls(fold, 1, delivery).may_be_best == may_be_best
        assert trainer.controls(fold, 50, delivery).d == last_d


def test_test_cases_change_no_weight_and_the_seed_does():
    labels, sizes = EXAMPLES.labels.copy(), EXAMPLES.sizes.copy()
    labels[UNSEEN], sizes[UNSEEN] = 0, 99
    changed = dataclasses.replace(EXAMPLES, labels=labels, groups=labels // 2, sizes=sizes)
    assert_identical(timeless(train(examples=changed)), timeless(reference()))
    assert train(folds=[dataclasses.replace(FOLDS[0], seed=1)])[0].best.loss != reference()[0].best.loss


def test_nothing_compiles_again_for_other_epochs_folds_or_settings(caplog):
    reference()
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        train(Recipe(3, 5, learning_rate=1e-2, coarse_weight=1), [Fold(4, 9, np.arange(3, 31), np.arange(3))])
        assert "Compiling" not in caplog.text
        jax.jit(lambda: 1)()
        assert "Compiling" in caplog.text


def test_streaming_gives_the_same_weights():
    trainer = Trainer(SMALL, RECIPE, Execution(resident_mb=0), EXAMPLES, FOLDS)
    assert isinstance(trainer.feed, StreamedFeed)
    trainer.feed = StreamedFeed(EXAMPLES, trainer.placement, 5, block_bytes=10 * EXAMPLES.clip_bytes)
    assert_identical(timeless(finish(Training(trainer, FOLDS[:1], [start(FOLDS[0])]))), timeless(reference()[:1]))


def test_going_on_from_a_checkpoint_gives_the_same_weights(tmp_path):
    for epochs in 3, 7:
        checkpoint.save_last(tmp_path, epochs, train(folds=FOLDS[:1], epochs=epochs)[0])
    assert [path.name for path in tmp_path.iterdir()] == ["last-00007"]
    restored = checkpoint.load_last(tmp_path, start(FOLDS[0]))
    training = Training(Trainer(SMALL, RECIPE, Execution(), EXAMPLES, FOLDS), FOLDS[:1], [restored])
    assert_identical(timeless(finish(training)), timeless(reference()[:1]))


def test_folds_trained_together_equal_folds_trained_alone():
    """One of them starts an epoch ahead, as after a kill between two folds' checkpoints."""
    recipe = Recipe(epochs=2, batch_size=5)
    trainer = Trainer(SMALL, recipe, Execution(together="vmap"), EXAMPLES, FOLDS)
    assert trainer.groups(FOLDS) == [FOLDS]
    states = finish(Training(trainer, FOLDS, [start(FOLDS[0], recipe), train(recipe, epochs=1)[1]]))
    for state, alone in zip(states, train(recipe), strict=True):
        assert state.learner.optimiser.count == alone.learner.optimiser.count
        assert_close(timeless([state])[0][2], timeless([alone])[0][2], 1e-4)
        assert_close(state.learner.weights["batch_stats"], alone.learner.weights["batch_stats"], 1e-4)
        assert_close(state.best.weights["batch_stats"], alone.best.weights["batch_stats"], 1e-4)


def test_the_gpu_path_learns_like_the_cpu_path(monkeypatch):
    """bfloat16, folds side by side, and loops that run through their padding."""
    monkeypatch.setattr("hitan_jax.training.trainer.on_cpu", lambda: False)
    states = train(precision="bfloat16", together="vmap")
    assert {leaf.dtype for leaf in jax.tree.leaves(states[0].learner.weights)} == {np.dtype("float32")}
    for state, exact in zip(states, reference(), strict=True):
        assert state.learner.optimiser.count == exact.learner.optimiser.count
        assert 0 < abs(state.best.loss - exact.best.loss) < 0.15
    assert accuracy(states[0]) == 1


def test_validation_and_best_weights_use_statistics_of_all_training_cases():
    """After 10 steps, running averages would still hold 35% of their initial values."""
    recipe, fold = Recipe(epochs=2, batch_size=5, augment=False), FOLDS[0]  # as the reference has none
    (state,) = train(recipe, [fold])
    clips = next(EXAMPLES.blocks([fold.train]))[:, :6] / 255
    for weights in state.learner.weights, state.best.weights:  # as last validated, and as stored
        expected = compute_twin_statistics(weights, clips, EXAMPLES.sizes[fold.train])
        assert measure_statistics_error(weights["batch_stats"], expected) < 0.15
    assert measure_statistics_error(start(fold).best.weights["batch_stats"], expected) > 1


def test_a_loss_that_is_not_finite_stops_training():
    with pytest.raises(HitanError, match="not finite in epoch 1 of fold 0"):
        train(dataclasses.replace(RECIPE, learning_rate=1e30))
