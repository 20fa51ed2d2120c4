import csv
import json
from unittest.mock import patch

import numpy as np
import openpyxl
import pytest
from sklearn.metrics import roc_auc_score

from data_pipeline.cohort import Hierarchy
from data_pipeline.errors import InputError
from experiments.comparison.entrants import gather
from experiments.statistics.metrics import metrics_of
from experiments.statistics.paired import holm
from tests.experiments.commands import here, refusal
from tests.experiments.made_up import cohort_of, read_csv, run_baseline

LABELS = ("PTC", "PTMC", "adenoma", "goiter")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder, cohort = tmp_path_factory.mktemp("runs"), cohort_of(names=("=cmd()", "Müller", *map(str, range(38))))
    for model, repeats in (("thumbnail", 1), ("size", 2), ("majority", 1)):
        with patch("experiments.report.cv_report.score_pictures", return_value=[]):  # slow, and not looked at
            run_baseline(cohort, folder / model, model=model, folds=3, repeats=repeats)
    return folder


@pytest.fixture
def rows(runs):
    return read_csv(runs / "thumbnail" / "predictions.csv")


def pooled(run):
    return json.loads((run / "metrics.json").read_text())["pooled"]


def save(path, rows, columns=None, encoding="utf-8", delimiter=","):
    with path.open("w", newline="", encoding=encoding) as file:
        writer = csv.DictWriter(file, columns or rows[0], extrasaction="ignore", delimiter=delimiter)
        writer.writeheader()
        writer.writerows(rows)
    return path


def entrants(*paths, common_cases=False):
    return gather(paths, [str(index) for index in range(len(paths))], None, common_cases)


def test_a_run_has_the_intervals_of_its_own_report(runs, tmp_path):
    here("compare", runs / "thumbnail", runs / "size", "--out", tmp_path)
    for name, summary in json.loads((tmp_path / "comparison.json").read_text())["methods"].items():
        own = json.loads((runs / name / "metrics.json").read_text())["intervals"]
        for metric in ("accuracy", "macro_f1", "group_auc"):
            assert summary["intervals"][metric] == pytest.approx(own[metric])


def test_runs_are_tested_against_the_first_with_their_own_scores_and_one_correction(runs, tmp_path, capsys):
    here("compare", runs / "thumbnail", runs / "size", runs / "majority" / "predictions.csv", "--out", tmp_path)
    tests = json.loads((tmp_path / "comparison.json").read_text())["differences"]
    assert [(test["method"], test["against"]) for test in tests] == [("size", "thumbnail")] * 3 + [
        ("majority", "thumbnail")
    ] * 3
    for test in tests:
        expected = pooled(runs / test["method"])[test["metric"]] - pooled(runs / "thumbnail")[test["metric"]]
        assert test["difference"] == pytest.approx(expected)
    assert [test["p_holm"] for test in tests] == holm(np.array([test["p"] for test in tests])).tolist()
    assert tests[3]["p_holm"] < 0.01

    shown = f"{100 * tests[3]['difference']:.1f}"
    assert read_csv(tmp_path / "tables" / "differences.csv")[3]["Difference"] == shown
    texts = [
        (tmp_path / name).read_text("utf-8")
        for name in ("tables/differences.md", "tables/differences.tex", "report.html")
    ]
    for text in (*texts, capsys.readouterr().out):
        assert shown in text
        assert "Secret" not in text
        assert str(runs) not in text


def as_german_excel(path, rows):
    rows = [{name.upper(): cell.replace(".", ",") for name, cell in row.items()} for row in rows[::-1]]
    return save(path, rows, encoding="cp1252", delimiter=";")


def as_percentages_under_long_names(path, rows):
    names = ("papillary thyroid carcinoma", "ptmc", "Follicular_Adenoma", "结节性甲状腺肿")
    rows = [
        {
            "case": row["case"],
            **{f"p_{name}": f"{100 * float(row[f'p_{label}'])}%" for label, name in zip(LABELS, names, strict=True)},
        }
        for row in rows
    ]
    return save(path, rows, encoding="utf-16", delimiter="\t")


def as_workbook(path, rows):
    book = openpyxl.Workbook()
    for line in (["Results"], [], list(rows[0])):
        book.active.append(line)
    for row in rows:
        book.active.append([float(cell) if cell[:1].isdigit() else cell for cell in row.values()])
    book.save(path)
    return path


@pytest.mark.parametrize("write", [as_german_excel, as_percentages_under_long_names, as_workbook])
def test_another_tools_file_gives_the_same_scores_however_it_was_saved(runs, rows, tmp_path, write):
    _, theirs = entrants(runs / "size", write(tmp_path / "theirs", rows)).methods.values()
    assert metrics_of(theirs) == pytest.approx(pooled(runs / "thumbnail"))
    assert len(set(theirs.patients)) == 33


def test_two_files_need_no_run_folder(runs, rows, tmp_path):
    path = save(tmp_path / "theirs.csv", rows)
    (tmp_path / "config.json").write_text("{}")
    values, expected = metrics_of(entrants(path, path).methods["0"]), pooled(runs / "thumbnail")
    assert [values[name] for name in ("macro_f1", "group_auc")] == pytest.approx(
        [expected["macro_f1"], expected["group_auc"]]
    )


