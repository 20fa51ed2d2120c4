"""DINOv2-small (Oquab et al., TMLR 2024), a vision transformer, for inference with its publisher's weights."""

from collections.abc import Mapping
from typing import Any

import chex
import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

PATCH, WIDTH, HEADS, DEPTH = 14, 384, 6, 12
TRAINED_GRID = 37
"""The patches along each side of the images for which positions were learned."""
EPSILON = 1e-6

Tokens = Float[Array, "images tokens width"]


class Block(nn.Module):
    """The publisher's LayerScale gains are folded into `output` and `fc2`."""

    @nn.compact
    def __call__(self, tokens: Tokens) -> Tokens:
        images, count, _ = tokens.shape
        mixed = nn.Dense(3 * WIDTH, name="qkv")(nn.LayerNorm(EPSILON, name="norm1")(tokens))
        queries, keys, values = mixed.reshape(images, count, 3, HEADS, -1).transpose(2, 0, 3, 1, 4)
        attention = nn.softmax(queries * (WIDTH // HEADS) ** -0.5 @ keys.swapaxes(2, 3))
        tokens += nn.Dense(WIDTH, name="output")((attention @ values).swapaxes(1, 2).reshape(tokens.shape))
        hidden = nn.Dense(4 * WIDTH, name="fc1")(nn.LayerNorm(EPSILON, name="norm2")(tokens))
        return tokens + nn.Dense(WIDTH, name="fc2")(nn.gelu(hidden, approximate=False))


class DINOv2(nn.Module):
    @nn.compact
    def __call__(self, images: Float[Array, "images height width 3"]) -> Tokens:
        """The class token, then the patches row by row. Pixels beyond the last whole patch are dropped."""
        chex.assert_shape(images, (None, None, None, 3))
        count, rows, columns = len(images), images.shape[1] // PATCH, images.shape[2] // PATCH
        patches = images[:, : rows * PATCH, : columns * PATCH].reshape(count, rows, PATCH, columns, PATCH * 3)
        tokens = nn.Dense(WIDTH, name="patches")(patches.swapaxes(2, 3).reshape(count, rows * columns, -1))
        learned = self.param("positions", nn.initializers.zeros, (TRAINED_GRID, TRAINED_GRID, WIDTH))
        positions = jnp.einsum("ri,ijw,cj->rcw", _bicubic(rows), learned, _bicubic(columns))
        first = self.param("class_token", nn.initializers.zeros, (1, 1, WIDTH))
        tokens = jnp.concatenate([first.repeat(count, axis=0), tokens + positions.reshape(1, -1, WIDTH)], axis=1)
        for number in range(DEPTH):
            tokens = Block(name=f"block{number}")(tokens)
        return nn.LayerNorm(EPSILON, name="norm")(tokens)


def _bicubic(length: int) -> Float[np.ndarray, "length trained"]:
    """PyTorch's bicubic resampling as a matrix. `jax.image.resize` has another cubic, and other borders."""
    centres = (np.arange(length)[:, None] + 0.5) * TRAINED_GRID / length - 0.5
    taps = np.floor(centres).astype(int) + np.arange(-1, 3)
    x, a = abs(centres - taps), -0.75
    weights = np.where(x <= 1, ((a + 2) * x - (a + 3)) * x * x + 1, a * (((x - 5) * x + 8) * x - 4))
    return np.einsum("lt,ltg->lg", weights, np.eye(TRAINED_GRID)[taps.clip(0, TRAINED_GRID - 1)]).astype(np.float32)


def from_publisher(tensors: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """Our variables, from the tensors of `transformers.Dinov2Model`."""

    def norm(name: str) -> dict[str, np.ndarray]:
        return {"scale": tensors[f"{name}.weight"], "bias": tensors[f"{name}.bias"]}

    def dense(*names: str, gain: Any = 1) -> dict[str, np.ndarray]:
        weight, bias = (np.concatenate([tensors[f"{name}.{part}"] for name in names]) for part in ("weight", "bias"))
        return {"kernel": weight.T * gain, "bias": bias * gain}

    def block(layer: str) -> dict[str, Any]:
        return {
            "norm1": norm(f"{layer}.norm1"),
            "qkv": dense(*(f"{layer}.attention.attention.{part}" for part in ("query", "key", "value"))),
            "output": dense(f"{layer}.attention.output.dense", gain=tensors[f"{layer}.layer_scale1.lambda1"]),
            "norm2": norm(f"{layer}.norm2"),
            "fc1": dense(f"{layer}.mlp.fc1"),
            "fc2": dense(f"{layer}.mlp.fc2", gain=tensors[f"{layer}.layer_scale2.lambda1"]),
        }

    positions, projection = tensors["embeddings.position_embeddings"], "embeddings.patch_embeddings.projection"
    params = {
        "patches": {
            "kernel": tensors[f"{projection}.weight"].transpose(2, 3, 1, 0).reshape(-1, WIDTH),
            "bias": tensors[f"{projection}.bias"],
        },
        "positions": positions[0, 1:].reshape(TRAINED_GRID, TRAINED_GRID, WIDTH),
        "class_token": tensors["embeddings.cls_token"] + positions[:, :1],
        **{f"block{number}": block(f"encoder.layer.{number}") for number in range(DEPTH)},
        "norm": norm("layernorm"),
    }
    return {"params": params}
