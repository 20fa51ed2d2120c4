import atexit
import os
import tempfile
from pathlib import Path

import pytest

# Read by JAX as it starts, here and in every command that a test launches.
os.environ["JAX_NUMPY_RANK_PROMOTION"] = "raise"
# Tiny programs run for far less time than LLVM would spend on optimising them. XLA's own passes all stay, and
# test_learning.py compiles as users do.
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"

# One fresh compilation cache for all workers and commands, away from the user's own.
if "PYTEST_XDIST_WORKER" not in os.environ:
    _compiled = tempfile.TemporaryDirectory()
    atexit.register(_compiled.cleanup)
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", _compiled.name)

# Long files come first, so that the workers end together. The first begins by simulating cines, which leaves the
# second to compile the CPU kernels for both.
ORDER = (
    "tests/experiments/test_learning.py",
    "tests/experiments/test_resume.py",
    "tests/experiments/",
    "tests/test_",
    "tests/hitan_jax/",
    "",
)


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: [item.nodeid.startswith(start) for start in ORDER].index(True))


@pytest.fixture(scope="session")
def real_data():
    if "HITAN_REAL_DATA" not in os.environ:
        pytest.skip("HITAN_REAL_DATA is not set")
    return Path(os.environ["HITAN_REAL_DATA"])
