"""The GPU's formulation against the plain definition, which is computed in float64. Both run on any device."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hitan_jax.kernels import packed, plain
from hitan_jax.runtime import exact_float32
from tests.hitan_jax.helpers import assert_close
from tests.hitan_jax.test_kernels import in_float64, layer, results_and_gradients


@pytest.mark.parametrize(
    ("height", "width", "inputs", "outputs", "pool"),
    [(5, 16, 1, 8, False), (7, 24, 8, 8, True), (4, 6, 3, 16, True), (5, 7, 8, 5, True), (1, 6, 20, 3, False)],
)
def test_convolution_equals_its_definition_even_on_ties(height, width, inputs, outputs, pool):
    random = np.random.default_rng(width)

    def whole(*shape):  # so that sums are exact, and a pooling window often holds its maximum twice
        return random.integers(-1, 2, shape).astype("f")

    affine = plain.Affine(whole(inputs) + 2, whole(inputs)) if inputs > 1 else None
    arguments = whole(3, height, width, inputs), affine, whole(3, 3, inputs, outputs)
    valid = jnp.array([True, False, True])
    with exact_float32():
        actual = results_and_gradients(layer(packed, valid, pool), arguments, 0)
    assert_close(actual, in_float64(layer(plain, valid, pool), arguments, 0))


@pytest.mark.parametrize(("height", "width", "channels"), [(16, 16, 32), (4, 32, 8), (5, 8, 32)])
def test_pyramid_equals_its_definition_even_on_ties(height, width, channels):
    maps = np.random.default_rng(width).integers(-9, 3, (2, height, width, channels)).astype("f")
    actual = results_and_gradients(lambda maps: packed.pyramid(maps, 2), (maps,), 0)
    assert_close(actual, in_float64(lambda maps: plain.pyramid(maps, 2), (maps,), 0), 1e-6)
    np.testing.assert_array_equal(jax.jit(packed.pyramid, static_argnums=1)(maps, 2), actual[0])
