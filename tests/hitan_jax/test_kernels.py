"""The CPU kernels against the plain definition, which is computed in float64."""

import os
import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hitan_jax.kernels import plain
from hitan_jax.kernels.cpu import ffi, plan
from hitan_jax.kernels.cpu import operations as kernels
from tests.hitan_jax.helpers import assert_close, assert_identical


def results_and_gradients(function, arguments, seed):
    @jax.jit
    def run(arguments):
        results, pull_back = jax.vjp(function, *arguments)
        random = np.random.default_rng(seed)
        return results, pull_back(jax.tree.map(lambda r: random.normal(size=r.shape).astype(r.dtype), results))

    return jax.device_get(run(arguments))


def in_float64(function, arguments, seed):
    with jax.enable_x64():
        return results_and_gradients(function, jax.tree.map(np.float64, arguments), seed)


def layer(operations, valid, pool):
    def apply(frames, affine, weights):
        maps = operations.to_layout(frames, pools=1)
        maps, *moments = operations.convolve(maps, affine, weights, valid.astype(frames.dtype), pool)
        return operations.from_layout(maps, len(frames)), moments

    return apply


@pytest.mark.parametrize(
    ("frames", "height", "width", "inputs", "outputs", "pool"),
    [
        (20, 16, 16, 1, 8, False),
        (3, 7, 9, 1, 8, True),
        (17, 13, 11, 8, 8, True),
        (33, 5, 26, 8, 16, False),
        (16, 2, 3, 16, 16, True),
        (1, 1, 1, 16, 32, False),
        (5, 37, 70, 4, 4, True),
        (9, 12, 12, 32, 32, False),
        (5, 16, 10, 8, 8, True),
        (18, 32, 5, 4, 8, False),
        (4, 8, 10, 19, 6, True),
        (3, 8, 7, 6, 1, False),
        (3, 25, 19, 8, 8, True),
    ],
)
def test_convolution_equals_its_definition(frames, height, width, inputs, outputs, pool):
    random = np.random.default_rng(height)
    valid = jnp.asarray(np.arange(frames) % 4 != 2)
    affine = plain.Affine(*random.normal(size=(2, inputs)).astype("f")) if inputs not in (1, 19) else None
    maps = random.normal(size=(frames, height, width, inputs)).astype("f")
    arguments = maps, affine, random.normal(size=(3, 3, inputs, outputs)).astype("f")
    actual = results_and_gradients(layer(kernels, valid, pool), arguments, 0)
    assert_close(actual, in_float64(layer(plain, valid, pool), arguments, 0))


def two_layers(operations, valid):
    def apply(frames, first, affine, second):
        counted = valid.astype(frames.dtype)
        maps, *moments = operations.convolve(operations.arrange(frames), None, first, counted, False)
        maps, *later = operations.convolve(maps, affine, second, counted, True)
        return operations.from_layout(maps, len(frames)), moments, later

    return apply


@pytest.mark.parametrize("shape", [(20, 16, 16), (3, 25, 14), (33, 7, 9), (2, 4, 31)])
def test_the_first_layer_is_computed_inside_the_second(shape):
    random = np.random.default_rng(shape[1])
    valid = jnp.asarray(np.arange(shape[0]) % 4 != 2)
    first, affine, second = (random.normal(size=size).astype("f") for size in [(3, 3, 1, 8), (2, 8), (3, 3, 8, 8)])
    arguments = random.random(shape, "f"), first, plain.Affine(*affine), second
    actual = results_and_gradients(two_layers(kernels, valid), arguments, 0)
    assert_close(actual, in_float64(two_layers(plain, valid), arguments, 0))


def test_long_rows_are_taken_in_spans(monkeypatch):
    monkeypatch.setattr(plan, "SPAN_BYTES", 1)
    test_the_first_layer_is_computed_inside_the_second((3, 9, 19))


