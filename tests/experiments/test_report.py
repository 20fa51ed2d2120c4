import base64
import csv
import re
from dataclasses import replace
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from experiments.report.detection_section import detection_report
from experiments.report.tables import Table, write_tables
from experiments.report.ticks import round_ticks
from experiments.statistics.predictions import concatenate
from experiments.storage import detections
from experiments.storage.spreadsheet import escape, unescape
from tests.experiments.browser import HOSTILE_CASES, HOSTILE_LABELS
from tests.experiments.made_up import THREE_GROUPS, cases_of, cohort_of, predictions_of, read_csv, run_baseline


class Parsed(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = set(), [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.links += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.text.append(data)

    def figure_texts(self):
        pictures = [
            ElementTree.fromstring(base64.b64decode(link.partition(",")[2])) for link in dict.fromkeys(self.links)
        ]
        return [{text.strip() for text in picture.itertext()} for picture in pictures]


@pytest.fixture(scope="module")
def hostile(tmp_path_factory):
    names = HOSTILE_CASES + tuple(map(str, range(40 - len(HOSTILE_CASES))))
    cohort = cohort_of(hierarchy=HOSTILE_LABELS, names=names, simulated=True)
    return run_baseline(cohort, tmp_path_factory.mktemp("hostile"), folds=3, quick=True)


def test_the_page_loads_nothing_and_keeps_names_as_text(hostile):
    page = Parsed(hostile.report)
    assert not page.tags & {"script", "b", "link", "iframe"}
    assert all(link.startswith("data:image/svg+xml;base64,") for link in page.links)
    assert set(HOSTILE_CASES) <= set(page.text)
    assert set(HOSTILE_LABELS.labels) <= page.figure_texts()[0]


def test_no_spreadsheet_cell_is_a_formula(hostile):
    files = list(hostile.report.parent.rglob("*.csv"))
    cells = {cell for path in files for row in csv.reader(path.read_text("utf-8-sig").splitlines()) for cell in row}
    assert {"'=cmd()", "'@SUM(A1)", "'+good"} <= cells
    assert not [cell for cell in cells if cell.startswith(("=", "+", "@", "-"))]


def test_everything_that_can_be_copied_out_says_that_it_is_simulated(hostile):
    page = Parsed(hostile.report)
    assert all("Simulated data" in texts for texts in page.figure_texts())
    assert all("simulated" in path.read_text("utf-8").lower() for path in (hostile.report.parent / "tables").iterdir())
    for shown in ("".join(page.text), hostile.text):
        assert "say nothing about patients" in shown
        assert "--quick" in shown
    assert "research use only" in "".join(page.text)


def test_the_page_shows_the_stored_metrics_for_each_method_and_group(tmp_path):
    outcome = run_baseline(cohort_of(hierarchy=THREE_GROUPS), tmp_path, model="size", folds=3)
    page, (own, *baselines) = Parsed(outcome.report), read_csv(tmp_path / "tables" / "labels.csv")
    mean, sd = (100 * outcome.metrics[part]["macro_f1"] for part in ("mean", "std"))
    assert own["Macro F1, %"] == f"{mean:.1f} ± {sd:.1f}"
    assert own["Macro F1, %"] in page.text
    assert [row["Method"] for row in baselines] == ["Majority label", "Thumbnail"]
    assert sum("Sensitivity" in texts for texts in page.figure_texts()) == 3
    assert "Simulated" not in "".join(page.text)


def test_repeats_do_not_multiply_the_drawn_cases(tmp_path):
    cases = cases_of([0, 1, 2])
    once = predictions_of(cases, np.eye(4)[:3])
    for fold, iou in enumerate((0.4, 0.8)):
        tested = [detections.Tested(name, "", box_iou=iou) for name in cases.names[:2]]
        detections.FoldRecord("", 5, [*tested, detections.Tested(cases.names[2], "")]).save(tmp_path / f"fold_{fold}")
    report = detection_report(tmp_path, concatenate([once, replace(once, folds=once.folds + 1)]), cases)
    assert report.section.tables[0].rows[-1] == ["All", "", "2", "n/a", "0.600", "50.0%"]


@pytest.mark.parametrize(
    ("span", "least_step", "ticks"),
    [
        ((0, 10), 0, [0, 2, 4, 6, 8, 10]),
        ((-3, 180), 0, [0, 50, 100, 150]),
        ((0, 1), 1, [0, 1]),
        ((0, 35), 0, [0, 10, 20, 30]),
    ],
)
def test_ticks_are_round_and_inside_the_axis(span, least_step, ticks):
    assert round_ticks(*span, 5, least_step) == ticks


@settings(deadline=None, derandomize=True, database=None)
@given(st.text("'=+-@\t1.a(", max_size=6))
def test_escaping_is_undone_exactly(text):
    assert unescape(escape(text)) == text


def test_latex_is_plain_ascii_and_a_wide_table_is_made_to_fit():
    narrow = Table("t", "By --frames, λd, γ, 2×", ["Run", "Box IoU ≥ 0.5"], [["a", "1 ± 2"]])
    assert narrow.to_latex().isascii() and "-{}-frames" in narrow.to_latex() and "resizebox" not in narrow.to_latex()
    wide = Table("t", "", ["Run", *["Macro precision, %"] * 4], [["a", *"1234"]]).to_latex()
    assert r"\shortstack[r]{\strut Macro\\\strut precision, \%}" in wide and r"\resizebox" in wide
    assert wide.count("{") == wide.count("}")


def test_tables_keep_their_shape_whatever_a_cell_holds(tmp_path):
    table = Table("t", "100% of A&B", ["Run", "Δ"], [["a|b\n\\input{x}_1", "-1.5"], ["[1] <i>", "2.0 ± 0.1"]])
    write_tables(tmp_path, [table], simulated=False)
    assert read_csv(tmp_path / "t.csv")[0] == {"Run": "a|b\n\\input{x}_1", "Δ": "-1.5"}
    markdown = (tmp_path / "t.md").read_text("utf-8").splitlines()[2:]
    assert [len(re.findall(r"(?<!\\)\|", line)) for line in markdown] == [3] * 4
    latex = (tmp_path / "t.tex").read_text("utf-8").splitlines()
    assert r"\caption{100\% of A\&B}" in latex
    assert r"a\textbar{}b \textbackslash{}input\{x\}\_1 & -1.5 \\" in latex
    assert r"{[}1{]} \textless{}i\textgreater{} & 2.0 $\pm$ 0.1 \\" in latex
