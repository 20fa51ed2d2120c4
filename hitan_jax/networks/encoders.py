"""Frozen public encoders, which turn each grey frame into a vector of features."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import chex
import flax.errors
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt8

from hitan_jax.errors import HitanError
from hitan_jax.model.backbone import Arithmetic
from hitan_jax.networks import dinov2, resnet
from hitan_jax.runtime import choose_arithmetic, exact_float32, on_cpu
from hitan_jax.settings import Execution

IMAGENET_MEAN, IMAGENET_STD = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], "f").reshape(2, 1, 1, 1, 3)
BATCH_ON_CPU, BATCH_ON_GPU = 4, 32
UNUSED = "mask_token", "num_batches_tracked", "fc.weight", "fc.bias"

Variables = dict[str, Any]
Images = Float[Array, "frames size size 3"]
Features = Float[Array, "frames features"]


def _dinov2_features(variables: Variables, images: Images, _: Arithmetic) -> Features:
    """The class token and the mean patch, as in the publisher's own linear evaluation."""
    tokens: Any = dinov2.DINOv2().apply(variables, images)
    return jnp.concatenate([tokens[:, 0], tokens[:, 1:].mean(axis=1)], axis=1)


def _resnet_features(variables: Variables, images: Images, arithmetic: Arithmetic) -> Features:
    maps: Any = resnet.ResNet18(arithmetic).apply(variables, images, jnp.ones(len(images), bool), False)
    return maps.mean(axis=(1, 2))


class _Network(NamedTuple):
    from_publisher: Callable[[Mapping[str, np.ndarray]], Variables]
    features: Callable[[Variables, Images, Arithmetic], Features]
    tensors: int


_NETWORKS = {
    "dinov2-small": _Network(dinov2.from_publisher, _dinov2_features, 222),
    "resnet18": _Network(resnet.from_publisher, _resnet_features, 100),
}


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _encode(name: str, size: int, arithmetic: Arithmetic, variables: Variables, frames: Array) -> Features:
    with exact_float32():
        grey = jax.image.resize(frames / np.float32(255), (len(frames), size, size), "cubic")
        return _NETWORKS[name].features(variables, (grey[..., None] - IMAGENET_MEAN) / IMAGENET_STD, arithmetic)


class Encoder:
    """Computes in full float32, on frames that it resizes to `size`."""

    def __init__(self, name: str, tensors: Mapping[str, np.ndarray], size: int) -> None:
        """`tensors` are named and shaped as in the publisher's PyTorch model."""
        self._encode = functools.partial(_encode, name, size, choose_arithmetic(Execution(precision="float32")))
        used = {key: each.astype(np.float32) for key, each in tensors.items() if not key.endswith(UNUSED)}
        if len(used) != _NETWORKS[name].tensors:  # a deeper relative, such as ResNet-34, has all of our names too
            raise HitanError(f"it has {len(used)} tensors, not {_NETWORKS[name].tensors}")
        try:
            variables = _NETWORKS[name].from_publisher(used)
            jax.eval_shape(self._encode, variables, np.zeros((1, size, size), np.uint8))
        except (KeyError, ValueError, IndexError, flax.errors.FlaxError) as error:
            raise HitanError("its tensors are not named and shaped like the publisher's") from error
        self._variables = jax.device_put(variables)

    def __call__(self, frames: UInt8[np.ndarray, "frames height width"]) -> Float[np.ndarray, "frames features"]:
        chex.assert_rank(frames, 3)
        batch = BATCH_ON_CPU if on_cpu() else BATCH_ON_GPU
        padded = np.pad(frames, [(0, -len(frames) % batch), (0, 0), (0, 0)])  # so that there is one compiled shape
        parts = [self._encode(self._variables, part) for part in np.split(padded, len(padded) // batch)]
        return np.concatenate(parts)[: len(frames)]
