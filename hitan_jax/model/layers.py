"""The pieces that the whole network shares: PyTorch's initial weights, and dropout by case."""

import dataclasses
import functools
import math
import zlib

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, UInt32

pytorch_uniform = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")
Linear = functools.partial(nn.Dense, kernel_init=pytorch_uniform)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Dropout:
    """Dropout whose pattern for a case depends on that case's seed alone, not on padding or on the device it is on."""

    seeds: UInt32[Array, "batch"] | None = None
    """None turns it off."""
    rate: float = dataclasses.field(default=0.0, metadata={"static": True})

    def __call__(self, values: Float[Array, "batch ..."], module: nn.Module) -> Float[Array, "batch ..."]:
        """Each module gets its own pattern, by its place in the network."""
        if self.seeds is None or self.rate == 0:
            return values
        chex.assert_shape(self.seeds, (len(values),))
        streams = _mix(self.seeds ^ jnp.uint32(zlib.crc32("/".join(module.path).encode())))
        places = jnp.arange(math.prod(values.shape[1:]), dtype=jnp.uint32) * jnp.uint32(0x9E3779B9)
        kept = _mix(streams[:, None] + places[None]) >= jnp.uint32(self.rate * 2**32)
        return jnp.where(kept.reshape(values.shape), values / (1 - self.rate), 0)


def _mix(bits: UInt32[Array, "..."]) -> UInt32[Array, "..."]:
    """MurmurHash3's finaliser. It fuses into its neighbours, where Threefry is a loop of its own on a CPU."""
    bits = (bits ^ (bits >> 16)) * jnp.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * jnp.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)
