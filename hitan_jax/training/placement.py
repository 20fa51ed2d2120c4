"""Where folds and batches go: one device, folds spread over several, or each batch split over several."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import numpy as np
from jax.experimental import multihost_utils

from hitan_jax.runtime import jit_for_training, on_cpu
from hitan_jax.settings import Execution
from hitan_jax.training.step import Tree, unstack

AXIS = "devices"
MOST_FOLDS_PER_DEVICE = 5
MOST_WEIGHTS_TOGETHER = 1_000_000
"""A larger network fills a GPU alone, so training its folds together would only multiply the memory."""


@dataclasses.dataclass(frozen=True)
class Placement:
    """Arrays have a leading axis of folds and, with several devices, one of this process's devices before that."""

    parallel: Literal["none", "folds", "batch"] = "none"
    folds_per_device: int = 1

    @classmethod
    def choose(cls, execution: Execution, folds: int, weights: int = 0) -> "Placement":
        """`weights` is the network's size."""
        parallel = "none" if jax.device_count() == 1 else execution.parallel
        if parallel == "auto":  # folds never wait for each other, so spreading them is the quicker way
            parallel = "folds" if folds > 1 else "batch"
        fills_device = on_cpu() or weights > MOST_WEIGHTS_TOGETHER
        alone = fills_device if execution.together == "auto" else execution.together == "no"
        share = -(-folds // cls(parallel).folds)
        rounds = share if alone else -(-share // MOST_FOLDS_PER_DEVICE)
        return cls(parallel, -(-share // rounds))

    @property
    def folds(self) -> int:
        """How many train at once."""
        return self.folds_per_device * (jax.device_count() if self.parallel == "folds" else 1)

    @property
    def batch_axis(self) -> str | None:
        return AXIS if self.parallel == "batch" else None

    def compile(self, function: Callable[..., Any]) -> Any:
        return jit_for_training(function) if self.parallel == "none" else jax.pmap(function, AXIS)

    def replicate(self, tree: Tree) -> Tree:
        """Sends one copy to each device."""
        if self.parallel == "none":
            return jax.device_put(tree)
        return _send(jax.tree.map(lambda a: np.broadcast_to(a, (jax.local_device_count(), *np.shape(a))), tree))

    def spread(self, folds: Sequence[Tree]) -> Tree:
        """Sends each of `self.folds` trees to where its fold trains."""
        stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *folds)
        if self.parallel != "folds":
            return self.replicate(stacked)
        own = (jax.process_count(), jax.local_device_count(), self.folds_per_device)
        return _send(jax.tree.map(lambda a: a.reshape(*own, *a.shape[1:])[jax.process_index()], stacked))

    def gather(self, tree: Tree) -> list[Tree]:
        """Each fold's tree, on every host."""
        tree = jax.device_get(tree)
        if self.parallel == "batch":
            tree = unstack(tree)[0]
        elif self.parallel == "folds":
            if jax.process_count() > 1:
                tree = multihost_utils.process_allgather(tree, tiled=True)
            tree = jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:]), tree)
        return unstack(tree)


@functools.cache
def _sender() -> Callable[[Tree], Tree]:
    return jax.pmap(lambda tree: tree, AXIS)


def _send(tree: Tree) -> Tree:
    return _sender()(tree)
