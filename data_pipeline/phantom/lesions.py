"""The simulated cohort's lesions. The values are our own choices, guided by the literature, and overlap on purpose."""

from dataclasses import dataclass

import numpy as np

from data_pipeline.labels import ADENOMA, GOITER, PTC, PTMC

Normal = tuple[float, float]
"""A mean and a standard deviation."""
Uniform = tuple[float, float]

PAPER_CASES, PAPER_PATIENTS = 336, 325


@dataclass(frozen=True)
class Kind:
    cases: int
    peak_db: Normal
    delay_s: Normal
    centre_delay_s: Normal
    ring_chance: float
    patchy_chance: float
    washout: Uniform
    diameter_mm: Uniform


KINDS = {
    GOITER: Kind(77, (0, 2.5), (0.5, 1.7), (0, 1.7), 0.20, 0.45, (1.0, 1.4), (8, 35)),
    ADENOMA: Kind(84, (3, 2), (-0.5, 1.5), (0, 1.7), 0.70, 0.20, (0.6, 1.0), (10, 35)),
    PTC: Kind(101, (-3, 3), (2.2, 2), (1.1, 1.9), 0.05, 0.75, (1.1, 1.7), (10, 30)),
    PTMC: Kind(74, (-5, 2.5), (2.2, 2), (0.8, 1.5), 0.02, 0.40, (1.1, 1.7), (4, 10)),
}


@dataclass(frozen=True)
class Lesion:
    name: str
    patient: str
    label: str
    seed: int
    """For its shape, speckle and motion."""
    gain_db: float
    gland_arrival_s: float
    gland_rise_s: float
    peak_db: float
    """Against the gland."""
    delay_s: float
    """Of the rim's arrival after the gland's."""
    centre_delay_s: float
    """Of the centre's arrival after the rim's."""
    ring: bool
    patchy: bool
    washout: float
    """The rate of fading, as a multiple of the gland's."""
    diameter_mm: float


def draw_lesions(cases: int, seed: int) -> list[Lesion]:
    """Lesions in the paper's proportions of types and of patients with two."""
    rng = np.random.default_rng(seed)
    ends = np.round(np.cumsum([kind.cases for kind in KINDS.values()]) * cases / PAPER_CASES).astype(int)
    labels = rng.permutation(np.repeat(list(KINDS), np.diff(ends, prepend=0))).tolist()
    patient_count = round(cases * PAPER_PATIENTS / PAPER_CASES)
    patients = np.sort([*range(patient_count), *rng.choice(patient_count, cases - patient_count, replace=False)])
    gains = rng.normal(0, 2, patient_count)
    arrivals = rng.normal(12, 2, patient_count)
    rises = rng.uniform(6, 10, patient_count)
    lesions = []
    for number, (label, patient) in enumerate(zip(labels, patients.tolist(), strict=True)):
        kind = KINDS[label]
        lesions.append(
            Lesion(
                name=f"sim-{number:04d}",
                patient=f"patient-{patient:04d}",
                label=label,
                seed=int(rng.integers(1 << 62)),
                gain_db=float(gains[patient]),
                gland_arrival_s=float(arrivals[patient]),
                gland_rise_s=float(rises[patient]),
                peak_db=rng.normal(*kind.peak_db),
                delay_s=rng.normal(*kind.delay_s),
                centre_delay_s=rng.normal(*kind.centre_delay_s),
                ring=rng.random() < kind.ring_chance,
                patchy=rng.random() < kind.patchy_chance,
                washout=rng.uniform(*kind.washout),
                diameter_mm=rng.uniform(*kind.diameter_mm),
            )
        )
    return lesions