def test_a_filter_that_finds_edges_keeps_its_variance_on_smooth_frames():
    rows, columns = np.mgrid[:48, :48] * np.pi / 49 + np.pi / 49
    frames = np.tile(np.sin(rows) ** 2 * np.sin(columns) ** 2, (5, 1, 1)).astype("f")
    laplacian = np.tile(np.array([[0, 1, 0], [1, -4, 1], [0, 1, 0]], "f")[..., None, None], 4)

    def squares(operations):
        return lambda x, w: operations.convolve(operations.arrange(x), None, w, jnp.ones(5, x.dtype), False).squares

    arguments = frames, laplacian
    assert_close(results_and_gradients(squares(kernels), arguments, 0), in_float64(squares(plain), arguments, 0))


@pytest.mark.parametrize(("frames", "height", "width"), [(20, 16, 16), (3, 5, 7), (17, 1, 2), (2, 25, 12), (3, 32, 7)])
def test_pyramid_equals_its_definition_even_on_ties(frames, height, width):
    maps = np.random.default_rng(width).integers(-9, 3, (frames, height, width, 8)).astype("f")
    actual = results_and_gradients(lambda maps: kernels.pyramid(kernels.to_layout(maps, pools=0), frames), (maps,), 0)
    assert_close(actual, in_float64(lambda maps: plain.pyramid(maps, frames), (maps,), 0), 1e-6)


@pytest.mark.parametrize("frames", [2, 16])
def test_the_pyramid_passes_on_rows_that_are_not_numbers(frames):
    maps = np.ones((frames, 16, 8, 4), "f")
    maps[:, 5:7] = np.nan
    actual = jax.jit(lambda maps: kernels.pyramid(kernels.to_layout(maps, pools=0), frames))(maps)
    expected = [maps[:, a:b, c:d].max(axis=(1, 2)) for a, b, c, d in plain.pyramid_bins(16, 8)]
    assert_identical(actual, np.stack(expected, axis=1))


@pytest.mark.parametrize("shape", [(4, 16, 5, 20), (19, 3, 7, 1), (3, 5, 16, 3)])
def test_bytes_pass_through_the_layout_unchanged(shape):
    maps = np.random.default_rng(0).integers(-128, 128, shape, np.int8)
    through = jax.jit(lambda maps: kernels.from_layout(kernels.to_layout(maps, pools=2), len(maps)))
    assert_identical(through(maps), maps.astype("f"))


def test_few_frames_are_cut_into_strips():
    def lanes(*shape):
        return jax.eval_shape(kernels.arrange, np.zeros(shape, "f")).shape[-2:]

    assert lanes(3, 64, 64) == lanes(3, 100, 100) == (kernels.LANES // 4, 4)
    assert lanes(200, 64, 64) == (kernels.LANES, 1)


def test_results_do_not_depend_on_the_threads_or_on_other_callers(monkeypatch):
    random = np.random.default_rng(0)
    maps, affine = random.random((70, 24, 24, 8), "f"), plain.Affine(*random.random((2, 8), "f"))
    arguments = maps, affine, random.random((3, 3, 8, 8), "f")

    def run(_):
        return results_and_gradients(layer(kernels, jnp.ones(70), True), arguments, 0)

    monkeypatch.setattr(ffi, "_WORKERS", 1)
    alone = run(0)
    monkeypatch.setattr(ffi, "_WORKERS", 7)
    with ThreadPoolExecutor(3) as callers:
        for shared in callers.map(run, range(3)):
            assert_identical(shared, alone)


@pytest.mark.skipif(platform.machine() != "x86_64" or kernels.LANES < 16, reason="needs AVX-512 to step down from")
@pytest.mark.parametrize(
    ("processor", "features", "lanes"), [("haswell", "+avx,+avx2,+fma", 8), ("x86-64", "+sse2", 4)]
)
def test_narrower_processors(processor, features, lanes):
    program = f"""
from tests.hitan_jax.test_kernels import *
assert kernels.LANES == {lanes}
test_convolution_equals_its_definition(17, 13, 22, 8, 8, True)
test_convolution_equals_its_definition(3, 16, 9, 8, 8, True)
test_the_first_layer_is_computed_inside_the_second((3, 25, 14))
test_pyramid_equals_its_definition_even_on_ties(9, 5, 7)
test_bytes_pass_through_the_layout_unchanged((4, 16, 5, 3))
"""
    environment = os.environ | {"NUMBA_CPU_NAME": processor, "NUMBA_CPU_FEATURES": features}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)
