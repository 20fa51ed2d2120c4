"""The CPU kernels as differentiable JAX operations, with the interface of `plain`."""

import functools
import math
from collections.abc import Sequence

import chex
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from hitan_jax.kernels.channels_last import plain, plans, tiled
from hitan_jax.kernels.channels_last.padding import pad_clip
from hitan_jax.kernels.channels_last.plain import Maps, Moments, Window
from hitan_jax.kernels.channels_last.plans import whole_vectors
from hitan_jax.kernels.channels_last.pooling import pool_backward, pool_forward
from hitan_jax.kernels.channels_last.product import SCRATCH_VECTORS, strided_product
from hitan_jax.kernels.channels_last.sums import add_sums_gradient, channel_sums
from hitan_jax.kernels.cpu.compiler import LANES
from hitan_jax.kernels.cpu.ffi import launch
from hitan_jax.kernels.plain import Affine

_VALUES_PER_TASK = 2**18
_FEW_CHANNELS = 4
"""Maps with fewer are a network's input."""


def _padded(maps: Maps, widths: Sequence[tuple[int, int]]) -> Maps:
    batch, *space, channels = maps.shape
    if channels >= _FEW_CHANNELS:
        return jnp.pad(maps, [(0, 0), *widths, (0, 0)])
    # XLA would fuse the sampling of frames into its own padding, and then find their indices anew for every pixel.
    padded = [length + sum(pair) for length, pair in zip(space, widths, strict=True)]
    lists = [1, *space], [1, *padded], [0, *(before for before, _ in widths)]
    options = [value for *_, frames, rows, columns in lists for value in (frames, rows, columns * channels)]
    return launch(pad_clip, options, [maps], [(batch, *padded, channels)], tasks=batch)[0]


def _multiply(tasks: list[list[int]], left: Array, right: Array, shape: tuple[int, ...]) -> Array:
    options = [value for task in tasks for value in task]
    work = {"tasks": len(tasks), "scratch_vectors": SCRATCH_VECTORS}
    return launch(strided_product, options, (left, right), [shape], **work)[0]


def _correlate_forward(maps: Maps, weights: Array, window: Window) -> tuple[Maps, tuple[Maps, Array]]:
    chex.assert_shape(weights, (*window.size, maps.shape[-1], None))
    padded, filters = _padded(maps, [(pad, pad) for pad in window.padding]), whole_vectors(weights)
    shape = len(maps), *window.places(maps.shape[1:-1]), filters.shape[-1]
    result = _multiply(plans.forward(padded.shape, shape, window), padded, filters, shape)
    return result[..., : weights.shape[-1]], (padded, weights)


def _correlate_backward(window: Window, saved: tuple[Maps, Array], gradient: Maps) -> tuple[Maps, Array]:
    padded, weights = saved
    wide = whole_vectors(gradient)
    tasks, parts = plans.weight_gradient(padded.shape, wide.shape, window)
    d_weights = _multiply(tasks, padded, wide, (parts, *weights.shape[:-1], wide.shape[-1]))

    filters = whole_vectors(whole_vectors(weights), axis=-2)
    space = (length - 2 * pad for length, pad in zip(padded.shape[1:-1], window.padding, strict=True))
    shape = len(padded), *space, filters.shape[-2]
    gradient = _padded(wide, plans.gradient_padding(shape, wide.shape, window))
    d_maps = _multiply(plans.input_gradient(shape, gradient.shape, window), gradient, filters, shape)
    return d_maps[..., : padded.shape[-1]], functools.reduce(jnp.add, d_weights)[..., : weights.shape[-1]]


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _correlate(maps: Maps, weights: Array, window: Window) -> Maps:
    return _correlate_forward(maps, weights, window)[0]


_correlate.defvjp(_correlate_forward, _correlate_backward)


def correlate(maps: Maps, weights: Float[Array, "*size inputs outputs"], window: Window) -> Maps:
    if not tiled.suits(maps.shape, weights.shape, window):
        return _correlate(maps, weights, window)
    clips, filters = maps.reshape(len(maps), -1, *maps.shape[-3:]), weights.reshape(-1, *weights.shape[-4:])
    return tiled.correlate(clips, filters).reshape(*maps.shape[:-1], -1)


