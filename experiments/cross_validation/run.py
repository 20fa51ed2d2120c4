"""One cross-validation for every method: check, claim the folder, fit the folds that are left, and report."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from data_pipeline.cohort import Cohort
from data_pipeline.console import say
from data_pipeline.errors import InputError
from experiments.cross_validation.plan import Plan
from experiments.cross_validation.remarks import collect_config_warnings
from experiments.errors import Unsupported
from experiments.explanations.storage import keep_explanations
from experiments.methods.interface import FoldTask, Model
from experiments.registry import METHODS, SIMPLE_BASELINES
from experiments.report.cv_report import publish_run
from experiments.report.page import Outcome
from experiments.settings.experiment import Experiment
from experiments.statistics.predictions import score_cases
from experiments.storage.run_folder import RunFolder
from experiments.stored_model import fold_folder
from experiments.writer import on_writer

if TYPE_CHECKING:
    from hitan_jax.runtime import Runtime


def cross_validate(plan: Plan, out: Path, runtime: Runtime, only_fold: int | None = None) -> Outcome | None:
    """Runs the folds that `out` still lacks, and reports on all that it has. Only the writing process gets a result."""
    check_run(plan, out, only_fold)
    cohort = plan.source.load()
    fit_runs({out: plan}, cohort, runtime, only_fold)
    return report_run(plan, RunFolder(out), cohort) if runtime.is_writer else None


def report_run(plan: Plan, run_directory: RunFolder, cohort: Cohort) -> Outcome:
    """Writes the metrics, tables and report of the finished folds."""
    return publish_run(run_directory, cohort.cases, [*collect_config_warnings(plan.experiment, plan.init, cohort)])


def check_run(plan: Plan, out: Path, only_fold: int | None) -> None:
    """All that can be refused before a clip is read."""
    if only_fold is not None and not 0 <= only_fold < len(plan.splits):
        raise InputError(f"--fold must be from 0 to {len(plan.splits) - 1}, not {only_fold}.")
    on_writer(lambda: RunFolder(out).check(plan.identity()))


def fit_runs(
    runs: Mapping[Path, Plan], cohort: Cohort, runtime: Runtime, only_fold: int | None = None, quiet: bool = False
) -> None:
    """Several runs may differ only in λd, D, the rate and the seed. Their folds then train as one run's do."""
    first = next(iter(runs.values()))
    experiment = first.experiment
    first.require_unseen(cohort)
    if reason := METHODS[experiment.method].family.lacks(cohort, experiment.architecture):
        raise Unsupported(f"--model {experiment.method} {reason}")
    wanted = range(len(first.splits)) if only_fold is None else [only_fold]
    planned = len(runs) * len(wanted)

    with ExitStack() as locks:

        def claim(folder: RunFolder, plan: Plan) -> list[int]:
            folder.claim(plan.identity(cohort), runtime.description, execution=plan.experiment.placing_settings())
            folder.keep_splits(plan.named_splits())
            return folder.take_unfinished(wanted, locks)

        left = on_writer(lambda: [claim(RunFolder(out), plan) for out, plan in runs.items()])
        tasks = [
            _task(plan, out, fold, planned, varies=len(runs) > 1)
            for (out, plan), folds in zip(runs.items(), left, strict=True)
            for fold in folds
        ]
        if runtime.is_writer and not quiet:
            say(f"{len(cohort.cases)} cases on {runtime.description}. Folds to run: {len(tasks)} of {planned}.")
            for warning in collect_config_warnings(experiment, first.init, cohort) if tasks else ():
                say(warning.message)  # before the training time is spent; the result repeats it
        if tasks:
            try:
                _fit(runs, cohort, tasks, runtime)
            except (KeyboardInterrupt, OSError):
                say("Stopped. The same command continues this run.")
                raise
    runtime.synchronise()


def _task(plan: Plan, out: Path, fold: int, planned: int, varies: bool) -> FoldTask:
    experiment, split = plan.experiment, plan.splits[fold]
    task = FoldTask(fold, experiment.seed, split.train, split.validation, fold_folder(out, fold), planned)
    own = replace(task, recipe=experiment.recipe, selected_frames=experiment.architecture.selected_frames)
    return own if varies else task


def _fit(runs: Mapping[Path, Plan], cohort: Cohort, tasks: Sequence[FoldTask], runtime: Runtime) -> None:
    first = next(iter(runs.values()))
    experiment, entry = first.experiment, METHODS[first.experiment.method]
    for cropped, sharers in _crops(cohort, tasks, experiment):
        if runtime.is_writer or entry.is_network:
            for task, model in entry.family.build(experiment, first.init).fit(cropped, sharers):
                if runtime.is_writer:
                    folder = RunFolder(task.folder.parent)
                    _finish(runs[folder.path], cohort, cropped, task, model, folder, runtime)


def _crops(
    cohort: Cohort, tasks: Sequence[FoldTask], experiment: Experiment
) -> Iterator[tuple[Cohort, Sequence[FoldTask]]]:
    """Each way of cropping the cohort, with the folds that use it."""
    if experiment.roi == "given":
        yield cohort, tasks
        return
    from experiments.detection.folds import detect_in_folds

    for task, cropped in detect_in_folds(cohort, tasks, experiment):
        yield cropped, [replace(task, planned=1)]


def _finish(
    plan: Plan, drawn: Cohort, cohort: Cohort, task: FoldTask, model: Model, folder: RunFolder, runtime: Runtime
) -> None:
    """Scores the fold's test cases, with the simple baselines beside the model, and marks it as finished."""
    cases, test, method = cohort.cases, plan.splits[task.index].test, plan.experiment.method
    models = {method: model}
    for name in (name for name in SIMPLE_BASELINES if name != method):
        family = METHODS[name].family
        if not family.lacks(cohort, plan.experiment.architecture):
            ((_, models[name]),) = family.build(plan.experiment, None).fit(cohort, [task])
    scores = {name: score_cases(each, cohort, test, task.folder) for name, each in models.items()}
    keep_explanations(task.folder, cohort, test, scores[method])
    if plan.experiment.roi == "detect":
        from experiments.detection.folds import keep_detection_scores

        keep_detection_scores(task.folder, drawn, cohort, test, model)
    learned_from = {cases.contents[row] for row in (*task.train, *task.validation)}
    learned_from |= plan.init.fold.learned_from if plan.init else set()
    plan.save_training_record(drawn, task)
    folder.finish(task.index, [cases.names[row] for row in test], scores, learned_from, runtime.description)
    with folder.lock("folder"):
        folder.gather_predictions(cases)
