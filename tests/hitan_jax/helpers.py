import jax
import numpy as np

from hitan_jax.model.hitan import HiTAN
from hitan_jax.model.weights import blank_weights
from hitan_jax.settings import Architecture
from hitan_jax.training.feed import Examples

SMALL = HiTAN(Architecture(frames=6, selected_frames=3, width=16), labels=3, groups=2)


def random_weights(model, seed=0):
    """Nothing is left at zero or one, and some gains are negative."""
    random = np.random.default_rng(seed)

    def fill(path, leaf):
        if path[-1].key == "var":
            return random.uniform(0.5, 1.5, leaf.shape).astype("f")
        if path[-1].key == "scale":
            return (random.uniform(0.4, 1, leaf.shape) * random.choice([-1, 1, 1], leaf.shape)).astype("f")
        spread = np.prod(leaf.shape[:-1]) ** -0.5 if path[-1].key == "kernel" else 0.2
        return random.normal(0, spread, leaf.shape).astype("f")

    return jax.tree.map_with_path(fill, blank_weights(model))


def assert_close(actual, expected, tolerance=2e-5):
    """The tolerance is relative to each array's largest value."""
    for (path, got), wanted in zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True):
        limit = tolerance * np.abs(wanted).max()
        np.testing.assert_allclose(got, wanted, rtol=0, atol=limit, err_msg=jax.tree_util.keystr(path))


def assert_identical(actual, expected):
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


def striped_examples(cases=36, seed=0, size=12):
    """Noisy clips whose label is the spacing of their checks."""
    random = np.random.default_rng(seed)
    labels = np.arange(cases) % 3
    rows, columns = np.ogrid[:size, :size]
    checks = np.array([(rows // side + columns // side) % 2 for side in (1, 2, 6)])
    clips = (random.integers(0, 150, (cases, 10, size, size)) + 100 * checks[labels, None]).astype(np.uint8)
    sizes = random.normal(size=(cases, 2))
    return Examples(lambda blocks: (clips[rows] for rows in blocks), clips[0].nbytes, sizes, labels, labels // 2)
