"""What is fitted to a fold around HiTAN's training on frozen features: their scale before it, and the probe after."""

import numpy as np
from jaxtyping import Float

from experiments.methods.baselines import Baseline
from experiments.methods.interface import FoldTask
from experiments.methods.pretrained.features import Features, all_features
from hitan_jax.model.weights import Weights
from hitan_jax.training.feed import Examples

INVERSE_PENALTY = 0.01
PROBE_SHARE = 0.5
"""Fixed, since a share learned from a fold's few validation cases did no better."""


def mean_features(features: Features) -> Float[np.ndarray, "cases features"]:
    return features.mean(axis=1, dtype=np.float64).reshape(len(features), -1)


def standardised(weights: Weights, examples: Examples, fold: FoldTask, labels: int) -> Weights:
    """Scales each feature by the training cases' frames, and leaves the probe out for now."""
    from sklearn.preprocessing import StandardScaler

    features, statistics = all_features(examples)[fold.train], dict(weights["batch_stats"])
    views = features.reshape(-1, features.shape[2], features[0, 0, 0].size).transpose(2, 0, 1)
    for name, frames in zip(("backbone", "bmode_backbone"), views, strict=False):
        scaler = StandardScaler().fit(frames)
        statistics[name] = _float32(mean=scaler.mean_, scale=1 / scaler.scale_)
    statistics["probe"] = _float32(kernel=np.zeros((features[0, 0].size, labels)), bias=np.zeros(labels), share=[0])
    return {**weights, "batch_stats": statistics}


def with_probe(weights: Weights, examples: Examples, fold: FoldTask) -> Weights:
    """Blends in the very regression that `--model probe` fits on this fold's training and validation cases."""
    rows = np.concatenate([fold.train, fold.validation])
    means = mean_features(all_features(examples))
    regression = Baseline("probe", lambda _, rows: means[rows], means.shape[1], INVERSE_PENALTY)
    probe = regression.regress(means[rows], examples.labels[rows])
    blend = _float32(kernel=probe.weights, bias=probe.offsets, share=[PROBE_SHARE])
    return {**weights, "batch_stats": {**weights["batch_stats"], "probe": blend}}


def _float32(**arrays: object) -> dict[str, np.ndarray]:
    return {name: np.asarray(array, np.float32) for name, array in arrays.items()}
