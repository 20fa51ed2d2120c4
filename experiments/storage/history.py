"""A fold's learning curves, as a table and as TensorBoard events. Both are written afresh from the checkpoint."""

from __future__ import annotations

import csv
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from data_pipeline.files import atomic_path
from experiments.library_quirks import pytorch_hidden
from experiments.storage.records import parsing

if TYPE_CHECKING:
    from hitan_jax.training.trainer import Epoch

HISTORY = "history.csv"

History = dict[str, list[float]]


def write_history(folder: Path, epochs: Sequence[Epoch], best: int) -> None:
    with atomic_path(folder / HISTORY) as partial, partial.open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow([*epochs[0]._fields, "best"])
        table.writerows([*(f"{value:.7g}" for value in epoch), int(epoch.epoch == best)] for epoch in epochs)
    _write_events(folder / "events.out.tfevents.0.hitan", epochs)


def best_validation_loss(folder: Path) -> float:
    """That of the epoch whose weights were kept."""
    history = read_history(folder / HISTORY)
    return history["validation_loss"][history["best"].index(1)]


def read_history(path: Path) -> History:
    names = ("epoch", "train_seconds", "train_loss", "validation_loss", "train_accuracy", "validation_accuracy")
    with parsing(path), path.open(newline="") as file:
        epochs = list(csv.DictReader(file))
        return {name: [float(epoch[name]) for epoch in epochs] for name in (*names, "best")}


def _write_events(path: Path, epochs: Sequence[Epoch]) -> None:
    with pytorch_hidden():
        from tensorboardX.proto.event_pb2 import Event  # slow to import, and prediction never needs it
        from tensorboardX.proto.summary_pb2 import Summary
        from tensorboardX.record_writer import RecordWriter

    with atomic_path(path) as partial:
        records = RecordWriter(str(partial.absolute()))
        records.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())
        for epoch in epochs:
            scalars = [Summary.Value(tag=name, simple_value=value) for name, value in epoch._asdict().items()]
            event = Event(wall_time=time.time(), step=int(epoch.epoch), summary=Summary(value=scalars[1:]))
            records.write(event.SerializeToString())
        records.close()
