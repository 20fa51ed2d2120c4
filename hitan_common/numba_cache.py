"""A Numba disk cache that treats a damaged entry as a miss, so that the function is recompiled.

Numba's own cache has no checksum: a truncated file raises, and a changed byte is run as machine code.
"""

import hashlib
import pickle
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.serialize import dumps

CHECKSUM_BYTES = hashlib.sha256().digest_size


class _VerifiedFiles(IndexDataCacheFile):
    """One file per signature and no index. It starts with a checksum, which also rejects a partial or stale file."""

    def load(self, key: Any) -> Any:
        with suppress(OSError):
            content = self._get_path(key).read_bytes()
            checksum, payload = content[:CHECKSUM_BYTES], content[CHECKSUM_BYTES:]
            if checksum == self._compute_checksum(key, payload):
                return pickle.loads(payload)
        return None

    def save(self, key: Any, data: Any) -> None:
        path, payload = self._get_path(key), dumps(data)
        path.unlink(missing_ok=True)  # the existing file may be read-only, or open in another process
        path.write_bytes(self._compute_checksum(key, payload) + payload)

    def _get_path(self, key: Any) -> Path:
        key_hash = hashlib.sha256(repr(key).encode()).hexdigest()[:16]
        return Path(self._index_path).with_suffix(f".{key_hash}.nbc")

    def _compute_checksum(self, key: Any, payload: bytes) -> bytes:
        identity = numba.__version__, self._index_name, self._source_stamp, key
        return hashlib.sha256(repr(identity).encode() + payload).digest()


class _VerifiedCache(FunctionCache):
    def __init__(self, function: Any) -> None:
        super().__init__(function)
        source_stamp = self._impl.locator.get_source_stamp()
        self._cache_file = _VerifiedFiles(self.cache_path, self._impl.filename_base, source_stamp)

    def save_overload(self, signature: Any, result: Any) -> None:
        with suppress(OSError):  # a full disk only costs another compilation
            super().save_overload(signature, result)


def enable_verified_cache(compiled_function: Any) -> None:
    """Replaces `enable_caching()` of a Numba `Dispatcher` or `CFunc`."""
    with suppress(RuntimeError):  # no cache directory is writable, as in a read-only container
        compiled_function._cache = _VerifiedCache(compiled_function.__wrapped__)
