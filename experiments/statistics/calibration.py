"""Whether probabilities mean what they say."""

import chex
import numpy as np
from jaxtyping import Bool, Float
from sklearn.calibration import calibration_curve

CASES_PER_BIN = 25


def reliability(
    said: Float[np.ndarray, "rows"], happened: Bool[np.ndarray, "rows"], cases: int
) -> tuple[Float[np.ndarray, "bins"], Float[np.ndarray, "bins"]]:
    """The mean probability and the observed share in bins of equal count: two to ten, by the number of `cases`."""
    chex.assert_equal_shape([said, happened])
    bins = int(np.clip(cases // CASES_PER_BIN, 2, 10))
    observed, predicted = calibration_curve(happened, said, pos_label=True, n_bins=bins, strategy="quantile")
    return predicted, observed
