"""The paper's protocol on a made-up cohort, cold and warm, and what it costs beyond its train steps."""

import tempfile
import time
from pathlib import Path

import numpy as np

from data_pipeline.settings import Preprocessing
from experiments.benchmarks.timing import Comparison, own_process
from experiments.benchmarks.workload import PAPER_CASES, made_up_cohort, made_up_folds
from experiments.methods.interface import FoldTask
from experiments.methods.network import Network, start_runtime
from experiments.storage.run_folder import RunFolder
from hitan_jax.runtime import on_cpu
from hitan_jax.settings import Architecture, Execution, Recipe

MOST_OVERHEAD = 0.15
SECONDS_ON_AN_H100 = 5.0


def run(quick: bool) -> list[Comparison]:
    cases, epochs = (PAPER_CASES // 10, 2) if quick else (PAPER_CASES, Recipe().epochs)
    with tempfile.TemporaryDirectory() as empty, own_process({"JAX_COMPILATION_CACHE_DIR": empty}) as fresh:
        (cold, _), (warm, training) = (fresh(_cross_validate, cases, epochs) for _ in range(2))
    work = f"5 folds × {epochs} epochs of {cases} cases"
    comparisons = [
        Comparison(work, "its train steps alone", warm, training, None if quick else 1 / (1 + MOST_OVERHEAD)),
        Comparison(f"{work}, cold", "the same once compiled", cold, warm, None),
    ]
    if not (on_cpu() or quick):
        comparisons.append(Comparison(work, "the aim on an H100", warm, SECONDS_ON_AN_H100, 1.0))
    return comparisons


def _cross_validate(cases: int, epochs: int) -> tuple[float, float]:
    """The seconds for all of it, with feeding, validation, checkpoints and testing, and for the train steps."""
    execution = Execution(parallel="none")
    start_runtime(execution)
    cohort, folds = made_up_cohort(Preprocessing(), cases), made_up_folds(cases)
    with tempfile.TemporaryDirectory() as out:
        tasks = [FoldTask(f.index, f.seed, f.train, f.validation, Path(out) / f"fold_{f.index}") for f in folds]
        started = time.perf_counter()
        for task, model in Network(Architecture(), Recipe(epochs), execution).fit(cohort, tasks):
            model.score(cohort, np.setdiff1d(np.arange(cases), [*task.train, *task.validation]))
        seconds = time.perf_counter() - started
        histories = RunFolder(Path(out)).histories(range(len(folds)))
    return seconds, sum(sum(history["train_seconds"]) for history in histories)
