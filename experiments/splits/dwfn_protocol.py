"""The protocol of DWFN's supplement: three folds, each of which trains, validates and tests in the ratio 6:2:2."""

import numpy as np

from data_pipeline.cohort import Cases
from data_pipeline.errors import InputError
from experiments.splits.folds import Split, make_splits

FOLDS, FIFTHS = 3, 5


def three_splits(cases: Cases, repeats: int, seed: int) -> list[Split]:
    """Each fold tests another fifth of the patients, so two fifths are never tested.

    The test sets are those of the first three of five ordinary folds, which lets `compare` pair the two protocols.
    """
    try:
        fifths = [split.test for split in make_splits(cases, FIFTHS, repeats, seed)]
    except InputError as error:
        raise InputError(
            f"--protocol 6:2:2 deals patients into fifths, so it needs at least {FIFTHS} with each label. "
            "Add patients, merge or drop the rare labels, or leave out --protocol."
        ) from error
    splits = []
    for first in range(0, len(fifths), FIFTHS):
        for fold in range(FOLDS):
            test, validation = fifths[first + fold], fifths[first + (fold + FOLDS) % FIFTHS]
            splits.append(Split(np.setdiff1d(np.arange(len(cases)), [*test, *validation]), validation, test))
    return splits
