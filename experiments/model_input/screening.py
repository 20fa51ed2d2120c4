"""Compares each new case with the cases behind a model's weights, before its scores are used."""

from collections.abc import Sequence
from dataclasses import dataclass

from data_pipeline.cohort import Cohort
from experiments.model_input import uses_pixel_sizes
from experiments.model_input.content import (
    combine_ranges,
    find_content_mismatch,
    get_content_statistics,
    get_training_record,
)
from experiments.storage.training_patients import IdMatch, match_patient_ids
from experiments.storage.training_record import BOLUS_RANGES
from experiments.stored_model import StoredFold, StoredModel, find_training_cines


@dataclass(frozen=True)
class Screening:
    """Each tuple has one item per case."""

    seen: tuple[str, ...]
    """`cine` if the model learned from the recording, `patient` if from another of that patient's, or `no`."""
    id_matches: tuple[IdMatch, ...]
    rejections: tuple[str, ...]
    """Why the case gets no prediction; empty if it gets one."""
    unchecked_mismatches: tuple[str, ...]
    """For a model whose kind of training cases is unknown: why a model of contrast studies would reject the case."""
    has_new_frame_size: tuple[bool, ...]
    """Whether the model learned sizes in pixels, and never from a frame of this size."""
    is_missing_statistics: bool
    """Whether the model has content requirements, and the input has no statistics to check them against."""
    is_missing_frame_sizes: bool
    """Whether the model learned sizes in pixels, and its frame sizes or the input's are unknown."""


def screen_cases(model: StoredModel, folds: Sequence[StoredFold], cohort: Cohort) -> Screening:
    cases, records = cohort.cases, [get_training_record(model, fold) for fold in folds]
    is_training_cine = find_training_cines(folds, cases, cohort.signatures)
    id_matches = match_patient_ids(cases, frozenset().union(*(fold.load_patient_hashes() for fold in folds)))
    seen_patients = {patient for patient, is_seen in zip(cases.patients, is_training_cine, strict=True) if is_seen}
    seen = tuple(
        "cine" if is_seen else "patient" if patient in seen_patients or id_match == "patient" else "no"
        for patient, is_seen, id_match in zip(cases.patients, is_training_cine, id_matches, strict=True)
    )

    ranges, statistics = combine_ranges(records), get_content_statistics(cohort)
    frame_sizes = frozenset().union(*(record.frame_sizes for record in records))
    in_pixels, has_new_frame_size = uses_pixel_sizes(model.description), (False,) * len(cases)
    if in_pixels and frame_sizes and cohort.acquisition:
        sizes = [(case.frame_height, case.frame_width) for case in cohort.acquisition]
        has_new_frame_size = tuple(size not in frame_sizes for size in sizes)
    return Screening(
        seen=seen,
        id_matches=tuple(id_matches),
        rejections=tuple(find_content_mismatch(case, ranges) for case in statistics),
        unchecked_mismatches=tuple("" if ranges else find_content_mismatch(case, BOLUS_RANGES) for case in statistics),
        has_new_frame_size=has_new_frame_size,
        is_missing_statistics=bool(ranges) and cohort.content_statistics is None,
        is_missing_frame_sizes=in_pixels and not (frame_sizes and cohort.acquisition),
    )
