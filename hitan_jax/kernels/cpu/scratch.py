"""Scratch memory that stays with its core from one kernel to the next, and so stays in that core's cache.

XLA's own would move with every call, to lines that the other cores wrote last.
"""

import ctypes
import sys

from llvmlite import binding

from hitan_jax.kernels.cpu.compiler import inlined
from hitan_jax.kernels.cpu.native import call, exchange, symbol, words

WORD, CACHE_LINE = 8, 64
DESKS, DESK_WORDS = 1024, 16
TAKEN, ADDRESS, CAPACITY = range(3)
LINUX = sys.platform == "linux"

_desks = (ctypes.c_int64 * (DESKS * DESK_WORDS))()
binding.add_symbol("hitan_desks", ctypes.addressof(_desks))


@inlined
def own_core() -> int:
    return call(symbol("sched_getcpu"), (WORD + 0,)) & 0xFFFF if LINUX else 0


@inlined
def borrow(core: int, size: int) -> tuple[int, int]:
    """The first free desk from this core's on, and the address of `size` bytes on it."""
    while True:
        desk = symbol("hitan_desks") + WORD * DESK_WORDS * (core % DESKS)
        if not exchange(desk + WORD * TAKEN, 1):
            break
        core += 1
    fields = words(desk)
    if fields[CAPACITY] < size:
        call(symbol("free"), (fields[ADDRESS],))
        fields[ADDRESS], fields[CAPACITY] = call(symbol("malloc"), (size + CACHE_LINE,)), size
    return desk, -(-fields[ADDRESS] // CACHE_LINE) * CACHE_LINE


@inlined
def give_back(desk: int) -> None:
    exchange(desk + WORD * TAKEN, 0)
