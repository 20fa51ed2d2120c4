"""The machine around the compiled programs: devices, other processes, and the compilation cache."""

import contextlib
import functools
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from hitan_jax.errors import HitanError
from hitan_jax.model.backbone import Arithmetic
from hitan_jax.settings import Execution

_TRAINING_ON_A_GPU = {
    # A whole step is one CUDA graph. XLA would otherwise end a graph at each convolution.
    "xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONVOLUTION",
    "xla_gpu_graph_min_graph_size": 1,
    # Inside a graph, a trace cannot tell which operation a kernel belongs to.
    "xla_enable_command_buffers_during_profiling": False,
}


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def jit_for_training(function: Callable[..., Any]) -> Any:
    if on_cpu():
        return jax.jit(function)
    _initialize_cudnn()
    return jax.jit(function, compiler_options=_TRAINING_ON_A_GPU)


@functools.cache
def _initialize_cudnn() -> None:
    """Runs one convolution. A cached program would otherwise start cuDNN while its CUDA graph is captured, and fail."""
    convolve = functools.partial(jax.lax.conv, window_strides=(1, 1), padding="SAME")
    jit_untuned(convolve)(np.ones((1, 8, 8, 8), np.float32), np.ones((8, 8, 3, 3), np.float32)).block_until_ready()


def jit_untuned(function: Callable[..., Any]) -> Any:
    """For a program that runs for less time than XLA would spend on timing a GPU's kernels for it."""
    return jax.jit(function, compiler_options=None if on_cpu() else {"xla_gpu_autotune_level": 0})


def choose_arithmetic(execution: Execution) -> Arithmetic:
    """Settles the `auto` in `--precision` and `--convolution`."""
    precision, convolution = execution.precision, execution.convolution
    if convolution == "kernels" and not on_cpu():
        raise HitanError("--convolution kernels runs on CPUs only. Leave it out, or set JAX_PLATFORMS=cpu.")
    if precision == "auto":
        precision = "float32" if on_cpu() else "bfloat16"
    if convolution == "auto":
        quickest = on_cpu() and precision == "float32" and not os.environ.get("HITAN_NO_KERNELS")
        convolution = "kernels" if quickest else "plain" if on_cpu() else "packed"
    return Arithmetic(convolution, precision)


def exact_float32(wanted: bool = True) -> contextlib.AbstractContextManager[Any]:
    """On a GPU, float32 products otherwise use TensorFloat-32, which keeps three digits."""
    return jax.default_matmul_precision("highest") if wanted else contextlib.nullcontext()


def use_compilation_cache() -> None:
    """Keeps compiled programs between runs, in a folder that only this user can write to: they are code."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hitan-jax"
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError:  # a read-only home costs only time
            return
        if os.name == "posix" and (folder.stat().st_uid != os.getuid() or folder.stat().st_mode & 0o022):
            raise HitanError(f"{folder} holds compiled code, and others can write to it. Remove it.")
        jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    # An entry that a kill or a full disk cut short fails to decompress, and is compiled again.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")


class Runtime:
    """This process's place in the job. Create it before any other use of JAX."""

    def __init__(self, execution: Execution) -> None:
        if (execution.distributed or execution.coordinator) and not jax.distributed.is_initialized():
            try:
                jax.distributed.initialize(execution.coordinator, execution.processes, execution.process)
            except (ValueError, RuntimeError) as error:
                raise HitanError(f"Could not join the other processes (see --coordinator): {error}") from error
        use_compilation_cache()
        self.is_writer = is_writer()
        devices = jax.devices()
        kind = "CPU" if on_cpu() else devices[0].device_kind
        self.description = kind if len(devices) == 1 else f"{len(devices)} × {kind}"
        if jax.process_count() > 1:
            self.description += f" in {jax.process_count()} processes"

    def synchronise(self) -> None:
        if jax.process_count() > 1:
            multihost_utils.sync_global_devices("hitan")


def is_writer() -> bool:
    """Only the first process reads and writes files."""
    return jax.process_index() == 0


def from_writer(tree: Any) -> Any:
    """The first process's arrays. The others pass arrays of the same shapes."""
    return multihost_utils.broadcast_one_to_all(tree) if jax.process_count() > 1 else tree
