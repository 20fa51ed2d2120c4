"""How this package's loops are compiled."""

from collections.abc import Callable
from typing import Any

import numba

from hitan_common.numba_cache import enable_verified_cache


def compiled(*, reorder: bool = False) -> Callable[[Callable[..., Any]], Any]:
    """Compiles at the first call, and keeps the result on disk. `reorder` lets sums use the processor's vectors."""

    def compile_(function: Callable[..., Any]) -> Any:
        liberties = {"reassoc", "contract", "arcp", "nsz"} if reorder else False
        kernel = numba.njit(function, nogil=True, error_model="numpy", fastmath=liberties)
        enable_verified_cache(kernel)
        return kernel

    return compile_
