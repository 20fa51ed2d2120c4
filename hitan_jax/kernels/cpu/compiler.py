"""How the kernels are compiled, cached and fitted to the processor."""

import functools
import hashlib
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from llvmlite import binding
from numba.core.ccallback import CFunc

from hitan_common.numba_cache import enable_verified_cache

_FEATURES = numba.config.CPU_FEATURES
if _FEATURES is None:
    _FEATURES = binding.get_host_cpu_features().flatten()

LANES = 16 if "+avx512f" in _FEATURES else 8 if "+avx" in _FEATURES else 4
"""The float32 values in one vector register. Each lane holds another frame."""
REGISTERS = 32 if "+avx512f" in _FEATURES or "+neon" in _FEATURES else 16

# Without reference counts and division checks, nothing in a kernel allocates, raises or needs the interpreter.
_OPTIONS = {"_nrt": False, "error_model": "numpy"}

inlined: Callable[[Any], Any] = numba.njit(forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)
routine: Callable[[Any], Any] = numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)


@functools.cache
def _sources(folder: Path) -> str:
    """A digest of the code that a kernel in `folder` can call."""
    paths = sorted({*Path(__file__).parent.glob("*.py"), *folder.glob("*.py")})
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths if path.name != "operations.py")).hexdigest()


def native(function: Any, signature: Any) -> Any:
    """Compiles `function` to a C function, or loads it from Numba's cache."""
    # Numba notices edits to a function's own file only, so the name under which it is cached covers the others.
    function.__qualname__ = f"{function.__name__}_{_sources(Path(inspect.getfile(function)).parent)[:12]}"
    callback = CFunc(function, (signature.args, signature.return_type), locals={}, options=dict(_OPTIONS))
    enable_verified_cache(callback)
    callback.compile()
    return callback
