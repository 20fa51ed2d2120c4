"""The cropped cohort as a cached, versioned TFDS dataset."""

import shutil
import warnings
from collections.abc import Generator, Iterable
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from data_pipeline.clips import case_metadata
from data_pipeline.clips.crop import Crop, Index, assemble, choose_size_unit, crop_cases
from data_pipeline.clips.feed import RecordClips
from data_pipeline.clips.scenes import Scenes
from data_pipeline.clips.tensorflow_setup import tensorflow_datasets
from data_pipeline.cohort import Cases, Cohort
from data_pipeline.console import progress
from data_pipeline.files import atomic_path, cache_folder, digest
from data_pipeline.manifest.loading import Manifest
from data_pipeline.metadata import ARRAY_NAMES, CohortMetadata, decode_metadata, encode_metadata
from data_pipeline.preparation.cache import case_key, read_arrays
from data_pipeline.settings import Preprocessing

NAME = "hitan_cohort"
VERSION = "1.2.0"
"""Raise this with any change to the crop or to the dataset's features."""
CASES_PER_SHARD = 1024
INDEX = "index.npz"
"""The dataset's small arrays again, so that a cohort opens without TensorFlow."""
METADATA = f"metadata-{case_metadata.VERSION}.npz"
"""The index's per-case metadata. It has its own version, so a change to it does not rewrite the clips."""


def load_cohort(manifest: Manifest, preprocessing: Preprocessing, cache: Path) -> Cohort:
    """Prepares whatever the cache lacks, and returns a cohort whose clips are fed by tf.data."""
    cache, cases, unit = Path(cache), manifest.cases, choose_size_unit(manifest)
    scenes = Scenes.prepare(manifest, preprocessing, cache)
    folder = dataset_folder(manifest, preprocessing, cache)
    shape = preprocessing.clip_shape
    if not (folder / INDEX).exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.parent / "lock"):  # jobs for separate folds may start together
            if not (folder / INDEX).exists():
                shutil.rmtree(folder, ignore_errors=True)
                _write(folder, cases, crop_cases(scenes, preprocessing, unit), shape)
    index = Index(*read_arrays(folder / INDEX, *Index._fields))
    cohort = assemble(cases, RecordClips(folder, (len(cases), *shape)), index, scenes, preprocessing, unit, cache)
    return replace(cohort, **_load_metadata(folder / METADATA, manifest, scenes))


def _load_metadata(path: Path, manifest: Manifest, scenes: Scenes) -> CohortMetadata:
    if not path.exists():
        with atomic_path(path) as partial:
            arrays: dict[str, Any] = encode_metadata(case_metadata.collect_metadata(manifest.sources, scenes.paths))
            np.savez(partial, **arrays)
    return decode_metadata(dict(zip(ARRAY_NAMES, read_arrays(path, *ARRAY_NAMES), strict=True)), len(manifest.cases))


def dataset_folder(manifest: Manifest, preprocessing: Preprocessing, cache: Path) -> Path:
    """Where the dataset lies, as `tfds.builder_from_directory` takes it."""
    cases = manifest.cases
    inputs = [(case_key(source, preprocessing), source.spacing) for source in manifest.sources]
    key = digest(inputs, preprocessing, cases.labels.tolist(), cases.hierarchy, cases.patient_numbers())
    return cache_folder(cache, "datasets") / key / NAME / VERSION


def _write(folder: Path, cases: Cases, crops: Iterable[Crop], shape: tuple[int, int, int]) -> None:
    entries = []

    def examples() -> Generator[dict[str, Any], None, None]:
        with progress("Cropping", len(cases)) as advance:
            for crop, label, patient in zip(crops, cases.labels, cases.patient_numbers(), strict=True):
                yield {**vars(crop), "label": label, "patient": patient}
                entries.append(crop.entry())
                advance()

    with atomic_path(folder) as partial, warnings.catch_warnings(action="ignore"), closing(examples()) as stream:
        writer = _open_writer(partial, shape)
        writer.add_examples({"train": stream})  # in one call, since each rewrites the dataset's description
        writer.close_all()
        np.savez(partial / INDEX, **Index.of(entries)._asdict())


def _open_writer(folder: Path, shape: tuple[int, int, int]) -> Any:
    """A writer that streams examples in order. A TFDS builder would gather them in memory to shuffle them."""
    tfds = tensorflow_datasets()
    features = {
        "clip": tfds.features.Tensor(shape=shape, dtype=np.uint8, encoding="bytes"),
        "times": tfds.features.Tensor(shape=shape[:1], dtype=np.float32),
        "size": tfds.features.Tensor(shape=(2,), dtype=np.float32),
        "arrival": np.float32,
        "has_bmode": np.bool_,
        "label": np.int32,
        "patient": np.int32,
    }
    folder.mkdir()
    info = tfds.core.DatasetInfo(
        builder=tfds.core.DatasetIdentity(NAME, tfds.core.Version(VERSION), str(folder), __name__),
        description="Key frames of each nodule, in the manifest's order.",
        features=tfds.features.FeaturesDict(features),
        disable_shuffling=True,
    )
    writer = tfds.core.SequentialWriter(info, CASES_PER_SHARD, file_format="tfrecord")
    writer.initialize_splits(["train"])
    return writer
