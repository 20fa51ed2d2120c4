"""The manual's example of adding a model, run as it is printed."""

import json
import re
from pathlib import Path

from data_pipeline.npz import save_cohort
from experiments import registry
from experiments.predictor import Predictor
from hitan_jax import networks
from tests.experiments.commands import here
from tests.experiments.made_up import TWO_LABELS, cohort_of, read_csv


def test_one_file_and_one_line_make_a_model_that_learns_and_predicts(tmp_path, monkeypatch):
    manual = (Path(__file__).parents[2] / "docs/architecture.md").read_text()
    module, line = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    (tmp_path / "mean_frame.py").write_text(module)
    monkeypatch.setattr(networks, "__path__", [*networks.__path__, str(tmp_path)])
    ((name, entry),) = eval(f"{{{line}}}", vars(registry)).items()
    monkeypatch.setitem(registry.METHODS, name, entry)

    save_cohort(cohort_of(60, TWO_LABELS, key_frames=8), cohort := tmp_path / "cohort.npz")
    here("cv", cohort, "--model", "mean-frame", "--folds", 2, "--out", tmp_path / "run")
    assert json.loads((tmp_path / "run/metrics.json").read_text())["mean"]["group_auc"] > 0.85
    assert len(Predictor(tmp_path / "run").predict(cohort).rows()) == 60

    # It selects no frames, so a sweep must not give it HiTAN's warm-up.
    here("cv", cohort, "--model", "mean-frame", "--folds", 2, "--out", tmp_path / "sweep", "--sweep", "seed=0,1")
    alone, swept = (read_csv(tmp_path / run / "fold_0/history.csv") for run in ("run", "sweep/runs/seed=0"))
    assert [{**row, "train_seconds": ""} for row in swept] == [{**row, "train_seconds": ""} for row in alone]
