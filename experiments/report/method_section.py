"""A cross-validation's method in words, which a paper's methods section can start from."""

from collections.abc import Sequence

import numpy as np

from data_pipeline.cohort import Cases
from data_pipeline.console import counted
from experiments.report.page import Section, settings_section
from experiments.storage.history import History
from experiments.storage.provenance import credit
from experiments.storage.records import Record
from experiments.wording import cohort_size

LIMITS = (
    "Intervals cover the sampling of patients with the trained models held fixed, and not the luck of training. "
    "A proportion with under five successes or failures, counted in patients, has a Clopper-Pearson interval. Other "
    "metrics have none for under ten patients, or where resampling cannot move the score. "
    "A pooled AUC ranks cases across folds, so it can fall below 0.5 for a method that knows nothing. These scores "
    "describe this cohort only. They neither reproduce nor can be compared with those of the HiTAN paper (Wan et al., "
    "IEEE TMI 2021), whose data are private."
)


def method_section(
    title: str, config: Record, cases: Cases, histories: Sequence[History], devices: Sequence[str]
) -> Section:
    """`histories` are empty for a method that has no epochs."""
    training = [_training(title, config, histories, devices)] if histories else []
    return settings_section(config, [_cohort(cases), *training, *credit(config["model"]), LIMITS])


def _cohort(cases: Cases) -> str:
    counts = zip(cases.hierarchy.labels, np.bincount(cases.labels), strict=True)
    by_label = ", ".join(f"{label}: {count}" for label, count in counts)
    return (
        f"The cohort has {cohort_size(cases.names, cases.patients)} ({by_label}). "
        "No patient is in more than one of a fold's training, validation and test sets. "
        "A group's probability is the sum of its labels', and the most probable label and group are predicted."
    )


def _training(title: str, config: Record, histories: Sequence[History], devices: Sequence[str]) -> str:
    settings, lengths = config["settings"], [len(history["epoch"]) for history in histories]
    epochs = (f"{min(lengths):,} to " if min(lengths) < max(lengths) else "") + counted(max(lengths), "epoch")
    stopped = f", stopping early out of {settings['epochs']:,}" if min(lengths) < settings["epochs"] else ""
    seconds = sum(sum(history["train_seconds"]) for history in histories)
    return (
        f"{title} was trained from {_start(config)} for {epochs} in each fold{stopped}, with the {settings['recipe']} "
        "recipe and the settings below. Its epoch was chosen by the validation loss, and the test set was then "
        f"scored once. Those epochs took {seconds:,.0f} s on {' and '.join(devices)}."
    )


def _start(config: Record) -> str:
    if config["data"]["digests"]["--init weights"]:
        return "a stored model's weights"
    if epochs := config["settings"]["pretrain_epochs"]:
        return f"the weights of an auto-encoder, which had {counted(epochs, 'epoch')} on the fold's training cases,"
    if (encoder := config["model"]["architecture"]["encoder"]) != "none":
        return f"scratch, on the features of the frozen encoder {encoder},"
    return "scratch"
