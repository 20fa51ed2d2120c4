"""Calls Numba kernels from compiled JAX programs, on XLA's own threads.

A host callback would keep a program out of JAX's compilation cache, so this speaks XLA's binary interface instead.
The offsets below are in 8-byte words, and follow `xla/ffi/api/c_api.h` under `jax.ffi.include_dir()`.

A kernel is `kernel(buffers, task, scratch)`. `buffers` lists the addresses of the integer options, the inputs and the
outputs. Tasks write to disjoint places, and their number depends on shapes alone, so the threads never change a result.
"""

import ctypes
import functools
import os
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from llvmlite import binding
from numba import types

from hitan_jax.kernels.cpu.compiler import LANES, inlined, native, routine
from hitan_jax.kernels.cpu.native import call, fetch_add, integers, symbol, words
from hitan_jax.kernels.cpu.scratch import LINUX, WORD, borrow, give_back, own_core

Kernel = Callable[[Any, int, int], None]

# XLA_FFI_CallFrame, XLA_FFI_Buffer, XLA_FFI_Api and XLA_FFI_Metadata
SIZE, EXTENSION, API, CONTEXT, INPUT_COUNT, INPUTS, OUTPUT_COUNT, OUTPUTS, FUTURE = 0, 1, 2, 3, 7, 9, 12, 14, 21
DATA, RANK, DIMENSIONS = 3, 4, 5
API_VERSION, ERROR_CREATE, ERROR_DESTROY, SCHEDULE, FUTURE_CREATE, FUTURE_SET = 4, 6, 8, 17, 19, 20
METADATA_EXTENSION, METADATA, METADATA_VERSION, METADATA_TRAITS = 1, 3, 3, 4
FAILED_PRECONDITION = 9
# Our own: the start of the options, and the job that threads share.
SLOT, TASKS, WORKERS, SCRATCH_BYTES, HEADER = range(5)
DONE, USERS, TOTAL, TEAM, KERNEL, JOB_API, JOB_FUTURE, SCRATCH, BUFFERS = range(9)
MOST_BUFFERS, REQUEST_WORDS = 24, 5
REQUEST = BUFFERS + MOST_BUFFERS
SHARES, SHARE_WORDS, CLAIMED, STARTED = REQUEST + REQUEST_WORDS, 8, 0, 1
HUGE_PAGE, MADV_HUGEPAGE = 2**21, 14

_SLOTS = 4096
_kernel_addresses = (ctypes.c_int64 * _SLOTS)()
_MISMATCH = ctypes.create_string_buffer(b"this JAX's binary interface is new to hitan-jax: set HITAN_NO_KERNELS=1")
_WORKERS = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@inlined
def _ask(api: int, function: int, request: int, fields: tuple[int, ...]) -> int:
    """Calls one of XLA's functions. Each takes a struct of its size, an extension and `fields`."""
    struct = words(request)
    struct[SIZE], struct[EXTENSION] = WORD * (2 + len(fields)), 0
    for index in range(len(fields)):
        struct[2 + index] = fields[index]
    return call(words(api)[function], (request,))


@inlined
def _ask_for_huge_pages(buffer: Any) -> None:
    """XLA maps its scratch memory afresh for each program run. In 4 kB pages, touching it costs as much as a step."""
    size = 4
    for axis in range(buffer[RANK]):
        size *= words(buffer[DIMENSIONS])[axis]
    if size >= HUGE_PAGE:  # rounded outwards, which covers the smaller buffers in between too
        start, end = buffer[DATA] // HUGE_PAGE, (buffer[DATA] + size) // HUGE_PAGE + 1
        call(symbol("madvise"), (start * HUGE_PAGE, (end - start) * HUGE_PAGE, MADV_HUGEPAGE + 0))


@inlined
def _share(job: int, worker: int) -> int:
    """The address of a worker's own words."""
    return job + WORD * (SHARES + worker * SHARE_WORDS)


@routine
def _work(address: int) -> int:
    """Does one share of the tasks, then helps with the others. Whoever finishes the last task tells XLA to go on."""
    job = words(address)
    total, workers = job[TOTAL], job[TEAM]
    # A core takes the same frames in every layer if it can, since they are still in its cache.
    core = own_core()
    worker = core % workers
    while fetch_add(_share(address, worker) + WORD * CLAIMED, 1):
        worker = (worker + 1) % workers
    desk, scratch = borrow(core, job[SCRATCH])
    finished = 0
    for step in range(workers):
        owner = (worker + step) % workers
        while True:
            task = total * owner // workers + fetch_add(_share(address, owner) + WORD * STARTED, 1)
            if task >= total * (owner + 1) // workers:
                break
            call(job[KERNEL], (address + WORD * BUFFERS, task, scratch))
            finished += 1
    give_back(desk)  # first, since XLA may start the next kernel on this thread
    if finished and fetch_add(address + WORD * DONE, finished) == total - finished:
        _ask(job[JOB_API], FUTURE_SET, address + WORD * REQUEST, (job[JOB_FUTURE],))
    # A thread may wake long after the call has returned, so the last one out frees the job.
    if fetch_add(address + WORD * USERS, -1) == 1:
        call(symbol("free"), (address,))
    return 0


