import os
import stat
import subprocess
import sys

import numpy as np
import pytest

from hitan_jax.runtime import choose_arithmetic, jit_for_training, jit_untuned
from hitan_jax.settings import Execution

PROGRAM = """
import jax, numpy as np
from hitan_jax.kernels.cpu import operations
from hitan_jax.runtime import use_compilation_cache
use_compilation_cache()
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.monitoring.register_event_listener(lambda event, **_: "cache_hits" in event and print("hit"))
print(np.sum(np.asarray(jax.jit(operations.arrange)(np.ones((3, 2, 2), "f")).values)))
"""


def run(cache):
    environment = {name: value for name, value in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
    environment["XDG_CACHE_HOME"] = str(cache)
    return subprocess.run([sys.executable, "-c", PROGRAM], env=environment, capture_output=True, text=True)


def test_a_second_start_loads_its_kernel_program_from_a_private_cache(tmp_path):
    assert [run(tmp_path).stdout.split() for _ in range(2)] == [["12.0"], ["hit", "12.0"]]
    assert stat.S_IMODE((tmp_path / "hitan-jax").stat().st_mode) == 0o700
    (tmp_path / "hitan-jax").chmod(0o777)
    assert "others can write to it" in run(tmp_path).stderr


def test_the_kernels_are_the_default_unless_turned_off(monkeypatch):
    assert choose_arithmetic(Execution()).convolution == "kernels"
    assert choose_arithmetic(Execution(precision="bfloat16")).convolution == "plain"
    monkeypatch.setenv("HITAN_NO_KERNELS", "1")
    assert choose_arithmetic(Execution()).convolution == "plain"


@pytest.mark.parametrize("jit", [jit_for_training, jit_untuned])
def test_this_xla_knows_the_gpu_options(monkeypatch, jit):
    """Every back end refuses an option or a value that it does not know."""
    monkeypatch.setattr("hitan_jax.runtime.on_cpu", lambda: False)
    assert choose_arithmetic(Execution()).convolution == "packed"
    assert jit(lambda value: value + 1)(np.float32(1)) == 2
