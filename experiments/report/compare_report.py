"""What `compare` shows: each method's scores, and paired tests between them."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from experiments.comparison.entrants import Entrants
from experiments.report.page import Outcome, Page, Section
from experiments.report.score_tables import (
    UNDEFINED,
    group_note,
    interval_table,
    method_table,
    number,
    title_of,
    with_interval,
)
from experiments.report.tables import Table, write_tables
from experiments.statistics.paired import holm, paired_differences
from experiments.statistics.summary import or_null, summarise_pooled
from experiments.storage.records import Record, write_record
from experiments.wording import INTERVALS, captioned, cohort_size

METHOD = (
    "Each difference is between two methods' pooled scores on the same cases. Its interval comes from resampling "
    "patients, and its two-sided p-value from swapping the two methods' answers for random sets of patients. Holm's "
    "correction covers every row of the table; the intervals are not corrected.",
    "The tests hold the trained models fixed. Another seed can move a network's score by more than the interval "
    "suggests, so compare runs made with --repeats before concluding that one method is better.",
)

GROUP_EQUIVALENTS = {"accuracy": "group_accuracy", "brier": "group_brier"}
"""Where labels are reduced to groups these have equal values, and tables use the group metric's title."""


def publish_comparison(
    entrants: Entrants, pairs: Sequence[tuple[str, str]], metrics: Sequence[str], out: Path | None
) -> Outcome:
    """`pairs` are the methods to test, each as (method, what it is set against)."""
    methods, simulated = entrants.methods, entrants.simulated
    first = next(iter(methods.values()))
    summaries = {name: summarise_pooled(predictions) for name, predictions in methods.items()}
    tests = paired_tests(entrants, pairs, metrics)
    record = {"positive": first.positive, "simulated": simulated, "methods": summaries, "differences": tests}

    cohort = cohort_size(first.cases, first.patients)
    caption = captioned(f"Scores on {cohort}, with {INTERVALS}. {group_note(first)}", simulated)
    aliases = GROUP_EQUIVALENTS if entrants.groups_only else {}
    displayed = list(dict.fromkeys(aliases.get(metric, metric) for metric in metrics))
    scores = method_table("scores", caption, summaries, displayed, with_interval)
    differences = difference_table(
        [test | {"metric": aliases.get(test["metric"], test["metric"])} for test in tests], simulated
    )
    text = "\n".join([scores.to_text(), "", differences.to_text(), *entrants.warnings])
    if out is None:
        return Outcome(record, text, None)

    from experiments.report.figures import roc_pictures  # slow to import

    everything = interval_table(caption, summaries, first.hierarchy, omitted=aliases)
    write_record(out / "comparison.json", "comparison-results", record)
    write_tables(out / "tables", [scores, differences, everything], simulated)
    sections = [
        Section("Scores", tables=[scores], pictures=roc_pictures(methods, simulated)),
        Section("Paired differences", METHOD, [differences]),
        Section("Every metric", tables=[everything]),
    ]
    page = Page(f"Comparison of {len(methods)} methods", cohort, entrants.warnings, sections)
    return Outcome(record, text, page.write(out))


def paired_tests(entrants: Entrants, pairs: Sequence[tuple[str, str]], metrics: Sequence[str]) -> list[Record]:
    found = [
        (method, against, metric, difference)
        for method, against in pairs
        for metric, difference in paired_differences(
            entrants.methods[method], entrants.methods[against], metrics
        ).items()
    ]
    corrected = holm(np.array([difference.p for *_, difference in found]))
    return [
        {
            "method": method,
            "against": against,
            "metric": metric,
            "difference": or_null(difference.value),
            "interval": difference.interval,
            "p": or_null(difference.p),
            "p_holm": or_null(p_holm),
        }
        for (method, against, metric, difference), p_holm in zip(found, corrected, strict=True)
    ]


def difference_table(tests: Sequence[Record], simulated: bool) -> Table:
    rows = [
        [
            test["method"],
            test["against"],
            title_of(test["metric"]),
            *(number(test["metric"], value) for value in (test["difference"], *(test["interval"] or (None, None)))),
            *(UNDEFINED if p is None else f"{p:.4f}" for p in (test["p"], test["p_holm"])),
        ]
        for test in tests
    ]
    caption = captioned("Each method's score less that of the one it is set against, paired by patient.", simulated)
    header = ["Method", "Against", "Metric", "Difference", "95% from", "95% to", "p", "Holm p"]
    return Table("differences", caption, header, rows, text_columns=3)
