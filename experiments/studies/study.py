"""A set of ordinary runs under one folder. None is made twice, and those that can share a program train together."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any

from data_pipeline.cohort import Cohort
from data_pipeline.console import counted
from data_pipeline.errors import InputError
from experiments.cross_validation.plan import Plan
from experiments.cross_validation.planner import Planner
from experiments.cross_validation.run import check_run, fit_runs, report_run
from experiments.errors import Unsupported
from experiments.methods.network import NetworkFamily
from experiments.registry import METHODS
from experiments.report.page import REPORT
from experiments.report.tables import Table
from experiments.settings.flat import flat
from experiments.statistics.diagnostics import summarise_run_warnings
from experiments.statistics.predictions import Predictions
from experiments.storage.output_folder import CONFIG, OutputFolder
from experiments.storage.records import Record, read_record
from experiments.storage.run_folder import RunFolder
from experiments.studies.estimate import seconds_to_run
from experiments.studies.subset import only_labels
from experiments.wording import SIMULATED, some_of
from experiments.writer import on_writer, say_once

AS_DATA = ("coarse_weight", "selected_frames", "learning_rate", "seed")
"""The settings that a compiled step takes as arguments."""
FAILED = "Its training stopped with an error, which the command printed."


@dataclass
class Cell:
    """One run."""

    name: str
    folder: RunFolder
    plan: Plan | None
    reason: str | None = None
    """Why it has no result."""
    varies_gamma: bool = False
    labels: tuple[str, ...] = ()
    """Those that it keeps to, if not all."""
    metrics: Record = field(default_factory=dict)
    predictions: Predictions | None = None

    @property
    def planned(self) -> Plan:
        assert self.plan is not None
        return self.plan


class Study:
    def __init__(self, planner: Planner, kind: str, identity: Record, only_fold: int | None = None) -> None:
        self.planner, self.runtime, self.only_fold = planner, planner.runtime, only_fold
        self.folder, self._identity = OutputFolder(planner.settings.out, kind), identity
        self.cells: dict[str, Cell] = {}
        on_writer(lambda: self.folder.check(identity))

    def cell(self, name: str, changes: Mapping[str, Any], labels: tuple[str, ...] = ()) -> Cell:
        """The run with these settings changed, on only the cases with `labels` if any are given."""
        if name not in self.cells:
            folder = RunFolder(self.folder.path / "runs" / name)
            try:
                plan = self.planner.plan(changes)
                plan = only_labels(plan, labels) if labels else plan
                check_run(plan, folder.path, self.only_fold)
                self.cells[name] = Cell(name, folder, plan, varies_gamma="gamma" in changes, labels=labels)
            except Unsupported as error:
                self.cells[name] = Cell(name, folder, None, str(error), labels=labels)
        return self.cells[name]

    def run(self) -> None:
        """Shows the plan, then makes every run that is left. One that fails does not stop the others."""
        groups = self._groups()
        left = on_writer(lambda: {cell.name: self._folds_left(cell) for cell in self._runnable()})
        costs = {
            cell.name: seconds_to_run(cell.planned, left[cell.name], compiles=cell is group[0])
            for group in groups
            for cell in group
        }
        say_once(self._plan_table(left, costs).to_text())
        spent, done, loaded = 0.0, 0.0, None
        for group in groups:
            source = group[0].planned.source
            if loaded is None or loaded[0] is not source:
                loaded = source, source.load()
            on_writer(lambda: self.folder.claim(self._identity))
            if cost := sum(costs[cell.name] for cell in group):
                trust = sum(costs.values()) / 4  # in the estimate, or the first quick runs would set the pace for all
                pace = (spent + trust) / (done + trust)
                remaining = _roughly(pace * (sum(costs.values()) - done))
                say_once(f"\n{some_of([cell.name for cell in group], 3)} (about {remaining} left in all)")
            started = time.monotonic()
            self._run_group(group, replace(loaded[1]), changed=bool(cost))  # a copy, so that what it derives is freed
            if group[0].reason:
                costs |= {cell.name: 0.0 for cell in group}
            elif cost:
                spent, done = spent + time.monotonic() - started, done + cost
        if not any(cell.metrics for cell in self.cells.values()) and self.runtime.is_writer:
            reasons = dict.fromkeys(str(cell.reason) for cell in self.cells.values())
            raise InputError(f"No run could be made. {' '.join(reasons)}")

    @property
    def failed(self) -> list[str]:
        return [cell.name for cell in self.cells.values() if cell.reason == FAILED]

    def warnings(self) -> list[str]:
        made = [cell for cell in self.cells.values() if cell.metrics]
        warnings = [SIMULATED] if made[0].metrics["simulated"] else []
        if self.planner.settings.experiment.quick:
            warnings.append("A --quick trial, not the full protocol.")
        if partial := [cell.name for cell in made if not cell.metrics["complete"]]:
            warnings.append(f"Incomplete: folds are still to be run in {', '.join(partial)}.")
        warnings += summarise_run_warnings({cell.name: cell.metrics for cell in made})
        return warnings + [f"No result for {cell.name}. {cell.reason}" for cell in self.cells.values() if cell.reason]

    def _run_group(self, group: list[Cell], cohort: Cohort, changed: bool) -> None:
        try:
            if group[0].varies_gamma and cohort.size_unit is None:
                raise Unsupported("γ enlarges the nodule's box, so it needs a `mask` or `box` for every case.")
            fit_runs({c.folder.path: c.planned for c in group}, cohort, self.runtime, self.only_fold, quiet=not changed)
        except InputError as error:
            if len(group) > 1 and not isinstance(error, Unsupported):  # one run's failure stops all that train with it
                for cell in group:
                    self._run_group([cell], cohort, changed)
                return
            say_once(f"{group[0].name}: {error}")
            for cell in group:
                cell.reason = str(error) if isinstance(error, Unsupported) else FAILED
            return
        for cell in group if self.runtime.is_writer else []:
            if changed or not self._is_published(cell):
                report_run(cell.planned, cell.folder, cohort)
            with cell.folder.lock("folder"):
                cell.metrics = read_record(cell.folder.path / "metrics.json", "metrics")
                cell.predictions = cell.folder.gather_predictions(cohort.cases)[cell.planned.experiment.method]

    def _is_published(self, cell: Cell) -> bool:
        metrics = cell.folder.path / "metrics.json"
        return (cell.folder.path / REPORT).exists() and metrics.exists() and read_record(metrics, "metrics")["complete"]

    def _runnable(self) -> Iterator[Cell]:
        return (cell for cell in self.cells.values() if cell.plan is not None)

    def _groups(self) -> list[list[Cell]]:
        groups: dict[object, list[Cell]] = {}
        for cell in self._runnable():
            experiment = cell.planned.experiment
            shares = isinstance(METHODS[experiment.method].family, NetworkFamily) and experiment.roi == "given"
            fixed = [value for name, value in flat(experiment).items() if name not in AS_DATA]
            groups.setdefault((id(cell.planned.source), *fixed) if shares else cell.name, []).append(cell)
        return list(groups.values())

    def _folds_left(self, cell: Cell) -> int:
        wanted = range(len(cell.planned.splits)) if self.only_fold is None else [self.only_fold]
        finished = cell.folder.finished_folds() if (cell.folder.path / CONFIG).exists() else []
        return len(set(wanted) - set(finished))

    def _plan_table(self, left: Mapping[str, int], costs: Mapping[str, float]) -> Table:
        rows = []
        for name, cell in self.cells.items():
            title = f"{name} ({', '.join(cell.labels)})" if cell.labels else name
            estimate = _roughly(costs[name]) if left.get(name) else cell.reason or "done"
            rows.append([title, str(left.get(name, "")), estimate])
        caption = "No run is left to make."
        if runs := sum(map(bool, left.values())):
            caption = (
                f"{counted(runs, 'run')} to make, in roughly {_roughly(sum(costs.values()))} of training on "
                f"{self.runtime.description}. The same command continues after a stop."
            )
        return Table("plan", caption, ["Run", "Folds left", "Estimate"], rows, 3)


def _roughly(seconds: float) -> str:
    return str(timedelta(seconds=round(float(f"{seconds:.2g}"))))
