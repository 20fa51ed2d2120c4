"""The warnings at the top of `predict`'s report, in the terminal and in `metrics.json`."""

from collections.abc import Iterator, Mapping

import numpy as np

from data_pipeline.cohort import UNLABELLED
from data_pipeline.console import counted
from experiments.predictor import Result
from experiments.statistics.bootstrap import FEWEST_PATIENTS
from experiments.statistics.diagnostics import ResultWarning, detect_acquisition_confound, detect_constant_prediction
from experiments.statistics.predictions import Predictions
from experiments.storage.records import Record
from experiments.stored_model import StoredModel
from experiments.wording import SIMULATED, UNKNOWN_TRAINING


def collect_warnings(
    config: Record, model: StoredModel, result: Result, methods: Mapping[str, Predictions]
) -> Iterator[ResultWarning]:
    """`methods` has the predictions of the model and of each baseline for the cases in `result.testable`."""
    yield from _check_model(config, model)
    yield from _check_input(result)
    yield from _check_overlap(model, result)
    if not result.testable.any():
        return
    predictions = result.predictions
    if result.testable.sum() >= FEWEST_PATIENTS and (predictions.patients == predictions.cases).all():
        message = "No `patient` ids are given apart from case names, so intervals take each case for a patient."
        yield ResultWarning("no_patient_ids", message)
    if count := int(np.sum(result.testable & (predictions.labels == UNLABELLED))):
        message = f"The model lacks the label of {counted(count, 'case')}, so only their groups are scored."
        yield ResultWarning("unknown_labels", message)
    yield from detect_constant_prediction(methods[model.description.method])
    if "acquisition" in methods:
        yield from detect_acquisition_confound(methods["acquisition"])


def _check_model(config: Record, model: StoredModel) -> Iterator[ResultWarning]:
    if config["data"]["simulated"]:
        yield ResultWarning("simulated", SIMULATED)
    elif model.description.simulated:
        message = "This model was trained on simulated data. What it says of a patient means nothing."
        yield ResultWarning("simulated_model", message)
    if 1 < len(config["settings"]["folds"]) < model.planned_folds or len(model.folds) == 1 < model.planned_folds:
        message = f"The run is incomplete: {len(model.folds)} of {model.planned_folds} folds are finished."
        yield ResultWarning("incomplete", message)


def _check_input(result: Result) -> Iterator[ResultWarning]:
    screening, case_count = result.screening, len(result.predictions) + len(result.blank_rows)
    if count := result.count_rejected():
        yield ResultWarning(
            "rejected_cases",
            f"Rejected: {count:,} of {counted(case_count, 'case')}. A rejected case has no prediction "
            "and counts in no metric. Its note gives the reason.",
        )
    if count := sum(map(bool, screening.unchecked_mismatches)):
        yield ResultWarning(
            "unknown_training_content",
            f"No contrast study was found in {counted(count, 'case')}, and the model does not record whether it needs "
            "one. If it was trained on contrast studies, those probabilities mean nothing.",
        )
    if screening.is_missing_statistics:
        yield ResultWarning(
            "unchecked_content",
            "This .npz is from an earlier release, so its cines could not be fully compared with the training cases, "
            "and it holds no warnings of `hitan check`. Give its manifest, or prepare it again.",
        )
    if count := sum(map(bool, result.cohort.case_warnings or ())):
        yield ResultWarning("case_warnings", f"`hitan check` warns about {counted(count, 'case')}. See their notes.")
    if count := sum(screening.has_new_frame_size):
        yield ResultWarning(
            "mixed_pixel_sizes",
            f"The model learned nodule sizes in pixels, and no training cine had the frame size of "
            f"{counted(count, 'case')}. If their scale differs, their probabilities are wrong. Train with "
            "`mm_per_pixel` or with --no-use-size.",
        )
    if screening.is_missing_frame_sizes:
        yield ResultWarning(
            "unknown_pixel_sizes",
            "The model learned nodule sizes in pixels, and the frame sizes of its training cines or of this input are "
            "not recorded. Its probabilities are wrong for cines of another scale.",
        )


def _check_overlap(model: StoredModel, result: Result) -> Iterator[ResultWarning]:
    if count := sum(seen != "no" for seen in result.seen):
        message = (
            f"Marked “seen in training”, and left out of any metrics: {counted(count, 'case')} whose cine or patient "
            "the model learned from."
        )
        if ("patient", "patient") in zip(result.seen, result.screening.id_matches, strict=True):
            message += " If other people merely have the same `patient` ids, give those ids a prefix."
        yield ResultWarning("seen_in_training", message)
    if count := int(result.has_ambiguous_id.sum()):
        yield ResultWarning(
            "shared_patient_ids",
            f"Training had the same `patient` id as {counted(count, 'case')}. The ids are serial numbers, which any "
            "centre may use, so these cases count as unseen. If they are the same people, the scores are too good.",
        )
    if result.testable.any() and not all(fold.learned_from for fold in model.folds):
        yield ResultWarning("unknown_training_cases", UNKNOWN_TRAINING)
