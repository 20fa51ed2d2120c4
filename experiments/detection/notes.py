"""What a user is told about a case's detection, in the `note` column and in reports."""

from collections import Counter
from collections.abc import Iterable, Sequence

from data_pipeline.cohort import Cases

TWO_NODULES = "a cine with two nodules needs its masks"
FAILURES = ("faint", "vast")
"""The keys of `NOTES` which mean that the detector did not find a nodule."""
NOTES = {
    "faint": "no pixel passed the threshold, so the most probable region was used",
    "vast": "the region found spans nearly the whole view, so the detector has probably failed",
    "several": f"more than one region was found and the largest was used ({TWO_NODULES})",
    "shared": f"another row has the same cine, and the detector finds one nodule in it ({TWO_NODULES})",
    "drawn": "cropped by its own mask or box, not by the detector",
}


def shares_cine(cases: Cases) -> list[bool]:
    counts = Counter(cases.contents)
    return [counts[content] > 1 for content in cases.contents]


def note(keys: Iterable[str]) -> str:
    return "; ".join(NOTES[key] for key in keys if key)


def summary(notes: Sequence[str]) -> list[str]:
    """A sentence for each kind of note that some case has."""
    counts = {text: sum(text in each for each in notes) for text in NOTES.values()}
    return [f"In {count:,} of {len(notes):,} predictions, {text}." for text, count in counts.items() if count]
