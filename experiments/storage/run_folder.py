"""The folder of one cross-validation, which any number of jobs may fill at once, and any of them be killed in.

A fold's files are written only under that fold's lock, and the files at the top only under the folder's. Those at the
top are always made afresh from the folds' `scores.json`, so they are the same however the work was divided.
"""

import json
import shutil
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from filelock import Timeout

from data_pipeline.cohort import Cases
from data_pipeline.errors import InputError
from experiments.methods.interface import Scores
from experiments.settings.experiment import Experiment
from experiments.statistics.predictions import Predictions, concatenate, from_scores
from experiments.storage.detections import tested_cases
from experiments.storage.history import HISTORY, History, read_history
from experiments.storage.output_folder import CONFIG, OutputFolder
from experiments.storage.predictions_file import NOTE_COLUMN, PREDICTIONS, write_predictions
from experiments.storage.records import Record, parsing, read_record, write_json, write_record
from experiments.stored_model import FOLD_RECORD, ModelDescription, finish_fold, fold_folder, is_finished

SPLITS = "splits.json"
SCORES = "scores.json"
TIMING = "timing.json"


class RunFolder(OutputFolder):
    def __init__(self, path: Path) -> None:
        super().__init__(path, "run")

    def config(self) -> Record:
        """A setting that the run predates takes its default."""
        config = super().config()
        with parsing(self.path / CONFIG):
            model = json.loads(json.dumps(ModelDescription.from_record(config["model"]).to_record()))
            return config | {"model": model, "settings": Experiment().result_settings() | config["settings"]}

    def keep_splits(self, splits: list[dict[str, list[str]]]) -> None:
        path = self.path / SPLITS
        with self.lock("folder"), parsing(path):
            _remove_leftovers(self.path)
            _remove_leftovers(self.path / "tables")
            if not path.exists():
                write_json(path, splits)
            elif json.loads(path.read_bytes()) != splits:
                raise InputError(f"{path} has been edited. To run those folds, give it as --splits with a new --out.")

    def take_unfinished(self, folds: Iterable[int], locks: ExitStack) -> list[int]:
        """Locks those of `folds` that are left to do, until `locks` closes."""
        unfinished = self._unfinished(folds)
        for fold in unfinished:
            try:
                locks.enter_context(self.lock(f"fold_{fold}").acquire(blocking=False))
            except Timeout:
                raise InputError(
                    f"Another process is training fold {fold} in {self.path}. Wait for it, or give each job its own "
                    "--fold."
                ) from None
            _remove_leftovers(fold_folder(self.path, fold))
        return self._unfinished(unfinished)  # a lock's last holder may have just finished its fold

    def finish(
        self, fold: int, tested: Sequence[str], scores: Mapping[str, Scores], learned_from: Iterable[str], device: str
    ) -> None:
        """Stores each method's scores for the fold's test cases, and marks the fold as finished."""
        methods = {
            name: {
                "labels": scored.labels.tolist(),
                "coarse": None if scored.coarse is None else scored.coarse.tolist(),
            }
            for name, scored in scores.items()
        }
        folder = fold_folder(self.path, fold)
        write_record(folder / SCORES, "scores", {"cases": list(tested), "methods": methods})
        finish_fold(folder, learned_from, device)

    def finished_folds(self) -> list[int]:
        return [fold for fold in range(self.config()["total_folds"]) if is_finished(fold_folder(self.path, fold))]

    def gather_predictions(self, cases: Cases) -> dict[str, Predictions]:
        """Each method's predictions in the finished folds. Writes the model's to `predictions.csv`.

        Call it under the folder's lock: the last job to get that then sees every fold.
        """
        config = self.config()
        model, folds_per_repeat = config["model"], config["total_folds"] // config["settings"]["repeats"]
        rows = {name: row for row, name in enumerate(cases.names)}
        folds = [self._read_scores(fold, cases, rows, model["positive"]) for fold in self.finished_folds()]
        # A run that an earlier release began lacks the newer baselines in some folds.
        names = [name for name in folds[0] if name == model["method"] or all(name in fold for fold in folds)]
        methods = {name: concatenate([fold[name] for fold in folds]) for name in names}
        main = methods[model["method"]]
        repeats = main.folds // folds_per_repeat
        order = np.lexsort(([rows[name] for name in main.cases], repeats))
        extra: Record = {"repeat": repeats[order].tolist()} if config["settings"]["repeats"] > 1 else {}
        if model["roi"] == "detect":
            extra[NOTE_COLUMN] = [each.note for each in tested_cases(self.path, main.take(order))]
        write_predictions(self.path / PREDICTIONS, main.take(order), extra)
        return {name: predictions.take(order) for name, predictions in methods.items()}

    def histories(self, folds: Iterable[int]) -> list[History]:
        """The losses and accuracies by epoch, for the folds whose method keeps them."""
        paths = [fold_folder(self.path, fold) / HISTORY for fold in folds]
        return [read_history(path) for path in paths if path.exists()]

    def training_seconds(self) -> float:
        """Over the finished folds: all train steps but a detector's, and a classical rival's fitting."""
        seconds = 0.0
        for folder in (fold_folder(self.path, fold) for fold in self.finished_folds()):
            histories = (path for path in folder.rglob(HISTORY) if "detector" not in path.relative_to(folder).parts)
            seconds += sum(sum(read_history(path)["train_seconds"]) for path in histories)
            if (folder / TIMING).exists():
                with parsing(folder / TIMING):
                    seconds += float(read_record(folder / TIMING, "timing")["seconds"])
        return seconds

    def devices(self, folds: Iterable[int]) -> list[str]:
        found = set()
        for fold in folds:
            with parsing(path := fold_folder(self.path, fold) / FOLD_RECORD):
                found.add(str(read_record(path, "fold")["environment"]["device"]))
        return sorted(found)

    def _unfinished(self, folds: Iterable[int]) -> list[int]:
        return [fold for fold in folds if not is_finished(fold_folder(self.path, fold))]

    def _read_scores(
        self, fold: int, cases: Cases, rows: dict[str, int], positive: str | None
    ) -> dict[str, Predictions]:
        path = fold_folder(self.path, fold) / SCORES
        record = read_record(path, "scores")
        with parsing(path):
            tested = np.array([rows[name] for name in record["cases"]])

            def table(values: list[list[float]], classes: Sequence[str]) -> np.ndarray:
                return np.array(values, np.float64).reshape(len(tested), len(classes))

            def scores(levels: Record) -> Scores:
                coarse = None if levels["coarse"] is None else table(levels["coarse"], cases.hierarchy.groups)
                return Scores(table(levels["labels"], cases.hierarchy.labels), coarse)

            return {
                name: from_scores(cases, tested, scores(levels), positive, fold)
                for name, levels in record["methods"].items()
            }


def keep_fitting_time(folder: Path, seconds: float) -> None:
    write_record(folder / TIMING, "timing", {"seconds": seconds})


def _remove_leftovers(folder: Path) -> None:
    """Removes the half-written files of a job that was killed. The caller holds the lock that covers them."""
    for path in folder.glob(".partial-*"):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
