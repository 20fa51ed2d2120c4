"""Files of format version 1, made from the phantom by release 0.1.0. Every later release must open them whole.

Never write them again: add those of a newer format beside them.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest

from experiments.predictor import Predictor
from tests.experiments.commands import here
from tests.experiments.made_up import read_csv

pytestmark = pytest.mark.usefixtures("no_score_pictures")

STORED = Path(__file__).parents[1] / "stored" / "version-1"
FLAGS = ("--folds", 2, "--fold", 0, "--epochs", 30, "--frames", 4, "--selected-frames", 2, "--width", 16)


def assert_as_stored(rows):
    by_case, stored = {row["case"]: row for row in rows}, read_csv(STORED / "run/predictions.csv")
    columns = [name for name in stored[0] if name.startswith(("p_", "coarse_"))]
    expected = np.array([[row[name] for name in columns] for row in stored], float)
    actual = np.array([[by_case[row["case"]][name] for name in columns] for row in stored], float)
    assert np.ptp(expected, axis=0).min() > 1e-3  # or any weights would pass
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_the_run_folder_scores_the_stored_cohort_as_it_did():
    assert_as_stored(Predictor(STORED / "run").predict(STORED / "cohort.npz").rows())


def test_the_export_imports_with_the_same_predictions(tmp_path):
    here("port", "import", STORED / "export.safetensors", "--out", tmp_path / "model")
    assert_as_stored(Predictor(tmp_path / "model").predict(STORED / "cohort.npz").rows())


@pytest.mark.parametrize("finished", [True, False])
def test_the_same_command_continues_the_run(tmp_path, finished):
    run = shutil.copytree(STORED / "run", tmp_path / "run")
    (run / "predictions.csv").unlink()
    if not finished:  # as if it had been killed just after its last checkpoint
        shutil.rmtree(run / "fold_0/best")
        (run / "fold_0/fold.json").unlink()
    here("cv", STORED / "cohort.npz", "--out", run, *FLAGS)
    assert_as_stored(read_csv(run / "predictions.csv"))
