"""Pre-training, and what the trainer does for any task: schedules, patience and the slower backbone."""

import dataclasses

import jax
import numpy as np
import pytest
import torch

from hitan_jax.model.backbone import Arithmetic
from hitan_jax.model.task import HiTANTask
from hitan_jax.model.weights import initial_weights
from hitan_jax.networks.autoencoder import Reconstruction, enlarged, with_backbone
from hitan_jax.networks.c3d import C3DTask
from hitan_jax.networks.r2plus1d import R2Plus1DTask
from hitan_jax.networks.segments import TSMTask, TSNTask
from hitan_jax.networks.tcn import TCNTask
from hitan_jax.settings import Architecture, Execution, Recipe
from hitan_jax.training.feed import Examples
from hitan_jax.training.optimiser import Optimiser
from hitan_jax.training.sampling import Block
from hitan_jax.training.trainer import Fold, FoldState, Trainer, Training
from tests.hitan_jax.helpers import SMALL, assert_close, striped_examples


def trained(task, recipe, examples, fold):
    start = FoldState.start(initial_weights(task.model, 0), recipe.epochs, task.optimiser)
    training = Training(Trainer(task, recipe, Execution(), examples, [fold]), [fold], [start])
    list(training.epochs())
    return start, training.states()[0]


def test_it_learns_to_reconstruct_clips_that_it_has_not_seen():
    random, (rows, columns) = np.random.default_rng(0), np.ogrid[:13, :13]
    centres = random.uniform(2, 11, (2, 30, 6, 1, 1))
    clips = (230 * np.exp(-((rows - centres[0]) ** 2 + (columns - centres[1]) ** 2) / 18)).astype(np.uint8)
    task, fold = Reconstruction.of(HiTANTask(SMALL)), Fold(0, 0, np.arange(25), np.arange(25, 30))
    _, state = trained(task, Recipe(40, 5, 3e-3), Examples.unlabelled(clips), fold)
    assert state.best.loss < 0.1 * (clips / 255).var()


@pytest.mark.parametrize("kind", [HiTANTask, TCNTask, C3DTask, R2Plus1DTask, TSNTask, TSMTask])
def test_every_deep_methods_autoencoder_has_that_methods_backbone(kind):
    classifier = kind.build(Architecture(frames=5, selected_frames=2, width=32), 3, 2)
    task, key = Reconstruction.of(classifier), jax.random.key(0)

    def run(clips):
        own, theirs = (each.model.lazy_init(key, **each.model.example_inputs()) for each in (task, classifier))
        with_backbone(theirs, own)  # checks the shapes
        return task.forward(own, task.batch(Block(clips, np.zeros((2, 2))), np.arange(2), None), 0)

    assert jax.eval_shape(run, jax.ShapeDtypeStruct((2, 9, 45, 45), np.uint8)).shape == (2,)


@pytest.mark.parametrize(("length", "wanted"), [(4, 8), (4, 9), (4, 7), (4, 4)])
def test_enlarging_repeats_each_pixel(length, wanted):
    result = enlarged(np.arange(length, dtype="f").reshape(1, -1, 1), (wanted,)).ravel()
    np.testing.assert_array_equal(result, np.minimum(np.arange(wanted) // (1 + (wanted > length)), length - 1))


def test_after_pre_training_only_the_backbone_learns_at_a_tenth_of_the_rate():
    task, fold = HiTANTask(SMALL.clone(arithmetic=Arithmetic())), Fold(0, 0, np.arange(5), np.arange(5, 9))
    moves = []
    for pretrain_epochs in 0, 1:
        start, state = trained(task, Recipe(1, 5, 0.1, pretrain_epochs=pretrain_epochs), striped_examples(), fold)
        moves.append(jax.tree.map(np.subtract, state.learner.weights["params"], start.learner.weights["params"]))
    usual, slower = moves
    assert_close(slower.pop("backbone"), jax.tree.map(lambda move: move / 10, usual.pop("backbone")))
    assert_close(slower, usual)


@pytest.mark.parametrize(
    ("rule", "theirs"),
    [("sgd", lambda p: torch.optim.SGD(p, 0.1, momentum=0.9)), ("rmsprop", lambda p: torch.optim.RMSprop(p, 0.1))],
)
def test_the_rules_and_their_schedule_equal_pytorchs(rule, theirs):
    optimiser, recipe = Optimiser(rule, drop_after=4, of_epochs=12, drops_again=True), Recipe(12, learning_rate=0.1)
    ours, parameter = np.zeros(5, "f"), torch.zeros(5, requires_grad=True)
    state, peer = optimiser.transformation.init(ours), theirs([parameter])
    schedule = torch.optim.lr_scheduler.StepLR(peer, 4)
    for epoch, gradient in enumerate(np.random.default_rng(0).normal(size=(12, 5)).astype("f"), start=1):
        direction, state = optimiser.transformation.update(gradient, state)
        ours, parameter.grad = ours - optimiser.rate(recipe, epoch) * direction, torch.tensor(gradient)
        peer.step()
        schedule.step()
    assert_close(ours, parameter.detach().numpy())


def test_patience_ends_a_fold_that_many_epochs_after_its_best():
    class Patient(HiTANTask):
        optimiser = Optimiser(patience=3)
        selected_frames = 6

    examples = striped_examples()
    misleading = dataclasses.replace(
        examples, labels=np.where(np.arange(36) < 22, examples.labels, 2 - examples.labels)
    )
    _, state = trained(Patient(SMALL), Recipe(50, 5), misleading, Fold(0, 0, np.arange(22), np.arange(22, 29)))
    losses = [epoch.validation_loss for epoch in state.epochs]
    assert len(losses) == np.argmin(losses) + 4 < 50