def _parts(maps: Maps) -> tuple[list[int], int]:
    """The options of the kernels in `sums`, and their tasks."""
    batch, *space, channels = maps.shape
    parts = max(1, maps.size // batch // _VALUES_PER_TASK)
    return [math.prod(space), channels // LANES, parts], batch * parts


def _sums(x: Maps, y: Maps, affine: Affine | None = None, relu: bool = False) -> tuple[Moments, Maps]:
    """Each case's Σ y and Σ x·y, and with `affine`, y times its scale. With `relu`, y is 0 where x is cut off."""
    channels = x.shape[-1]
    gate = jnp.stack([*(affine or jnp.zeros((2, channels))), jnp.full(channels, 0 if relu else -jnp.inf, x.dtype)])
    inputs = [whole_vectors(values) for values in (x, y, gate)]
    (options, tasks), wide = _parts(inputs[0]), inputs[0].shape
    shapes = (len(x), tasks // len(x), 2, wide[-1]), wide if affine else (0,)
    sums, scaled = launch(channel_sums, [*options, affine is not None], inputs, shapes, tasks=tasks)
    return sums.sum(axis=1)[..., :channels], scaled[..., :channels]


def _measure(maps: Maps) -> tuple[Maps, Moments]:
    return maps, _sums(maps, maps)[0]


def _measure_backward(maps: Maps, gradients: tuple[Maps, Moments]) -> tuple[Maps]:
    inputs = [whole_vectors(values) for values in (maps, *gradients)]
    options, tasks = _parts(inputs[0])
    return (launch(add_sums_gradient, options, inputs, [inputs[0].shape], tasks=tasks)[0][..., : maps.shape[-1]],)


measure = jax.custom_vjp(_measure)
measure.defvjp(lambda maps: (_measure(maps), maps), _measure_backward)


def _pool_options(shape: tuple[int, ...], window: Window) -> tuple[list[int], int]:
    """The kernels' options, and the slabs in a case."""
    axes = [(1, 1, 1, 0, 1), *zip(shape[1:-1], *window, window.places(shape[1:-1]), strict=True)][-3:]
    return [*(value for axis in axes for value in axis), shape[-1] // LANES], -(-axes[0][0] // axes[0][1])


def _pool_forward(maps: Maps, signs: Array, window: Window) -> tuple[tuple[Maps, Moments], tuple[Array, ...]]:
    (options, slabs), batch, channels = _pool_options(maps.shape, window), len(maps), len(signs)
    shapes = [(batch, *window.places(maps.shape[1:-1]), channels)] * 2 + [(batch, slabs, 2, channels)]
    pooled, winners, sums = launch(pool_forward, options, (maps, signs), shapes, tasks=batch * slabs)
    return (pooled, sums.sum(axis=1)), (maps, signs, winners)


def _pool_backward(window: Window, saved: tuple[Array, ...], gradients: tuple[Maps, Moments]) -> tuple[Maps, None]:
    shape = saved[0].shape
    options, slabs = _pool_options(shape, window)
    return launch(pool_backward, options, (*saved, *gradients), [shape], tasks=shape[0] * slabs)[0], None


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _pool(maps: Maps, signs: Array, window: Window) -> tuple[Maps, Moments]:
    return _pool_forward(maps, signs, window)[0]


_pool.defvjp(_pool_forward, _pool_backward)


def pool(maps: Maps, signs: Float[Array, "channels"], window: Window) -> tuple[Maps, Moments]:
    """Along time, the windows must lie side by side."""
    chex.assert_shape(signs, maps.shape[-1:])
    chex.assert_equal((window.stride[:-2], any(window.padding[:-2])), (window.size[:-2], False))
    pooled, sums = _pool(whole_vectors(maps), whole_vectors(signs), window)
    return pooled[..., : len(signs)], sums[..., : len(signs)]


def _normalise_backward(relu: bool, saved: tuple[Maps, Affine], gradient: Maps) -> tuple[Maps, Affine]:
    maps, affine = saved
    sums, d_maps = _sums(maps, gradient, affine, relu)
    d_shift, d_scale = sums.sum(axis=0)
    return d_maps, Affine(d_scale, d_shift)


normalise = jax.custom_vjp(plain.normalise, nondiff_argnums=(2,))
normalise.defvjp(lambda maps, affine, relu: (plain.normalise(maps, affine, relu), (maps, affine)), _normalise_backward)
