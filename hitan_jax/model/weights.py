"""A network's weights as a tree of arrays."""

import functools
from typing import Any

import jax
import numpy as np

from hitan_jax.model.backbone import Arithmetic

Weights = dict[str, Any]
"""Flax variables: `params` and `batch_stats`."""

# XLA's own generator. "Unsafe" means that its streams may differ between devices; it compiles four times faster.
_GENERATOR = "unsafe_rbg"


@functools.partial(jax.jit, static_argnums=0)
def _initialise(model: Any, key: jax.Array) -> Weights:
    return dict(model.lazy_init(key, **model.example_inputs()))


def initial_weights(model: Any, seed: int, fold: int = 0) -> Weights:
    bits = jax.device_put(np.random.SeedSequence([seed, fold]).generate_state(4))
    key = jax.random.wrap_key_data(bits, impl=_GENERATOR)
    return jax.device_get(_initialise(model.clone(arithmetic=Arithmetic()), key))


@functools.cache
def _shapes(model: Any) -> Weights:
    return jax.eval_shape(lambda: _initialise(model, jax.random.key(0, impl=_GENERATOR)))


def blank_weights(model: Any) -> Weights:
    """Zeros of the right names and shapes, to load into."""
    return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), _shapes(model.clone(arithmetic=Arithmetic())))
