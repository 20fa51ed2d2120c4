"""The GRU of Eq. 9-12, which steps over the two levels of the diagnosis."""

import functools

import chex
import flax.linen as nn
from jaxtyping import Array, Float

from hitan_jax.model.layers import Linear

State = Float[Array, "batch width"]


class GRU(nn.Module):
    """Unlike stock cells, the reset gate acts before the matrix, and the output is the candidate state."""

    biases: bool

    @nn.compact
    def __call__(self, x: State, h: State) -> tuple[State, State]:
        """Returns the output o and the new state h."""
        chex.assert_rank(x, 2)
        chex.assert_equal_shape([x, h])
        matrix = functools.partial(Linear, x.shape[-1], use_bias=self.biases)
        update = nn.sigmoid(matrix(name="Wz")(x) + matrix(name="Uz")(h))
        reset = nn.sigmoid(matrix(name="Wr")(x) + matrix(name="Ur")(h))
        output = nn.tanh(matrix(name="Wo")(x) + matrix(name="Uo")(reset * h))
        return output, (1 - update) * h + update * output
