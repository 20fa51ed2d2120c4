"""The reports as a browser shows them."""

import csv
import io

import numpy as np
import pytest
from PIL import Image

from data_pipeline.npz import open_cohort
from experiments.explanations import explained_cases
from experiments.predictor import Predictor
from tests.experiments.browser import HOSTILE_CASES, HOSTILE_LABELS, check_report, opened
from tests.experiments.commands import here
from tests.experiments.made_up import cohort_of, read_csv, run_baseline
from tests.experiments.made_up_frames import run_with_frames

LONG_NAME = "x" * 400
HOSTILE = cohort_of(hierarchy=HOSTILE_LABELS, names=(*HOSTILE_CASES, LONG_NAME, *map(str, range(33))))


@pytest.fixture(scope="module")
def hostile_run(tmp_path_factory):
    return run_with_frames(HOSTILE, tmp_path_factory.mktemp("hostile"), folds=3).report.parent


def test_cv_keeps_hostile_names_as_text_and_names_no_patient(hostile_run):
    shown = check_report(hostile_run / "report.html", *HOSTILE_LABELS.labels, *HOSTILE_LABELS.groups)
    assert [shown.count(name) for name in HOSTILE_CASES] == [2] * len(HOSTILE_CASES)  # its card, and the table
    assert "secret" not in shown.lower()


def test_cv_leads_with_the_most_confident_mistakes_and_shows_their_frames(tiny):
    rows = {row["case"]: row for row in read_csv(tiny / "run" / "predictions.csv")}
    wrong = [row for row in rows.values() if row["label"] != row["predicted"]]
    wrong.sort(key=lambda row: -float(row[f"p_{row['predicted']}"]))
    case = next(case for case in explained_cases(tiny / "run") if case.name == wrong[0]["case"])
    with opened(tiny / "run" / "report.html") as page:
        assert page.locator("section").first.locator("h3").all_text_contents() == [row["case"] for row in wrong[:4]]
        assert sorted(page.locator(".card h3").all_text_contents()) == sorted(rows)
        card = page.locator(".card").first
        columns = [name for level in ("p_group_", "p_") for name in wrong[0] if name.startswith(level)][:6]
        assert card.locator("dd").all_text_contents() == [f"{float(wrong[0][name]):.3f}" for name in columns]
        assert card.locator(".time").all_text_contents() == [f"{time:.2f} s" for time in case.at[case.selected]]
        drawn = Image.open(io.BytesIO(card.locator("image").first.screenshot())).convert("RGB")

    red, _, blue = np.moveaxis(np.asarray(drawn, int), 2, 0)
    assert 0.005 < np.mean(red - blue > 60) < 0.1  # a yellow outline, which hides little
    middle = np.asarray(drawn.convert("L").resize((16, 16)))[5:11, 5:11]
    assert middle.mean() == pytest.approx(case.pictures()[0, 5:11, 5:11].mean(), abs=3)


def test_predict_explains_an_ensemble_and_keeps_hostile_names_as_text(tiny, tmp_path):
    rows = read_csv(tiny / "phantom" / "manifest.csv")
    with (manifest := tmp_path / "Jane Doe.csv").open("w", newline="", encoding="utf-8") as file:
        table = csv.DictWriter(file, rows[0])
        table.writeheader()
        for row, name in zip(rows, HOSTILE_CASES, strict=False):
            table.writerow(row | {"case": name} | {kind: tiny / "phantom" / row[kind] for kind in ("cine", "mask")})
    here("predict", tiny / "run", manifest, "--out", tmp_path / "scored", "--cache", tiny / ".hitan-cache")

    result = Predictor(tiny / "run").score(open_cohort(tiny / "cohort.npz"))
    votes = sum(fold.selected[0].astype(int) for fold in result.frames)
    shown = check_report(tmp_path / "scored" / "report.html", *HOSTILE_CASES, "most models selected")
    first = shown.partition("selected by ")[2].partition(" of 3 models")[0]
    assert sorted(map(int, first.split(", "))) == sorted(votes)[-2:]
    assert not [word for word in ("Jane", "patient-0", ".mp4") if word in shown]


def test_compare_keeps_hostile_names_as_text(hostile_run, tmp_path):
    run_baseline(HOSTILE, tmp_path / "other", folds=3)
    names = (HOSTILE_CASES[0], HOSTILE_CASES[3])
    here("compare", hostile_run, tmp_path / "other", "--names", *names, "--out", tmp_path / "both")
    check_report(tmp_path / "both" / "report.html", *names, *HOSTILE_LABELS.labels)


@pytest.mark.parametrize(
    ("body", "complaint"),
    [("<img src='missing.png'>", "does not decode"), ("<style>@import 'missing.css';</style>", "request: ")],
)
def test_the_check_itself_notices_a_page_that_needs_another_file(tmp_path, body, complaint):
    (tmp_path / "report.html").write_text(f"<!doctype html>{body}")
    with pytest.raises(AssertionError, match=complaint):
        check_report(tmp_path / "report.html")
