"""The train step of each deep rival and of DWFN, with its own recipe, beside its PyTorch twin in each gear."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from data_pipeline.cohort import Cohort
from data_pipeline.errors import InputError
from data_pipeline.settings import Preprocessing
from experiments.benchmarks.pytorch_step import Gear
from experiments.benchmarks.rival_peer import TWINS, RivalPeer
from experiments.benchmarks.timing import Comparison
from experiments.benchmarks.training import ONE_DEVICE, against_pytorch
from experiments.benchmarks.workload import made_up_cohort, made_up_folds
from experiments.methods.network import NetworkFamily, examples_of
from experiments.registry import METHODS
from experiments.settings.flat import with_settings
from hitan_jax.networks.dwfn import plane_kinds
from hitan_jax.runtime import on_cpu
from hitan_jax.settings import Architecture, Recipe
from hitan_jax.training.feed import Examples
from hitan_jax.training.trainer import Trainer

STEPS, QUICK_STEPS = 22, 2
"""In one call, which pays for fresh memory once. An epoch of the paper's protocol has at least as many."""
TARGETS = {"dwfn": 2.0, "tcn": 3.0, "cnn-lstm": 3.0}
"""The others should be no slower than PyTorch."""


def run(quick: bool, sizes: Sequence[int] = (), models: Sequence[str] = ()) -> list[Comparison]:
    """Without `sizes`, a GPU times each model at its own size, and a CPU all at HiTAN's."""
    if unknown := [model for model in models if model not in TWINS]:
        raise InputError(f"--models must be among {', '.join(TWINS)}, not {', '.join(unknown)}.")
    comparisons = []
    for model in models or TWINS:
        own = with_settings(Preprocessing(), {} if on_cpu() else METHODS[model].defaults).size
        for size in sizes or [own]:
            comparisons += _compare(model, size, quick)
    return comparisons


def _compare(model: str, size: int, quick: bool) -> list[Comparison]:
    entry, steps = METHODS[model], QUICK_STEPS if quick else STEPS
    architecture, recipe = with_settings(Architecture(), entry.defaults), with_settings(Recipe(), entry.defaults)
    family = entry.family
    assert isinstance(family, NetworkFamily)
    cohort = made_up_cohort(Preprocessing(size=size), 2 * steps * recipe.batch_size)  # a fold trains on 64%
    task, folds = family.task(architecture, cohort.cases.hierarchy), made_up_folds(len(cohort.cases))
    examples = _noise_planes(cohort, architecture) if model == "dwfn" else family.examples(cohort, architecture)
    call = Trainer(task, recipe, ONE_DEVICE, examples, folds).first_calls(folds, steps)["train"]
    peer = RivalPeer(rule=task.optimiser.rule, model=model, frames=architecture.frames, batch=recipe.batch_size)

    def targets(ranked: list[Gear]) -> dict[Gear, float]:
        """Against the fastest gear that is as precise as we are."""
        return {next(gear for gear in ranked if not (on_cpu() and gear.bfloat16)): TARGETS.get(model, 1.0)}

    return against_pytorch(f"{entry.title} step at {size}×{size}", (call.run, call.steps), size, quick, targets, peer)


def _noise_planes(cohort: Cohort, architecture: Architecture) -> Examples:
    """A made-up cohort has no views to make DWFN's inputs from, so its frames stand in for them."""
    planes = np.arange(len(plane_kinds(architecture))) % cohort.preprocessing.key_frames
    return dataclasses.replace(
        examples_of(cohort),
        blocks=lambda rows: (np.moveaxis(clips[:, planes], 1, -1) for clips in cohort.clips.blocks(rows)),
        clip_bytes=len(planes) * cohort.preprocessing.size**2,
    )
