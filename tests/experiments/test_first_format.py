"""A model as format version 1 stores it. Every later release must open these very bytes, so never edit them."""

from dataclasses import replace

import numpy as np
from scipy.special import expit

from experiments.predictor import Predictor
from tests.experiments.made_up import TWO_LABELS, cohort_of

FILES = {
    "config.json": """{"format": "hitan-run", "format_version": 1, "total_folds": 1, "model": {
        "method": "size", "size_unit": "mm", "positive": "malignant", "simulated": false,
        "architecture": {"frames": 20, "selected_frames": 7, "width": 128, "dropout": 0.1,
            "selection": "straight-through", "use_size": true, "biases": false},
        "hierarchy": {"labels": ["benign", "malignant"], "groups": ["benign", "malignant"], "parents": [0, 1]},
        "preprocessing": {"size": 16, "gamma": 1.2, "key_frames": 24, "key_frame_rule": "histogram",
            "motion_correction": true, "mask_frame": "peak"}}}""",
    "fold_0/fold.json": '{"format": "hitan-fold", "format_version": 1, "learned_from": ["a known cine"]}',
    "fold_0/size.json": """{"format": "hitan-baseline", "format_version": 1,
        "weights": [[0, 1], [0, 2]], "offsets": [0, -8]}""",
}


def test_the_first_format_still_opens_and_scores_as_it_did(tmp_path):
    (tmp_path / "fold_0").mkdir()
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    cohort = cohort_of(3, TWO_LABELS, contents=("new", "other", "a known cine"))
    cohort = replace(cohort, preprocessing=replace(cohort.preprocessing, key_frame_rule="histogram"))
    result = Predictor(tmp_path).score(replace(cohort, sizes=np.array([[2, 3], [1, 1], [4, 3]], np.float32)))
    np.testing.assert_allclose([row["p_malignant"] for row in result.rows()], expit([0, -5, 2]))
    assert result.seen == ("no", "no", "cine")
