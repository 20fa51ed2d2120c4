"""Each fold's auto-encoder, kept in `fold_K/pretraining/`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from experiments.methods.fold_training import FoldTraining
from experiments.methods.interface import FoldTask
from hitan_jax.model.weights import Weights
from hitan_jax.networks.autoencoder import LEARNING_RATE, Reconstruction

FOLDER = "pretraining"


def pretrain(classifier: FoldTraining, folds: Sequence[FoldTask]) -> dict[Path, Weights]:
    """The auto-encoders' weights, by their folds' folders. They learn from the training cases, and use no label."""
    recipe = classifier.recipe
    training = replace(
        classifier,
        task=Reconstruction.of(classifier.task),
        recipe=replace(recipe, epochs=recipe.pretrain_epochs, learning_rate=LEARNING_RATE, pretrain_epochs=0),
        execution=replace(classifier.execution, profile=False),
        title="Auto-encoder epochs",
    )
    own = [replace(fold, folder=fold.folder / FOLDER, recipe=None) for fold in folds]
    return {fold.folder.parent: weights for fold, weights in training.run(own)}
