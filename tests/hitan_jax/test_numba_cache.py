"""Both packages recompile a Numba function whose cache entry is damaged, and repair the entry."""

import types

import numba
import pytest

from data_pipeline.perfusion.compiled import compiled
from hitan_jax.kernels.cpu.compiler import native

CONSTANT = 0x1122334455667788


def add_constant(value):
    return value + CONSTANT


def call_kernel(function):
    callback = native(function, numba.int64(numba.int64))
    return callback.ctypes(1), callback.cache_hits


def call_perfusion_loop(function):
    dispatcher = compiled()(function)
    return dispatcher(1), dispatcher.stats.cache_hits.total()


@pytest.fixture(params=[call_kernel, call_perfusion_loop])
def call_cached(request, tmp_path, monkeypatch):
    """Returns a function that compiles or loads `add_constant`, and returns its result and the cache hit count."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    return lambda: request.param(types.FunctionType(add_constant.__code__, globals()))


def change_machine_code(content):
    """The entry still unpickles and runs, but returns another value."""
    assert CONSTANT.to_bytes(8, "little") in content
    return content.replace(CONSTANT.to_bytes(8, "little"), bytes(8))


def test_damaged_entry_is_recompiled_and_repaired(call_cached, tmp_path):
    assert call_cached() == (CONSTANT + 1, 0)
    (path,) = tmp_path.rglob("*.nb?")
    for damage in (lambda content: b"", lambda content: content[:-100], lambda content: b"text", change_machine_code):
        path.write_bytes(damage(path.read_bytes()))
        assert [call_cached(), call_cached()] == [(CONSTANT + 1, 0), (CONSTANT + 1, 1)]


def test_unreadable_and_unwritable_entry_is_recompiled(call_cached, tmp_path):
    call_cached()
    (path,) = tmp_path.rglob("*.nb?")
    path.unlink()
    path.mkdir()
    assert call_cached() == (CONSTANT + 1, 0)


def test_entry_of_another_signature_is_not_loaded(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    expected = [CONSTANT + 1, CONSTANT + 1e18]
    assert list(map(compiled()(add_constant), (1, 1e18))) == expected
    first, second = tmp_path.rglob("*.nb?")
    second.write_bytes(first.read_bytes())
    dispatcher = compiled()(add_constant)
    assert list(map(dispatcher, (1, 1e18))) == expected
    assert dispatcher.stats.cache_hits.total() == 1
