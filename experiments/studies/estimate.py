"""How long a run will take, roughly: its networks' arithmetic over this machine's measured rate."""

import functools
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from experiments.benchmarks.timing import seconds_of
from experiments.cross_validation.plan import Plan
from experiments.methods.auto import VARIANTS
from experiments.methods.network import NetworkFamily
from experiments.registry import METHODS
from experiments.settings.flat import with_settings
from hitan_jax.model.weights import blank_weights
from hitan_jax.runtime import on_cpu

SECONDS_TO_COMPILE = 15.0
SECONDS_PER_FOLD = 2.0
"""For checkpoints, test scores and the report, or for all of a method that is no network."""
SECONDS_PER_DETECTOR = 60.0
LEAST_SECONDS_PER_STEP = 1e-3
PASSES = 3.3
"""A train step is a forward pass and two as long backward, and validation adds a tenth."""
# The share of a large matrix product's rate that these small networks reach.
ON_A_CPU, ON_A_GPU = 0.7, 0.05


def seconds_to_run(plan: Plan, folds: int, compiles: bool) -> float:
    experiment = plan.experiment
    if experiment.method == "auto":
        hitan = with_settings(experiment, {"model": "hitan", "encoder": "none"})
        return len(VARIANTS) * seconds_to_run(replace(plan, experiment=hitan), folds, compiles)
    family, recipe = METHODS[experiment.method].family, experiment.recipe
    seconds = folds * (SECONDS_PER_FOLD + SECONDS_PER_DETECTOR * (experiment.roi == "detect"))
    if not folds or not isinstance(family, NetworkFamily):
        return seconds
    model = family.task(experiment.architecture, plan.source.cases.hierarchy).model
    per_step = PASSES * recipe.batch_size * _flops_per_case(model, plan.source.preprocessing.size) / _flops_per_second()
    steps = folds * (recipe.epochs + 2 * recipe.pretrain_epochs) * len(plan.splits[0].train) / recipe.batch_size
    return seconds + SECONDS_TO_COMPILE * compiles + steps * max(per_step, LEAST_SECONDS_PER_STEP)


@functools.cache
def _flops_per_case(model: Any, size: int) -> float:
    inputs = model.example_inputs()
    if (shape := inputs["clips"].shape)[2:] and model.architecture.encoder == "none":
        inputs["clips"] = jax.ShapeDtypeStruct((*shape[:2], size, size, *shape[4:]), "f")
    with jax.default_device(jax.local_devices(backend="cpu")[0]):  # other devices count only once they have compiled
        costs: Any = jax.jit(model.apply).lower(blank_weights(model), **inputs).cost_analysis()
    return costs["flops"]


@functools.cache
def _flops_per_second() -> float:
    side = 1024 if on_cpu() else 4096
    matrix = jnp.linspace(0, 1, side * side).reshape(side, side)
    seconds = min(seconds_of(lambda: (matrix @ matrix).block_until_ready()) for _ in range(5))
    return 2 * side**3 / seconds * (ON_A_CPU if on_cpu() else ON_A_GPU)
