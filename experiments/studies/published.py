"""Figures published by Wan et al. (IEEE TMI 2021, doi 10.1109/TMI.2021.3063421), from their own private data."""

from typing import NamedTuple

from data_pipeline.labels import ADENOMA, GOITER, PTC, PTMC

TYPES = GOITER, ADENOMA, PTC, PTMC


class Published(NamedTuple):
    """In percent, as the mean ± SD over their five folds where they give one."""

    accuracy: str
    macro_f1: str


HITAN = Published("80.18 ± 2.36", "79.90 ± 2.44")
TABLE_1 = {
    "svm-a": Published("58.47 ± 2.83", "57.25 ± 2.94"),
    "svm-a-p": Published("59.65 ± 2.76", "59.29 ± 2.80"),
    "mkl": Published("62.71 ± 2.75", "62.20 ± 2.79"),
    "dcca": Published("65.76 ± 2.30", "66.13 ± 2.35"),
    "c3d": Published("64.24 ± 1.75", "62.67 ± 1.85"),
    "r2plus1d": Published("68.65 ± 2.59", "68.72 ± 2.61"),
    "tcn": Published("67.94 ± 1.86", "67.02 ± 2.03"),
    "cnn-lstm": Published("71.35 ± 2.21", "71.18 ± 2.32"),
    "tsn": Published("72.59 ± 1.81", "71.86 ± 1.91"),
    "tsm": Published("75.41 ± 2.41", "74.91 ± 2.46"),
    "hitan": HITAN,
}
TABLE_2 = {
    "nl-tan": Published("73.88", "73.1"),  # from the text of IV-D
    "ll-hcn": Published("74.12 ± 2.46", "73.62 ± 2.57"),
    "gg-hcn": Published("75.82 ± 2.52", "74.96 ± 2.63"),
    "gl-hcn": Published("78.47 ± 2.35", "78.11 ± 2.32"),
    "hitan": HITAN,
}
TABLE_3 = (
    ((GOITER, PTC), 0.65, Published("69.44 ± 5.27", "68.41 ± 5.81")),
    ((GOITER, PTMC), 0.6, Published("79.33 ± 3.88", "79.11 ± 3.95")),
    ((ADENOMA, PTC), 0.5, Published("81.05 ± 1.97", "81.02 ± 1.98")),
    ((ADENOMA, PTMC), 0.35, Published("88.75 ± 2.50", "88.75 ± 2.59")),
    ((GOITER, PTC, PTMC), 0.35, Published("77.67 ± 4.76", "77.57 ± 4.69")),
    ((ADENOMA, PTC, PTMC), 0.3, Published("81.13 ± 3.58", "81.24 ± 3.52")),
)
"""The types, their λd, and the scores."""

COARSE_WEIGHTS = (0.0, 0.1, 0.25, 0.35, 0.5, 0.7, 1.0, 1.25, 1.5)
"""The paper gives the range, and names most of these points."""
SELECTED_FRAMES = (1, 4, 7, 10, 13, 16, 19)
GAMMAS = (0.9, 1.0, 1.2, 1.4)
