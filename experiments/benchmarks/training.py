"""The train step as `cv` runs it, a whole epoch per call, beside the PyTorch twin in each of its gears."""

import dataclasses
from collections.abc import Callable, Sequence
from concurrent.futures.process import BrokenProcessPool
from functools import partial

from data_pipeline.console import say
from data_pipeline.errors import InputError
from experiments.benchmarks.pytorch_step import ENVIRONMENT, Gear, Peer, take_steps
from experiments.benchmarks.timing import Comparison, median_seconds, own_process
from experiments.benchmarks.workload import Shape, made_up_cohort, made_up_folds
from experiments.methods.network import build_model, examples_of
from hitan_jax.runtime import on_cpu
from hitan_jax.settings import Execution, Recipe
from hitan_jax.training.trainer import Trainer

EAGER = Gear()
CPU_GEARS = (
    EAGER,
    *(Gear(bfloat16, True, compiled) for bfloat16 in (False, True) for compiled in (False, True)),
)
GPU_GEARS = (EAGER, Gear(True, True), Gear(True, True, cuda_graph=True), Gear(True, True, True, cuda_graph=True))
ONE_DEVICE = Execution(parallel="none")
OURS = "ours"
CASES, QUICK_CASES = 343, 31
"""These leave each fold 22, or 2, batches of ten to train on, of which at most one case is padding."""


def run(quick: bool, shapes: Sequence[Shape]) -> list[Comparison]:
    comparisons = []
    for shape in shapes:
        ours, peer = _our_epoch(shape, quick), Peer(shape.batch, shape.frames)
        comparisons += against_pytorch(f"Train on {shape}", ours, shape.size, quick, _targets, peer)
    return comparisons


def _targets(ranked: list[Gear]) -> dict[Gear, float]:
    if on_cpu():
        return {ranked[0]: 2.0, next(gear for gear in ranked if not gear.bfloat16): 3.0}
    return {ranked[0]: 2.0, EAGER: 10.0}


def against_pytorch(
    work: str,
    ours: tuple[Callable[[], object], int],
    size: int,
    quick: bool,
    targets: Callable[[list[Gear]], dict[Gear, float]],
    peer: Peer,
) -> list[Comparison]:
    """`ours` is a call and the steps that it takes. `targets` is given the gears, fastest first."""
    gears = [gear for gear in (CPU_GEARS if on_cpu() else GPU_GEARS) if not (quick and gear.compiled)]
    device, steps = ("cpu", 1) if on_cpu() else ("cuda", 50)
    rivals, failures = {OURS: ours}, []
    with own_process(ENVIRONMENT) as apart:
        for gear in gears:
            say(f"Warming up {gear} at {size}×{size}")
            try:
                apart(take_steps, gear, device, size, 2, peer)
                rivals[str(gear)] = partial(apart, take_steps, gear, device, size, steps, peer), steps
            except BrokenProcessPool as error:
                raise InputError(f"{gear} crashed, or ran out of memory.") from error
            except (RuntimeError, AssertionError) as error:  # such as torch.compile without a C++ compiler
                if gear == EAGER:
                    raise InputError(f"PyTorch cannot run on {device}: {error}") from error
                failures.append(f"{gear} failed: {str(error).splitlines()[0]}")
        seconds = _seconds_per_step(rivals, quick)

    ranked = sorted((gear for gear in gears if str(gear) in seconds), key=lambda gear: seconds[str(gear)])
    aims = targets(ranked)
    comparisons = [Comparison(work, str(gear), seconds[OURS], seconds[str(gear)], aims.get(gear)) for gear in ranked]
    caveats = failures + (["without torch.compile"] if quick else [])
    return [dataclasses.replace(comparisons[0], note="; ".join(caveats)), *comparisons[1:]]


def _our_epoch(shape: Shape, quick: bool) -> tuple[Callable[[], object], int]:
    """A call of the compiled epoch, and the steps in it over all folds that train at once."""
    cohort = made_up_cohort(shape.preprocessing, QUICK_CASES if quick else CASES)
    folds, recipe = made_up_folds(len(cohort.cases)), Recipe(batch_size=shape.batch)
    model = build_model(shape.architecture, cohort.cases.hierarchy)
    trainer = Trainer(model, recipe, ONE_DEVICE, examples_of(cohort), folds)
    call = trainer.first_calls(folds)["train"]
    return call.run, call.steps


def _seconds_per_step(rivals: dict[str, tuple[Callable[[], object], int]], quick: bool) -> dict[str, float]:
    seconds = median_seconds({name: work for name, (work, _) in rivals.items()}, rounds=1 if quick else 5, turn=0.5)
    return {name: seconds[name] / steps for name, (_, steps) in rivals.items()}
