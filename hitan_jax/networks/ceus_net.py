"""CEUS-Net: a U-Net of densely connected blocks that marks the nodule, with a cine's frames as its channels."""

from typing import Any

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int8

from hitan_jax.kernels.plain import Affine
from hitan_jax.model.backbone import Arithmetic, NormedConvolution
from hitan_jax.model.layers import Linear

Maps = Float[Array, "batch height width channels"]

FRAMES = 20
STEM = (6, 16, 32, 64)
POOLED_STEM_LAYERS = (2, 3)
STEM_STRIDE = 2 ** len(POOLED_STEM_LAYERS)
LEVELS = 3
STRIDE = STEM_STRIDE * 2**LEVELS
"""The input's height and width are multiples of this."""
BLOCK_LAYERS, GROWTH, GATE_WIDTH = 4, 8, 8


class DenseBlock(nn.Module):
    """Four convolutions that each read all before them. Their outputs are joined, and reweighted per channel."""

    arithmetic: Arithmetic

    @nn.compact
    def __call__(self, maps: Any, affine: Affine, valid: Float[Array, "batch"], pixels: int, train: bool) -> Maps:
        """`maps` are in the operations' layout, and `affine` and a ReLU are still to be applied to them."""
        operations, pieces, affines = self.arithmetic.operations, [maps], [affine]
        for number in range(1, BLOCK_LAYERS + 1):
            seen = _joined(affines)
            layer = NormedConvolution(len(seen.scale), GROWTH, False, self.arithmetic, name=f"conv{number}")
            maps, affine = layer(operations.concatenate(pieces), seen, valid, pixels, train)
            pieces.append(maps)
            affines.append(affine)
        raw = operations.from_layout(operations.concatenate(pieces[1:]), len(valid))
        scale, shift = _joined(affines[1:])
        features = nn.relu(raw * scale[None, None, None] + shift[None, None, None])
        hidden = nn.relu(Linear(GATE_WIDTH, name="squeeze")(features.mean(axis=(1, 2))))
        return features * nn.sigmoid(Linear(len(scale), name="excite")(hidden))[:, None, None]


class CeusNet(nn.Module):
    arithmetic: Arithmetic = Arithmetic()

    @nn.nowrap
    def example_inputs(self) -> dict[str, Any]:
        return {"views": jax.ShapeDtypeStruct((1, STRIDE, STRIDE, FRAMES), jnp.int8)}

    @nn.compact
    def __call__(
        self,
        views: Int8[Array, "batch height width frames"],
        *,
        train: bool = False,
        valid: Bool[Array, "batch"] | None = None,
    ) -> Float[Array, "batch height width"]:
        """Each pixel's logit of being nodule. Views that are not `valid` count in no statistic."""
        chex.assert_shape(views, (None, None, None, FRAMES))
        chex.assert_type(views, jnp.int8)
        batch, height, width, _ = views.shape
        chex.assert_is_divisible(height, STRIDE)
        chex.assert_is_divisible(width, STRIDE)
        counted = (jnp.ones(batch) if valid is None else valid).astype(float)
        operations, precision = self.arithmetic.operations, self.arithmetic.precision

        maps = operations.to_layout(views, len(POOLED_STEM_LAYERS))
        maps, affine = jax.tree.map(lambda values: values.astype(precision), maps), None
        pixels = height * width
        for number, (inputs, outputs) in enumerate(zip((FRAMES, *STEM), STEM, strict=False), start=1):
            layer = NormedConvolution(
                inputs, outputs, number in POOLED_STEM_LAYERS, self.arithmetic, name=f"stem{number}"
            )
            maps, affine = layer(maps, affine, counted, pixels, train)
            pixels //= 4 if layer.pool else 1

        def block(name: str, features: Maps) -> Maps:
            _, rows, columns, channels = features.shape
            unchanged = Affine(jnp.ones(channels), jnp.zeros(channels))  # none is negative
            laid_out = operations.to_layout(features.astype(precision), 0)
            return DenseBlock(self.arithmetic, name=name)(laid_out, unchanged, counted, rows * columns, train)

        assert affine is not None
        skips = [DenseBlock(self.arithmetic, name="down1")(maps, affine, counted, pixels, train)]
        for level in range(2, LEVELS + 1):
            skips.append(block(f"down{level}", _halved(skips[-1])))
        features = block("bottom", _halved(skips[-1]))
        for level in range(LEVELS, 0, -1):
            features = block(f"up{level}", jnp.concatenate([_doubled(features), skips.pop()], axis=-1))
        logits = Linear(1, name="head")(features)[..., 0]
        return jax.image.resize(logits, (batch, height, width), "bilinear")


def _joined(affines: list[Affine]) -> Affine:
    return Affine(*map(jnp.concatenate, zip(*affines, strict=True)))


def _halved(maps: Maps) -> Maps:
    batch, height, width, channels = maps.shape
    return maps.reshape(batch, height // 2, 2, width // 2, 2, channels).mean(axis=(2, 4))


def _doubled(maps: Maps) -> Maps:
    return maps.repeat(2, axis=1).repeat(2, axis=2)
