"""Winograd's F(4, 3) along a row: four outputs of a three-tap filter from six products instead of twelve.

With d six inputs and g the taps, the outputs are Aᵀ[(G g) ∘ (Bᵀ d)] (Lavin and Gray, CVPR 2016). The backward pass uses
the same three matrices transposed. A tile is four pixels; a transformed row is `[point, channel, tile]` of vectors.
"""

import numpy as np

from hitan_jax.kernels.cpu.compiler import inlined
from hitan_jax.kernels.cpu.vectors import Pointer, Vector, load, store

POINTS, TILE = 6, 4

G = np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]], np.float32) / 24


@inlined
def spread_inputs(d0: Vector, d1: Vector, d2: Vector, d3: Vector, d4: Vector, d5: Vector) -> tuple[Vector, ...]:
    """Bᵀ d."""
    even, odd = d4 - 4 * d2, d3 - 4 * d1
    near, far = d4 - d2, d3 - d1
    return near + 4 * (d0 - d2), even + odd, even - odd, near + 2 * far, near - 2 * far, (d5 - d3) - 4 * far


@inlined
def gather_outputs(m: tuple[Vector, ...]) -> tuple[Vector, ...]:
    """Aᵀ m."""
    sum1, difference1, sum2, difference2 = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    return m[0] + sum1 + sum2, difference1 + 2 * difference2, sum1 + 4 * sum2, difference1 + m[5] + 8 * difference2


@inlined
def spread_outputs(g0: Vector, g1: Vector, g2: Vector, g3: Vector) -> tuple[Vector, ...]:
    """A g."""
    even1, odd1, even2, odd2 = g0 + g2, g1 + g3, g0 + 4 * g2, g1 + 4 * g3
    return g0, even1 + odd1, even1 - odd1, even2 + 2 * odd2, even2 - 2 * odd2, g3


@inlined
def gather_inputs(m: tuple[Vector, ...], previous_last: Vector, next_first: Vector) -> tuple[Vector, ...]:
    """B m for a tile's own four pixels. Tiles overlap, so its neighbours each add one of their points."""
    sum1, difference1, sum2, difference2 = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    return (
        previous_last + 4 * (m[5] - difference1) - 2 * difference2,
        -4 * sum1 - sum2 - 5 * m[0],
        difference1 + 2 * difference2 - 5 * m[5],
        m[0] + sum1 + sum2 + 4 * next_first,
    )


@inlined
def load_points(row: Pointer, tile: int, plane: int) -> tuple[Vector, ...]:
    return (
        load(row, tile),
        load(row, tile + plane),
        load(row, tile + 2 * plane),
        load(row, tile + 3 * plane),
        load(row, tile + 4 * plane),
        load(row, tile + 5 * plane),
    )


@inlined
def store_points(row: Pointer, tile: int, plane: int, points: tuple[Vector, ...]) -> None:
    for point in range(POINTS):
        store(row, tile + point * plane, points[point])