def test_a_tool_that_knows_only_benign_and_malignant_is_compared_on_groups_at_its_own_threshold(runs, rows, tmp_path):
    said = np.random.default_rng(0).uniform(size=40)
    theirs = [
        {
            "case": row["case"],
            "label": row["group"],
            "p_malignant": p,
            "predicted": "malignant" if p > 0.2 else "benign",
        }
        for row, p in zip(rows, said, strict=True)
    ]
    found = entrants(runs / "thumbnail", save(tmp_path / "binary.csv", theirs))
    ours, theirs = map(metrics_of, found.methods.values())
    truth = np.array([row["group"] == "malignant" for row in rows])
    assert ours["accuracy"] == pooled(runs / "thumbnail")["group_accuracy"]
    assert (theirs["group_auc"], theirs["accuracy"]) == pytest.approx(
        (roc_auc_score(truth, said), np.mean((said > 0.2) == truth))
    )
    assert "Only groups are compared" in found.warnings[0]


def test_labels_that_are_signs_or_numbers_survive_the_file(tmp_path, no_score_pictures):
    outcome = run_baseline(
        cohort_of(hierarchy=Hierarchy(("+", "-", "-1", "1"), ("group 1", "x"), (0, 0, 1, 1))), tmp_path, folds=3
    )
    assert metrics_of(entrants(tmp_path, tmp_path).methods["0"]) == pytest.approx(outcome.metrics["pooled"])


def test_cases_that_any_input_gives_to_one_patient_are_resampled_together(runs, rows, tmp_path):
    merged = [row | {"patient": "one" if index < 12 else row["case"]} for index, row in enumerate(rows)]
    for method in entrants(runs / "size", save(tmp_path / "merged.csv", merged)).methods.values():
        assert len(set(method.patients)) == 33 - 9


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda rows: rows[3].update(p_PTC="0.99"), "row 5: its probabilities add up to"),
        (lambda rows: rows[3].update(p_PTC="nan"), "row 5: `p_ptc` 'nan' is not a plain number"),
        (lambda rows: rows[3].update(p_PTC="-2.5"), "must be from 0 to 1"),
        (lambda rows: rows[3].update(label="adenoma"), "disagree on the true label of 1"),
        (lambda rows: rows[3].update(label="3"), "`label` has 3"),
        (lambda rows: rows[3].update(group="malignant"), "row 5: its `group`"),
        (lambda rows: rows.append(rows[2]), "has 0 more than once"),
        (lambda rows: rows.pop(), "theirs.csv lacks 37\nGive --common-cases"),
        (lambda rows: [row.update(case="x" + row["case"]) for row in rows], "no case in common"),
        (lambda rows: rows[0].pop("case"), "no header with a `case` column"),
    ],
)
def test_a_file_that_cannot_be_trusted_is_refused(runs, rows, tmp_path, change, message):
    change(rows)
    with pytest.raises(InputError, match=message):
        entrants(runs / "size", save(tmp_path / "theirs.csv", rows))


def test_patients_are_never_assumed_to_be_independent(rows, tmp_path):
    path = save(tmp_path / "theirs.csv", rows, [name for name in rows[0] if name != "patient"])
    with pytest.raises(InputError, match="No input names the `patient`"):
        entrants(path, path)


def test_cases_that_a_model_learned_from_are_left_out(runs, rows, tmp_path):
    marks = ["cine", "Patient"] * 5 + ["no", "NO", ""] * 10
    marked = [row | {"seen_in_training": mark} for row, mark in zip(rows, marks, strict=True)]
    found = entrants(runs / "size", save(tmp_path / "theirs.csv", marked), common_cases=True)
    assert [set(method.cases) for method in found.methods.values()] == [{row["case"] for row in rows[10:]}] * 2
    assert "Left out: 10 cases" in found.warnings[0]
    assert "Only the 30 cases" in found.warnings[1]


def test_bad_flags_are_refused(runs, capsys):
    both = (runs / "size", runs / "thumbnail")
    assert "at least two" in refusal(capsys, "compare", both[0])
    assert "--names" in refusal(capsys, "compare", *both, "--names", "a", "a")
    assert "macro_f1" in refusal(capsys, "compare", *both, "--metrics", "f1")
    assert "holds" in refusal(capsys, "compare", *both, "--out", both[0])
    assert "does not exist" in refusal(capsys, "compare", both[0], runs / "missing")


def test_rejected_cases_are_left_out_of_every_input(runs, rows, tmp_path):
    outputs = [column for column in rows[0] if column.startswith(("p_", "predicted"))]
    rows = [row | {"note": ""} for row in rows]
    rows[3] |= dict.fromkeys(outputs, "") | {"note": "rejected: no bolus"}
    actual = entrants(runs / "size", save(tmp_path / "rejected.csv", rows))
    assert [len(set(method.cases)) for method in actual.methods.values()] == [39, 39]
    assert "1 case that 1 rejected" in actual.warnings[0]
    rows[3]["note"] = ""
    with pytest.raises(InputError, match="row 5"):
        entrants(runs / "size", save(tmp_path / "empty.csv", rows))


def test_group_only_comparison_titles_accuracy_as_group_accuracy(runs, rows, tmp_path, capsys):
    path = save(tmp_path / "groups.csv", rows, ["case", "p_group_malignant"])
    here("compare", runs / "thumbnail", path, "--metrics", "accuracy")
    output = capsys.readouterr().out
    assert f"{100 * pooled(runs / 'thumbnail')['group_accuracy']:.1f} (" in output
    assert output.count("Group accuracy") == 2 and "Label accuracy" not in output
