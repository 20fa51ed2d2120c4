"""What a sweep shows, and the parts of it that the paper's report shares."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any
from urllib.parse import quote

from markupsafe import Markup

from data_pipeline.console import counted
from data_pipeline.errors import InputError
from experiments.comparison.entrants import Entrants
from experiments.registry import METHODS
from experiments.report.compare_report import METHOD, difference_table, paired_tests
from experiments.report.page import REPORT, Outcome, Page, Section
from experiments.report.score_tables import HEADLINE, UNDEFINED, mean_and_sd, method_table
from experiments.report.study_figures import curve_picture
from experiments.report.tables import Table, write_tables
from experiments.storage.records import write_record
from experiments.studies.study import Cell, Study
from experiments.wording import captioned, cohort_size

DESCRIBES = (
    "These are test scores, so they describe how the score moves with the setting, and choose nothing. To pick the "
    "best value here and report its score would overstate it."
)
TRAINING_TIME = (
    "Training time is the sum over the folds of the train steps, pre-training included, and of fitting a classical "
    "rival. It leaves out compiling, validation, preparing clips or features, and the detector."
)


def publish_sweep(study: Study, setting: str, cells: Mapping[Any, Cell]) -> Outcome:
    out, made = study.folder.path, {value: cell for value, cell in cells.items() if cell.metrics}
    simulated = next(iter(made.values())).metrics["simulated"]
    caption = captioned(f"Test scores by {setting}, mean ± SD over the folds.", simulated)
    table = score_table("sweep", caption, {str(value): cell for value, cell in cells.items()}, HEADLINE, setting[2:])
    metrics = {value: cell.metrics for value, cell in made.items()}
    picture = curve_picture(out / "sweep", f"Test scores by {setting}.", setting[2:], metrics, ["accuracy"])
    write_tables(out, [table], simulated)
    runs = [
        {"value": value, "run": f"runs/{cell.name}"}
        | {scope: cell.metrics[scope] for scope in ("mean", "std", "pooled")}
        for value, cell in made.items()
    ]
    record = {"setting": setting, "simulated": simulated, "runs": runs}
    write_record(out / "sweep.json", "sweep-results", record)
    sections = [Section("Scores", [DESCRIBES], [table], [picture]), runs_section(study)]
    page = Page(f"Sweep over {setting}", cohort_line(study), study.warnings(), sections)
    return finished(study, Outcome(record, "\n".join([table.to_text(), *study.warnings(), DESCRIBES]), page.write(out)))


def score_table(name: str, caption: str, cells: Mapping[str, Cell], metrics: Sequence[str], first: str) -> Table:
    """A row for each cell. One without a result has its reason in a last column."""

    def text(summary: Any, metric: str) -> str:
        return UNDEFINED if not summary else mean_and_sd(summary, metric) if metric in summary["mean"] else ""

    table = method_table(name, caption, {title: cell.metrics for title, cell in cells.items()}, metrics, text)
    table = replace(table, header=[first, *table.header[1:]])
    reasons = [cell.reason or "" for cell in cells.values()]
    return with_column(table, "Note", reasons) if any(reasons) else table


def with_column(table: Table, title: str, cells: Sequence[str]) -> Table:
    rows = [[*row, cell] for row, cell in zip(table.rows, cells, strict=True)]
    return replace(table, header=[*table.header, title], rows=rows)


def tests_section(name: str, cells: Mapping[str, Cell], against: str) -> Section | None:
    methods = {title: cell.predictions for title, cell in cells.items() if cell.predictions is not None}
    if against not in methods or len(methods) < 2:
        return None
    simulated = cells[against].metrics["simulated"]
    pairs = [(title, against) for title in methods if title != against]
    table = difference_table(paired_tests(Entrants(methods, simulated, []), pairs, ("accuracy", "macro_f1")), simulated)
    return Section(f"Paired tests against {against}", METHOD, [replace(table, name=f"{name}-tests")])


def runs_section(study: Study) -> Section:
    link = Markup('<a href="runs/{}/{}">runs/{}</a>')
    made = [cell for cell in study.cells.values() if cell.metrics]
    rows = [[link.format(quote(c.name), REPORT, c.name), _settings(c), training_time(c)] for c in made]
    table = Table("runs", "A run's name leads to its own report.", ["Run", "Settings", "Training, s"], rows, 2)
    return Section("Runs", [TRAINING_TIME], [table])


def training_time(cell: Cell) -> str:
    """Empty for a plain regression, which is not timed."""
    seconds = cell.folder.training_seconds() if cell.metrics else 0
    return f"{seconds:,.1f}" if seconds else ""


def cohort_line(study: Study) -> str:
    plans = [cell.planned for cell in study.cells.values() if cell.metrics]
    plan = max(plans, key=lambda each: len(each.source.cases))
    cases = plan.source.cases
    return f"{cohort_size(cases.names, cases.patients)}; {counted(len(plan.splits), 'fold')}"


def finished(study: Study, outcome: Outcome) -> Outcome:
    """A run that failed must not pass for success, though all the rest is reported."""
    if study.failed:
        outcome.show()
        raise InputError(f"These runs stopped with the errors above: {', '.join(study.failed)}.")
    return outcome


def _settings(cell: Cell) -> str:
    experiment, size = cell.planned.experiment, cell.planned.source.preprocessing.size
    recipe = experiment.recipe
    if not METHODS[experiment.method].is_network:
        return ""
    clips = f"{experiment.architecture.frames} frames of {size} px, "
    schedule = f"{counted(recipe.epochs, 'epoch')}, batch {recipe.batch_size}, rate {recipe.learning_rate:g}"
    return schedule if experiment.method == "dcca" else clips + schedule