def _worker(address: int) -> int:
    return _work(address)


def _handler(frame_address: int) -> int:
    frame = words(frame_address)
    api = frame[API]
    if frame[EXTENSION] and integers(frame[EXTENSION])[2] == METADATA_EXTENSION:
        metadata = words(words(frame[EXTENSION])[METADATA])
        # Minor versions only append fields. The major one, in the low half, is 0: XLA refuses us if that changes.
        metadata[METADATA_VERSION] = words(api)[API_VERSION] >> 32 << 32
        metadata[METADATA_TRAITS] = 0
        return 0

    request = call(symbol("calloc"), (REQUEST_WORDS + 0, WORD + 0))
    if frame[SIZE] < WORD * FUTURE or words(api)[SIZE] <= WORD * FUTURE_SET:
        error = _ask(api, ERROR_CREATE, request, (symbol("hitan_mismatch"), FAILED_PRECONDITION + 0))
        call(symbol("free"), (request,))
        return error

    header = integers(words(words(frame[INPUTS])[0])[DATA])
    address = call(symbol("calloc"), (SHARES + header[WORKERS] * SHARE_WORDS, WORD + 0))
    job = words(address)
    inputs, outputs = frame[INPUT_COUNT], frame[OUTPUT_COUNT]
    for index in range(inputs):
        job[BUFFERS + index] = words(words(frame[INPUTS])[index])[DATA]
    for index in range(outputs):
        job[BUFFERS + inputs + index] = words(words(frame[OUTPUTS])[index])[DATA]
        if LINUX:
            _ask_for_huge_pages(words(words(frame[OUTPUTS])[index]))
    job[BUFFERS] += 4 * HEADER
    job[KERNEL], job[TOTAL], job[JOB_API] = words(symbol("hitan_kernels"))[header[SLOT]], header[TASKS], api
    job[SCRATCH] = header[SCRATCH_BYTES]
    job[USERS] = job[TEAM] = header[WORKERS]
    _ask(api, FUTURE_CREATE, request, (0,))
    frame[FUTURE] = job[JOB_FUTURE] = words(request)[2]

    for _ in range(job[TEAM] - 1):
        error = _ask(api, SCHEDULE, request, (frame[CONTEXT], symbol("hitan_worker"), address))
        if error:  # no thread pool: this thread does it all
            _ask(api, ERROR_DESTROY, request, (error,))
            fetch_add(address + WORD * USERS, -1)
    call(symbol("free"), (request,))
    return _work(address)


@functools.cache
def _register_handler() -> tuple[Any, Any]:
    signature = types.int64(types.int64)
    worker = native(_worker, signature)
    binding.add_symbol("hitan_worker", worker.address)
    binding.add_symbol("hitan_kernels", ctypes.addressof(_kernel_addresses))
    binding.add_symbol("hitan_mismatch", ctypes.addressof(_MISMATCH))
    handler = native(_handler, signature)
    jax.ffi.register_ffi_target("hitan_kernel", jax.ffi.pycapsule(handler.ctypes), platform="cpu")
    return worker, handler


@functools.cache
def _register(kernel: Kernel) -> tuple[int, Any]:
    """A slot in the table of kernels. Cached programs hold the slot, so it depends on the name alone."""
    _register_handler()
    slot = zlib.crc32(kernel.__name__.encode()) % _SLOTS
    if _kernel_addresses[slot]:
        raise RuntimeError(f"{kernel.__name__} shares a slot with another kernel: rename it")
    compiled = native(kernel, types.void(types.CPointer(types.int64), types.int64, types.int64))
    _kernel_addresses[slot] = compiled.address
    return slot, compiled


def launch(
    kernel: Kernel,
    options: Sequence[int],
    inputs: Sequence[Array | np.ndarray],
    outputs: Sequence[tuple[int, ...]],
    *,
    tasks: int,
    scratch_vectors: int = 0,
    dtype: Any = np.float32,
) -> Sequence[Array]:
    """Runs `kernel` once per task on arrays of `dtype`, and returns float32 arrays of the shapes in `outputs`."""
    if any(array.dtype != dtype for array in inputs):
        raise TypeError(
            f"{kernel.__name__} takes {np.dtype(dtype)} arrays, not {[str(array.dtype) for array in inputs]}"
        )
    assert len(inputs) + len(outputs) + 1 <= MOST_BUFFERS and tasks > 0
    workers, scratch = min(_WORKERS, tasks), scratch_vectors * LANES
    header = np.array([_register(kernel)[0], tasks, workers, 4 * scratch, *options], np.int32)
    results = [jax.ShapeDtypeStruct(shape, np.float32) for shape in outputs]
    return jax.ffi.ffi_call("hitan_kernel", results, vmap_method="sequential")(header, *inputs)
