"""The operations in plain JAX: the specification of the CPU kernels, and the path for other devices."""

import functools
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from hitan_jax.kernels.plain import Affine

Maps = Float[Array, "batch *space channels"]
"""The space is height and width, or time, height and width."""
Moments = Float[Array, "batch 2 channels"]
"""Each case's sums and sums of squares, in at least float32."""


class Window(NamedTuple):
    """What a filter or a pooling covers, along each axis of the space."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]

    def places(self, space: tuple[int, ...]) -> tuple[int, ...]:
        """The space of the result."""
        return tuple((n + 2 * pad - size) // step + 1 for n, size, step, pad in zip(space, *self, strict=True))


def correlate(maps: Maps, weights: Float[Array, "*size inputs outputs"], window: Window) -> Maps:
    chex.assert_shape(weights, (*window.size, maps.shape[-1], None))
    return (_by_patches if jax.default_backend() == "cpu" else by_convolution)(maps, weights, window)


def by_convolution(maps: Maps, weights: Array, window: Window) -> Maps:
    space = "DHW"[-len(window.size) :]
    layout, padding = (f"N{space}C", f"{space}IO", f"N{space}C"), [(pad, pad) for pad in window.padding]
    return jax.lax.conv_general_dilated(maps, weights, window.stride, padding, dimension_numbers=layout)


@functools.partial(jax.checkpoint, static_argnums=2)  # patches are too large to keep for the backward pass
def _by_patches(maps: Maps, weights: Array, window: Window) -> Maps:
    """Inside a loop, the gradients of XLA's CPU convolution are about 20 times slower than a matrix product's."""
    for axis in reversed(range(len(window.size))):
        maps = jnp.concatenate(_taps(maps, window, axis, 0), axis=-1)
    return maps @ weights.reshape(-1, weights.shape[-1])


def _taps(maps: Maps, window: Window, axis: int, filler: float) -> list[Maps]:
    """What each tap along one axis of the space reads, at every place of the window."""
    size, stride, padding = (part[axis] for part in window)
    widths = [(padding, padding) if index == axis + 1 else (0, 0) for index in range(maps.ndim)]
    maps = jnp.pad(maps, widths, constant_values=filler)
    return [
        jax.lax.slice_in_dim(maps, tap, maps.shape[axis + 1] - size + tap + 1, stride, axis + 1) for tap in range(size)
    ]


def measure(maps: Maps) -> tuple[Maps, Moments]:
    """The maps as they are, and their moments. Passing them on lets a kernel add their two gradients in one pass."""
    values, space = maps.astype(jnp.promote_types(maps.dtype, jnp.float32)), tuple(range(1, maps.ndim - 1))
    return maps, jnp.stack([values.sum(axis=space), (values**2).sum(axis=space)], axis=1)


def pool(maps: Maps, signs: Float[Array, "channels"], window: Window) -> tuple[Maps, Moments]:
    """Each window's maximum of `maps * signs`, and the moments of `maps`. A tie goes to the first, as in PyTorch."""
    chex.assert_shape(signs, maps.shape[-1:])
    pooled = maps * jax.lax.broadcast_to_rank(signs, maps.ndim).astype(maps.dtype)
    for axis in reversed(range(len(window.size))):  # this has a far quicker gradient than `reduce_window`
        pooled = functools.reduce(lambda a, b: jnp.where(b > a, b, a), _taps(pooled, window, axis, -jnp.inf))
    return pooled, measure(maps)[1]


def normalise(maps: Maps, affine: Affine, relu: bool) -> Maps:
    chex.assert_shape(list(affine), maps.shape[-1:])
    scale, shift = (jax.lax.broadcast_to_rank(part, maps.ndim) for part in affine)
    scaled = maps * scale + shift
    return (jax.nn.relu(scaled) if relu else scaled).astype(maps.dtype)
