"""TV-L1 optical flow (Zach, Pock and Bischof, 2007), cheap enough to compute inside a train step.

It is our stand-in for the usual solvers, which run to convergence on full frames: this one takes a fixed number of
iterations on frames of at most 64 pixels.
"""

import functools

import chex
import jax
import jax.numpy as jnp
from jax.scipy.ndimage import map_coordinates
from jaxtyping import Array, Float

LARGEST, SMALLEST, LEVELS = 64, 8, 3
WARPS, ITERATIONS = 3, 10
ATTACHMENT, TIGHTNESS, STEP = 15.0, 0.3, 0.25
"""λ for greys in [0, 1], θ and τ."""

Images = Float[Array, "pairs size size"]
Field = Float[Array, "2 pairs size size"]


def optical_flow(first: Images, second: Images) -> Float[Array, "pairs size size 2"]:
    """How far each pixel of `first` has moved in `second`: down, then to the right, in pixels."""
    pairs, size, _ = first.shape
    chex.assert_shape([first, second], (pairs, size, size))
    halvings = (size >> times for times in range(size.bit_length()))
    sides = [side for side in halvings if min(SMALLEST, size) <= side <= LARGEST][:LEVELS]
    flow = jnp.zeros((2, pairs, sides[-1], sides[-1]), first.dtype)
    for side in reversed(sides):
        flow = _refined(_resized(first, side), _resized(second, side), _rescaled(flow, side))
    return jnp.moveaxis(_rescaled(flow, size), 0, -1)


def _resized(values: Array, side: int) -> Array:
    return jax.image.resize(values, (*values.shape[:-2], side, side), "linear")


def _rescaled(flow: Field, side: int) -> Field:
    return _resized(flow, side) * (side / flow.shape[-1])


def _refined(first: Images, second: Images, flow: Field) -> Field:
    grid = jnp.indices(first.shape[1:], flow.dtype)[:, None]
    sample = jax.vmap(functools.partial(map_coordinates, order=1, mode="nearest"))

    def warp(_: int, state: tuple[Field, Field, Field]) -> tuple[Field, Field, Field]:
        warped = sample(second, list(grid + state[0]))
        slope = jnp.stack(jnp.gradient(warped, axis=(1, 2)))
        mismatch, steepness = warped - first - _dot(slope, state[0]), _dot(slope, slope) + 1e-10

        def iterate(_: int, state: tuple[Field, Field, Field]) -> tuple[Field, Field, Field]:
            flow, down, across = state
            move = jnp.clip((mismatch + _dot(slope, flow)) / steepness, -ATTACHMENT * TIGHTNESS, ATTACHMENT * TIGHTNESS)
            flow = flow - move[None] * slope + TIGHTNESS * (_backward(down, 2) + _backward(across, 3))
            rise, run = (STEP / TIGHTNESS * _forward(flow, axis) for axis in (2, 3))
            length = 1 + jnp.sqrt(rise**2 + run**2)
            return flow, (down + rise) / length, (across + run) / length

        return jax.lax.fori_loop(0, ITERATIONS, iterate, state)

    return jax.lax.fori_loop(0, WARPS, warp, (flow, jnp.zeros_like(flow), jnp.zeros_like(flow)))[0]


def _dot(a: Field, b: Field) -> Images:
    return a[0] * b[0] + a[1] * b[1]


def _forward(values: Field, axis: int) -> Field:
    """Forward differences, and zero at the far border."""
    return jnp.pad(jnp.diff(values, axis=axis), [(0, int(each == axis)) for each in range(values.ndim)])


def _backward(values: Field, axis: int) -> Field:
    """The negative adjoint of `_forward`, for values that are zero at the far border."""
    return jnp.diff(values, axis=axis, prepend=0.0)
