"""The paper's tables and figures as files, and one page that sets them beside the published figures."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from experiments.explanations import explained_cases
from experiments.registry import METHODS
from experiments.report.page import Outcome, Page, Section
from experiments.report.score_tables import label_metrics
from experiments.report.study_figures import curve_picture, frames_picture, mean_roc_picture
from experiments.report.study_report import (
    DESCRIBES,
    cohort_line,
    finished,
    runs_section,
    score_table,
    tests_section,
    training_time,
    with_column,
)
from experiments.report.tables import Table, write_tables
from experiments.studies import published
from experiments.studies.study import Cell, Study
from experiments.wording import captioned

Cells = Mapping[Any, Cell]

TITLES = {
    "table1": "Table I: methods",
    "table2": "Table II: ablations",
    "table3": "Table III: subsets of the types",
    "fig4": "Fig. 4: the weight of the coarse loss",
    "fig5": "Fig. 5: the number of selected frames",
    "fig6": "Fig. 6: the tissue around the nodule",
    "fig7": "Fig. 7: selected frames",
}
PRIVATE = (
    "The last two columns are the figures that Wan et al. published (IEEE TMI 2021). They come from the authors' own "
    "private data, so they cannot be compared with this cohort's, and nothing here reproduces them."
)
STAND_INS = (
    "The paper has no code. Its rivals' features and layers are our stand-ins wherever it does not state them. All "
    "methods have the same folds and boxes."
)


def made_before(out: Path, parts: Sequence[str]) -> list[str]:
    """A later command with another `--only` keeps these in the report."""
    return [part for part in parts if (out / f"{part}.csv").exists() or (out / f"{part}.pdf").exists()]


def publish_paper(study: Study, parts: Mapping[str, Cells]) -> Outcome:
    report = _Report(study)
    sections = [section for part, cells in parts.items() for section in report.sections(part, cells)]
    write_tables(study.folder.path, report.files, report.simulated)
    subtitle = f"{cohort_line(study)}. {report.recipe}"
    page = Page("The HiTAN paper on this cohort", subtitle, study.warnings(), [*sections, runs_section(study)])
    tables = [table.to_text() + "\n" for table in report.files if table.name in TITLES]
    return finished(study, Outcome(None, "\n".join([*tables, *study.warnings()]), page.write(study.folder.path)))


class _Report:
    def __init__(self, study: Study) -> None:
        self.out, self.files = study.folder.path, list[Table]()
        made = [cell for cell in study.cells.values() if cell.metrics]
        self.simulated: bool = made[0].metrics["simulated"]
        self.labels = sorted({label for cell in made for label in cell.planned.source.cases.hierarchy.labels})
        self.labels.sort(key=lambda label: (*published.TYPES, label).index(label))
        self.experiment = experiment = study.planner.settled({}).experiment
        whole = made[0].folder.config()["model"]["size_unit"] is None
        regions = "detected nodules" if experiment.roi == "detect" else "whole views" if whole else "the given masks"
        self.recipe = (
            f"The {experiment.preset} recipe: {regions}, "
            f"{'auto-encoder' if experiment.recipe.pretrain_epochs else 'no'} pre-training, "
            f"{'with' if experiment.architecture.use_size and not whole else 'without'} the crop's size."
        )
        self.metrics = [f"sensitivity_{label}" for label in self.labels]
        self.metrics += label_metrics(made[0].planned.source.cases.hierarchy)[-4:]

    def sections(self, part: str, cells: Cells) -> list[Section]:
        made = {key: cell for key, cell in cells.items() if cell.metrics}
        if part in ("table1", "table2"):
            return self._methods(part, cells)
        if part == "table3":
            return [self._subsets(cells)]
        if len(made) < min(2, len(cells)):
            return [Section(TITLES[part], [*dict.fromkeys(cell.reason for cell in cells.values() if cell.reason)])]
        return [self._frames(made["hitan"]) if part == "fig7" else self._sweep(part, made)]

    def _methods(self, part: str, cells: Cells) -> list[Section]:
        titled = {METHODS[method].title: cell for method, cell in cells.items()}
        theirs = published.TABLE_1 if part == "table1" else published.TABLE_2
        table = self._table(part, titled, "Method")
        shown = self._beside(table, list(cells.values()), list(theirs.values()))
        text = [STAND_INS, PRIVATE] if part == "table1" else [PRIVATE]
        tests = tests_section(part, titled, METHODS["hitan"].title)
        self.files += [table, *(tests.tables if tests else [])]
        return [Section(TITLES[part], text, [shown]), *([tests] if tests else [])]

    def _subsets(self, cells: Cells) -> Section:
        table = self._table("table3", {" vs. ".join(types): cell for types, cell in cells.items()}, "Types")
        table = with_column(table, "λd", [f"{weight:g}" for _, weight, _ in published.TABLE_3])
        self.files.append(table)
        shown = self._beside(table, list(cells.values()), [theirs for *_, theirs in published.TABLE_3])
        text = "HiTAN on the cases of two or three types, each in its usual folds, with the λd that the paper gives."
        return Section(TITLES["table3"], [text, PRIVATE], [shown])

    def _table(self, part: str, cells: Mapping[str, Cell], first: str) -> Table:
        trial = " A --quick trial." if self.experiment.quick else ""
        caption = captioned(f"Mean ± SD over the folds. {self.recipe}{trial}", self.simulated)
        return score_table(part, caption, cells, self.metrics, first)

    def _beside(self, table: Table, cells: Sequence[Cell], theirs: Sequence[published.Published]) -> Table:
        table = with_column(table, "Training, s", [training_time(cell) for cell in cells])
        accuracies = [scores.accuracy for scores in theirs]
        table = with_column(table, "Published label accuracy, % (the paper's private data)", accuracies)
        return with_column(table, "Published macro F1, % (the paper's private data)", [t.macro_f1 for t in theirs])

    def _sweep(self, part: str, cells: Cells) -> Section:
        stem, metrics = self.out / part, {value: cell.metrics for value, cell in cells.items()}
        if part == "fig4":
            picture = curve_picture(stem, "Macro F1 by λd.", "λd, the weight of the coarse loss", metrics)
        elif part == "fig5":
            caption = "Macro F1 and each type's sensitivity by D."
            picture = curve_picture(stem, caption, "D, the selected frames", metrics, self.metrics[:-4])
        else:
            curves = {f"γ = {gamma:g}": cell.predictions for gamma, cell in cells.items() if cell.predictions}
            caption = (
                "The mean of each type's ROC curve against the rest, pooled over the folds, by the box's enlargement."
            )
            picture = mean_roc_picture(stem, caption, curves, self.simulated)
        setting = {"fig4": "λd", "fig5": "D", "fig6": "γ"}[part]
        table = self._table(f"{part}-values", {f"{value:g}": cell for value, cell in cells.items()}, setting)
        self.files.append(table)
        return Section(TITLES[part], [DESCRIBES], [table], [picture])

    def _frames(self, cell: Cell) -> Section:
        cases = sorted(explained_cases(cell.folder.path), key=lambda c: (c.predicted != c.label, -c.confidence))
        shown = [next((case for case in cases if case.label == label), None) for label in self.labels]
        caption = "For each type, the test case that was called right most confidently, and the frames selected in it."
        if any(case and case.predicted != case.label for case in shown):
            caption += " Where none was called right, a mistake is shown."
        picture = frames_picture(self.out / "fig7", caption, [case for case in shown if case], self.simulated)
        text = ["These are the best examples, not typical ones. The run's own report explains its mistakes."]
        if self.experiment.architecture.selection == "hard":
            text.append("With hard selection no gradient reaches the frame scores, so the choice may mean nothing.")
        return Section(TITLES["fig7"], text, pictures=[picture])
