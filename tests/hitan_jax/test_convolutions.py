"""The general convolution and BatchNorm, in plain JAX and as CPU kernels, against PyTorch in float64."""

import jax
import numpy as np
import pytest

from hitan_jax.kernels.channels_last import operations, plain
from hitan_jax.model.backbone import Arithmetic
from hitan_jax.networks.convolutions import BatchNorm, Window
from tests.hitan_jax.helpers import assert_close

torch = pytest.importorskip("torch")
functional = torch.nn.functional


def channels_first(array):
    return torch.tensor(np.moveaxis(array, -1, 1), dtype=torch.float64, requires_grad=True)


def channels_last(tensor):
    return tensor.detach().movedim(1, -1).numpy()


def with_gradients(function, cotangent, *operands):
    def both(cotangent, *operands):
        result, backward = jax.vjp(function, *operands)
        return result, *backward(cotangent)

    return jax.jit(both)(cotangent, *operands)


def random_convolution(seed):
    random = np.random.default_rng(seed)
    rank = 2 + seed % 2
    size, stride = (tuple(random.choice(choices, rank).tolist()) for choices in ([1, 3, 3, 5], [1, 2, 2, 3]))
    return (random.integers(1, 4), *random.integers(1, 9, rank), random.integers(1, 40)), size, stride, 1 + 7 * seed


CONVOLUTIONS = [
    ((3, 5, 24, 11, 16), (3, 3, 3), (1, 2, 1), 48),  # several blocks of rows and of terms, and partial sums
    ((3, 11, 30, 45, 16), (3, 3, 3), (1, 1, 1), 48),  # Winograd's tiles, in several groups, and cut by the edges
    ((2, 5, 9, 8, 4), (3, 3, 3), (1, 1, 1), 7),  # the same with frames sharing vectors
    ((5, 13, 12, 20), (3, 3), (1, 1), 16),  # and in 2D
    ((4, 7, 7, 176), (3, 3), (1, 1), 272),  # filters in several blocks, and outputs in several tasks
    ((2, 3, 17, 16, 1), (3, 7, 5), (1, 2, 2), 16),
    ((2, 4, 5, 32), (1, 1), (2, 2), 64),  # most pixels meet no tap
    *map(random_convolution, range(3)),
]


@pytest.mark.parametrize(("shape", "size", "stride", "outputs"), CONVOLUTIONS)
def test_a_convolution_and_its_gradients_equal_pytorchs(shape, size, stride, outputs):
    random, window = np.random.default_rng(0), Window(size, stride, tuple(n // 2 for n in size))
    maps, weights = random.standard_normal(shape, "f"), random.standard_normal((*size, shape[-1], outputs), "f")
    their_maps, their_weights = channels_first(maps), channels_first(np.moveaxis(weights, -1, 0))
    convolve = functional.conv2d if len(size) == 2 else functional.conv3d
    result = convolve(their_maps, their_weights, None, stride, window.padding)
    cotangent = random.standard_normal(channels_last(result).shape, "f")
    result.backward(channels_first(cotangent))
    expected = (
        channels_last(result),
        channels_last(their_maps.grad),
        np.moveaxis(channels_last(their_weights.grad), 0, -1),
    )
    for correlate in (operations.correlate, plain.correlate, plain.by_convolution):
        assert_close(with_gradients(lambda x, w, f=correlate: f(x, w, window), cotangent, maps, weights), expected)


@pytest.mark.parametrize("convolution", ["kernels", "plain"])
@pytest.mark.parametrize(
    ("shape", "relu", "pool"),
    [
        ((4, 5, 7, 6, 32), True, Window((2, 2, 2), (2, 2, 2), (0, 0, 0))),
        ((3, 9, 8, 5), True, Window((3, 3), (2, 2), (1, 1))),
        ((3, 3, 9, 9, 20), True, None),
        ((3, 4, 4, 16), False, None),
    ],
)
def test_batch_norm_equals_pytorchs_on_the_valid_cases_alone(convolution, shape, relu, pool):
    random, channels = np.random.default_rng(0), shape[-1]
    maps = random.integers(-3, 6, shape).astype("f")  # many ties
    valid = np.arange(len(maps)) != 1
    maps[1] *= 100
    params = {name: random.standard_normal(channels, "f") for name in ("scale", "bias")}
    statistics = {"mean": np.full(channels, 0.3, "f"), "var": np.full(channels, 2, "f")}

    their_maps = channels_first(maps[valid])
    theirs = {name: torch.tensor(value, dtype=torch.float64) for name, value in (params | statistics).items()}
    gain, bias = theirs["scale"].requires_grad_(), theirs["bias"].requires_grad_()
    result = functional.batch_norm(their_maps, theirs["mean"], theirs["var"], gain, bias, training=True)
    result = result.relu() if relu else result
    if pool:
        result = (functional.max_pool2d if len(shape) == 4 else functional.max_pool3d)(result, *pool)
    cotangent = random.standard_normal(channels_last(result).shape, "f")
    result.backward(channels_first(cotangent))

    def ours(maps, params):
        layer = BatchNorm(Arithmetic(convolution), relu, pool)
        result, changed = layer.apply({"params": params, "batch_stats": statistics}, maps, valid, True, mutable=True)
        return result[valid], changed["batch_stats"]

    unchanged = jax.tree.map(np.zeros_like, statistics)
    (output, running), d_maps, d_params = with_gradients(ours, (cotangent, unchanged), maps, params)
    assert_close((output, d_maps[valid]), (channels_last(result), channels_last(their_maps.grad)))
    assert_close(running, {name: theirs[name].numpy() for name in statistics})
    assert_close(d_params, {name: theirs[name].grad.numpy() for name in params})
    assert not d_maps[1].any()


def test_a_split_batch_has_the_statistics_of_the_whole():
    maps, valid = np.random.default_rng(0).normal(1, 2, (4, 3, 3, 2)).astype("f"), np.array([True, True, True, False])
    weights = BatchNorm(Arithmetic()).init(jax.random.key(0), maps, valid, False)

    def share(maps, valid):
        return BatchNorm(Arithmetic(batch_axis="devices")).apply(weights, maps, valid, True, mutable=True)[0]

    split = jax.jit(jax.vmap(share, axis_name="devices"))(maps.reshape(2, 2, 3, 3, 2), valid.reshape(2, 2))
    mean, variance = (each(maps[valid], axis=(0, 1, 2)) for each in (np.mean, np.var))
    assert_close(split.reshape(maps.shape), (maps - mean) / np.sqrt(variance + 1e-5))
