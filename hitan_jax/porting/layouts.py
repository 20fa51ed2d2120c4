"""Between our weights and the PyTorch twin's state dict: names, axis orders, and the pyramid's feature order."""

from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np
from flax import traverse_util

from hitan_jax.kernels.plain import PYRAMID_LEVELS
from hitan_jax.model.backbone import CHANNELS
from hitan_jax.model.weights import Weights

Nesting = Literal["level, channel, bin", "channel, level, bin", "level, bin, channel"]
"""The order of a flattened pyramid, from the slowest index to the quickest."""

_LEAVES = {"kernel": "weight", "scale": "weight", "bias": "bias", "mean": "running_mean", "var": "running_var"}


class _Counterpart(NamedTuple):
    name: str
    there: Callable[[np.ndarray], np.ndarray] = np.asarray
    back: Callable[[np.ndarray], np.ndarray] = np.asarray


def pyramid_order(levels: Sequence[int] = PYRAMID_LEVELS, nesting: Nesting = "level, channel, bin") -> np.ndarray:
    """For each of the 672 features of a pyramid flattened so, the index of ours. The defaults are the twin's."""
    ends = np.cumsum([level**2 for level in PYRAMID_LEVELS])
    ours = np.arange(ends[-1] * CHANNELS[-1]).reshape(ends[-1], -1)
    by_level = dict(zip(PYRAMID_LEVELS, np.split(ours, ends[:-1]), strict=True))
    if nesting == "level, channel, bin":
        return np.concatenate([by_level[level].T.ravel() for level in levels])
    bins = np.concatenate([by_level[level] for level in levels])
    return (bins if nesting == "level, bin, channel" else bins.T).ravel()


def _counterparts(weights: Weights) -> dict[tuple[str, ...], _Counterpart]:
    paths = traverse_util.flatten_dict(weights)
    has_pyramid = any(path[1:3] == ("backbone", "conv1") for path in paths)  # or else an encoder's features
    return {path: _counterpart(path, has_pyramid) for path in paths}


def _counterpart(path: tuple[str, ...], has_pyramid: bool) -> _Counterpart:
    _, *modules, leaf = path
    is_convolution = has_pyramid and modules[0] in ("backbone", "bmode_backbone")
    if is_convolution:
        modules.append("conv" if leaf == "kernel" else "norm")
    name = ".".join([*modules, _LEAVES.get(leaf, leaf)])
    if leaf != "kernel":
        return _Counterpart(name)
    if is_convolution:
        return _Counterpart(name, lambda w: w.transpose(3, 2, 0, 1), lambda w: w.transpose(2, 3, 1, 0))
    if has_pyramid and modules[0] in ("descriptor", "bmode_descriptor"):
        order = pyramid_order()
        return _Counterpart(name, lambda w: w[order].T, lambda w: w.T[np.argsort(order)])
    return _Counterpart(name, np.transpose, np.transpose)


def to_state_dict(weights: Weights) -> dict[str, np.ndarray]:
    """Also converts a tree of gradients. BatchNorm's step counters are left out, since no result depends on them."""
    arrays = traverse_util.flatten_dict(weights)
    pairs = ((each, np.asarray(arrays[path])) for path, each in _counterparts(weights).items())
    return {counterpart.name: counterpart.there(array).copy(order="C") for counterpart, array in pairs}


def from_state_dict(state: Mapping[str, np.ndarray], like: Weights) -> Weights:
    """`state` must hold the names and shapes of `to_state_dict(like)`."""
    return traverse_util.unflatten_dict(
        {path: each.back(state[each.name]).copy(order="C") for path, each in _counterparts(like).items()}
    )
