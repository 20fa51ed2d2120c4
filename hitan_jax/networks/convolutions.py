"""A convolution and a BatchNorm for 2D and 3D networks, with PyTorch's conventions and channels last."""

import importlib
import math
from types import ModuleType

import chex
import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Bool

from hitan_jax.kernels.channels_last import plain
from hitan_jax.kernels.channels_last.plain import Maps, Window
from hitan_jax.kernels.plain import Affine
from hitan_jax.model.backbone import Arithmetic
from hitan_jax.model.batch_norm import Sums, batch_norm
from hitan_jax.model.layers import pytorch_uniform

__all__ = ["BatchNorm", "Convolution", "Maps", "Window", "halving"]


def _operations(arithmetic: Arithmetic) -> ModuleType:
    if arithmetic.convolution != "kernels":
        return plain
    return importlib.import_module("hitan_jax.kernels.channels_last.operations")  # a GPU machine never loads Numba


def halving(maps: Maps) -> Window:
    """The pooling that halves every axis of the space, but for those that are down to one."""
    size = tuple(min(2, length) for length in maps.shape[1:-1])
    return Window(size, size, (0,) * len(size))


class Convolution(nn.Module):
    """PyTorch's Conv2d or Conv3d without a bias, padded by half the filter's size, in `arithmetic.precision`."""

    outputs: int
    size: tuple[int, ...]
    arithmetic: Arithmetic
    stride: int | tuple[int, ...] = 1
    kernel_init: nn.initializers.Initializer = pytorch_uniform

    @nn.compact
    def __call__(self, maps: Maps) -> Maps:
        chex.assert_rank(maps, len(self.size) + 2)
        kernel = self.param("kernel", self.kernel_init, (*self.size, maps.shape[-1], self.outputs))
        stride = (self.stride,) * len(self.size) if isinstance(self.stride, int) else self.stride
        window, precision = Window(self.size, stride, tuple(n // 2 for n in self.size)), self.arithmetic.precision
        return _operations(self.arithmetic).correlate(maps.astype(precision), kernel.astype(precision), window)


class BatchNorm(nn.Module):
    """PyTorch's BatchNorm, then optionally ReLU and max-pooling, which cost far less here than on their own."""

    arithmetic: Arithmetic
    relu: bool = False
    pool: Window | None = None
    scale_init: nn.initializers.Initializer = nn.initializers.ones

    @nn.compact
    def __call__(self, maps: Maps, valid: Bool[Array, "batch"], train: bool) -> Maps:
        """Cases that are not `valid` count in no statistic."""
        chex.assert_shape(maps, (len(valid), ...))
        gain = self.param("scale", self.scale_init, maps.shape[-1:])
        count = valid.sum(dtype=gain.dtype) * math.prod(maps.shape[1:-1])
        operations, signs = _operations(self.arithmetic), jnp.ones_like(gain)
        if self.pool is None:
            maps, moments = operations.measure(maps)
        else:
            # But for the sign of its gain, BatchNorm keeps the order of values, so pooling can come first.
            signs = jnp.where(gain < 0, -signs, signs)
            maps, moments = operations.pool(maps, signs, self.pool)

        total, squares = jnp.where(valid[:, None, None], moments, 0).sum(axis=0)
        sums = Sums(total, squares, count) if train else None
        scale, shift = batch_norm(self, gain, sums, self.arithmetic.batch_axis)
        return operations.normalise(maps, Affine(signs * scale, shift), self.relu)
