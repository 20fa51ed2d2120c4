"""Phrases that messages and reports share."""

from collections.abc import Iterable, Sequence

from data_pipeline.console import counted

SIMULATED = "Simulated data. Scores on the phantom say nothing about patients."
RESEARCH_ONLY = "For research use only. This is not a medical device, and its output is not a diagnosis."
DISAGREEMENT = (
    "A case is marked “levels disagree” where its predicted label is outside the most probable group, or outside the "
    "group that the model's coarse head chose."
)
WHOSE_CASE = "This page shows only the cases' names. To find a case's patient and cine, look it up in predictions.csv."
INTERVALS = "95% intervals from a bootstrap over patients"
UNKNOWN_TRAINING = (
    "The model does not record which cases it learned from. Scores are too good if any of these patients were among "
    "them."
)


def captioned(caption: str, simulated: bool) -> str:
    """Tables get copied out of pages, so each says for itself that it is simulated."""
    return f"Simulated data. {caption}" if simulated else caption


def some_of(names: Sequence[str], shown: int = 5) -> str:
    more = f" and {len(names) - shown} more" if len(names) > shown else ""
    return ", ".join(names[:shown]) + more


def cohort_size(cases: Iterable[str], patients: Iterable[str]) -> str:
    """A name may come several times, as it does with repeats."""
    return f"{counted(len(set(cases)), 'case')} from {counted(len(set(patients)), 'patient')}"


def flag(setting: str) -> str:
    return "--" + setting.replace("_", "-")
