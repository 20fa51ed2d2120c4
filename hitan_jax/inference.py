"""Scores stored clips with trained weights, in full float32 whatever trained them."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Shaped

from hitan_jax.model.hitan import HiTAN
from hitan_jax.model.task import as_task
from hitan_jax.model.weights import Weights
from hitan_jax.runtime import choose_arithmetic, exact_float32, jit_untuned
from hitan_jax.settings import Execution
from hitan_jax.tasks import Task, Verdict
from hitan_jax.training.sampling import Block

BATCH = 4
"""With 20 frames a case, this fills whole vectors, and its maps stay in the processor's cache."""

Clips = Shaped[np.ndarray, "cases key_frames ..."]
Sizes = Float[np.ndarray, "cases 2"]
Times = Float[np.ndarray, "cases key_frames"] | None

_KEPT: dict[str, Callable[[Task, Any], Any]] = {
    "outputs": lambda task, outputs: outputs,
    "verdict": lambda task, outputs: task.verdict(outputs),
    "logits": lambda task, outputs: list(task.verdict(outputs)[:2]),
}


@functools.cache
def _program(task: Task, structure: Any, kept: str) -> Callable[..., Any]:
    """It takes the weights as a flat list, which is a tenth quicker for one case."""

    def classify(leaves: list[jax.Array], clips: jax.Array, sizes: jax.Array, times: jax.Array | None) -> Any:
        chex.assert_shape(sizes, (len(clips), 2))
        weights, d = structure.unflatten(leaves)
        with exact_float32():
            batch = task.batch(Block(clips, sizes, times=times), jnp.arange(len(clips)), None)
            return _KEPT[kept](task, task.forward(weights, batch, d))

    return jit_untuned(classify)


class Classifier:
    def __init__(self, network: Task | HiTAN, weights: Weights, execution: Execution | None = None) -> None:
        exact, task = dataclasses.replace(execution or Execution(), precision="float32"), as_task(network)
        self._leaves, structure = jax.tree.flatten(jax.device_put((weights, np.int32(task.selected_frames))))
        task = task.computed_with(choose_arithmetic(exact))
        self._programs = {kept: _program(task, structure, kept) for kept in _KEPT}

    def __call__(self, clips: Clips, sizes: Sizes, times: Times = None) -> Any:
        """All that the module returns, as NumPy arrays: for HiTAN, the logits and named intermediates."""
        return self._run("outputs", clips, sizes, times)

    def verdict(self, clips: Clips, sizes: Sizes, times: Times = None) -> Verdict:
        return self._run("verdict", clips, sizes, times)

    def logits(self, clips: Clips, sizes: Sizes, times: Times = None) -> list[Any]:
        """Only those of the labels, and of the groups."""
        return self._run("logits", clips, sizes, times)

    def _run(self, kept: str, clips: Clips, sizes: Sizes, times: Times) -> Any:
        program, count = self._programs[kept], len(clips)
        inputs = clips, sizes.astype(np.float32), None if times is None else times.astype(np.float32)
        if count == 1:
            return jax.tree.map(np.asarray, program(self._leaves, *inputs))
        results = []
        for start in range(0, count, BATCH):  # the last batch is filled up from the first cases
            rows = slice(start, start + BATCH) if start + BATCH <= count else np.arange(start, start + BATCH) % count
            results.append(program(self._leaves, *(None if each is None else each[rows] for each in inputs)))
        return jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *results)
