"""Each frame's features, encoded once and kept in the cache under the digest of its pixels."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from jaxtyping import Float, UInt8

from data_pipeline.cohort import Cohort
from data_pipeline.console import progress
from data_pipeline.errors import InputError
from data_pipeline.files import atomic_path, cache_folder, digest
from data_pipeline.settings import DEFAULT_CACHE
from experiments.methods.network import tested_frames
from experiments.methods.pretrained.weights import open_encoder, weights_file
from experiments.storage.provenance import provenance
from hitan_jax.networks.encoders import Encoder
from hitan_jax.settings import Architecture
from hitan_jax.training.feed import Examples

VERSION = 1
"""Raise this with any change to what `Encoder` returns."""
CASES_PER_BLOCK = 4
CHECK_BYTES = len(digest())

Features = Float[np.ndarray, "cases frames features *views"]


def encoded(examples: Examples, cohort: Cohort, architecture: Architecture) -> Examples:
    """The examples with the features of evenly spread frames in place of their clips."""
    keys = tested_frames(cohort, architecture)
    cache = FeatureCache(architecture, cohort.cache or DEFAULT_CACHE)
    name = "features", cache.key, architecture.frames, architecture.use_bmode
    features = cohort.derived(name, lambda: _encode_cases(examples, keys, cache))
    return replace(
        examples,
        blocks=lambda blocks: (features[rows] for rows in blocks),
        clip_bytes=features[0].nbytes,
        times=None if examples.times is None else examples.times[:, keys],
    )


def all_features(examples: Examples) -> Features:
    return next(examples.blocks([np.arange(len(examples.labels))]))


@dataclass(frozen=True)
class FeatureCache:
    architecture: Architecture
    cache: Path

    @property
    def key(self) -> str:
        return digest(VERSION, provenance(self.architecture).sha256, self.architecture.encoder_size)

    def features(self, frames: UInt8[np.ndarray, "frames size size"]) -> Float[np.ndarray, "frames features"]:
        folder = cache_folder(self.cache, "features") / self.key
        paths = [folder / digest(frame.shape, frame.tobytes()) for frame in frames]
        known = {path: features for path in paths if (features := _read(path)) is not None}
        if missing := {path: frame for path, frame in zip(paths, frames, strict=True) if path not in known}:
            fresh = self._encoder(np.stack(list(missing.values())))
            if not np.isfinite(fresh).all():
                raise InputError("The encoder gives features that are not finite. Check its --encoder-weights.")
            for path, features in zip(missing, fresh, strict=True):
                known[path] = features
                _write(path, features)
        return np.stack([known[path] for path in paths])

    @cached_property
    def _encoder(self) -> Encoder:
        return open_encoder(self.architecture, weights_file(self.architecture, self.cache))


def _encode_cases(examples: Examples, keys: np.ndarray, cache: FeatureCache) -> Features:
    cases, parts = np.arange(len(examples.labels)), []
    with progress("Encoding frames", len(cases)) as advance:
        for clips in examples.blocks(np.split(cases, range(CASES_PER_BLOCK, len(cases), CASES_PER_BLOCK))):
            frames = np.moveaxis(clips[:, keys], (2, 3), (-2, -1))  # the views, if there are two, come before these
            features = cache.features(frames.reshape(-1, *frames.shape[-2:])).reshape(*frames.shape[:-2], -1)
            parts.append(np.moveaxis(features, -1, 2))
            advance(len(clips))
    return np.concatenate(parts)


def _write(path: Path, features: Float[np.ndarray, "features"]) -> None:
    data = features.astype("<f4").tobytes()
    with atomic_path(path) as partial:
        partial.write_bytes(digest(data).encode() + data)


def _read(path: Path) -> Float[np.ndarray, "features"] | None:
    """None for a file that is missing or damaged, so that its frame is encoded again."""
    stored = path.read_bytes() if path.is_file() else b""
    check, data = stored[:CHECK_BYTES], stored[CHECK_BYTES:]
    return np.frombuffer(data, "<f4") if check == digest(data).encode() else None
