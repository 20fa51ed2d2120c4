"""Reading tensors from safetensors and from PyTorch's own files, without running any code in them."""

import hashlib
import pickle
import re
import warnings
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  # teaches NumPy bfloat16
import numpy as np
import safetensors.numpy

from hitan_jax.errors import HitanError

Tensors = dict[str, np.ndarray]

CHECKSUM, BLANK = "sha256", b"0" * 64
ZIP, PICKLE = b"PK\x03\x04", b"\x80\x02"
WRAPPERS = re.compile(r"^((module|_orig_mod)\.)+")
"""What DataParallel and torch.compile put before every name."""


@dataclass(frozen=True)
class TensorFile:
    tensors: Tensors
    metadata: Mapping[str, str] = field(default_factory=dict)
    intact: bool = True
    """False if it has our checksum and does not match it."""
    notes: tuple[str, ...] = ()


def sealed_safetensors(tensors: Tensors, metadata: Mapping[str, str]) -> bytes:
    """safetensors has no checksum, so the metadata gets one: that of the whole file, with zeros in its own place."""
    unsealed = safetensors.numpy.save(tensors, {**metadata, CHECKSUM: BLANK.decode()})
    slot = b'"%s":"%%s"' % CHECKSUM.encode()
    return unsealed.replace(slot % BLANK, slot % hashlib.sha256(unsealed).hexdigest().encode(), 1)


def read_tensors(path: Path, key: str | None = None) -> TensorFile:
    """Goes by content, since `.pt` is put on anything. `key` picks one state dict from a training checkpoint."""
    with path.open("rb") as file:
        start = file.read(9)
    if start[8:] == b"{":
        return _read_safetensors(path)
    if not start.startswith((ZIP, PICKLE)):
        raise HitanError(f"{path} is not a model to import: it is neither safetensors nor a PyTorch .pt file.")
    return _read_pytorch(path, key)


def _read_safetensors(path: Path) -> TensorFile:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata, names = file.metadata() or {}, file.keys()
            tensors = {name: file.get_tensor(name) for name in names}
    except (safetensors.SafetensorError, TypeError, AttributeError) as error:
        raise HitanError(f"{path} cannot be read as safetensors; it may be damaged or truncated ({error}).") from error
    checksum = metadata.get(CHECKSUM)
    intact = not checksum or hashlib.sha256(path.read_bytes().replace(checksum.encode(), BLANK)).hexdigest() == checksum
    return TensorFile(_unwrapped(tensors, path), metadata, intact)


def _read_pytorch(path: Path, key: str | None) -> TensorFile:
    import torch

    def is_state(value: Any) -> bool:
        items = value.items() if isinstance(value, Mapping) else []
        return bool(items) and all(isinstance(name, str) and torch.is_tensor(each) for name, each in items)

    saved, notes = _load(path), []
    if key is not None or not is_state(saved):
        found = [name for name, value in saved.items() if is_state(value)] if isinstance(saved, Mapping) else []
        if not found:
            raise HitanError(f"{path} is not a model: it holds no state dict{f' under {key!r}' if key else ''}.")
        key = key or (found[0] if len(found) == 1 else "state_dict")
        if key not in found:
            raise HitanError(f'{path} holds the state dicts {found}. Choose in the map, as in: key = "{found[0]}"')
        if len(found) > 1:
            notes.append(f"Took the state dict {key!r}, of {found}.")
        saved = saved[key]
    tensors = {}
    for name, tensor in saved.items():
        try:
            tensors[name] = (tensor.double() if tensor.is_floating_point() else tensor).numpy(force=True)
        except (TypeError, RuntimeError) as error:
            raise HitanError(f"{path}: {name} is quantised, sparse or without data. Save plain weights.") from error
    return TensorFile(_unwrapped(tensors, path), notes=tuple(notes))


def _load(path: Path) -> Any:
    import torch

    try:
        if zipfile.is_zipfile(path):
            _verify_archive(path)
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            return torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged pickle can raise anything
        named = re.search(r"GLOBAL (\S+)", str(error)) if isinstance(error, pickle.UnpicklingError) else None
        if named or "TorchScript" in str(error):
            raise HitanError(
                f"{path} holds code or objects ({named[1] if named else 'TorchScript'}) that are not safe to load. "
                "Ask its author for the weights alone: torch.save(model.state_dict(), path)."
            ) from error
        raise HitanError(f"{path} is damaged or truncated, or is not a PyTorch file.") from error


def _verify_archive(path: Path) -> None:
    """`torch.load` ignores the checksums that `torch.save` writes. Reading a member here tests its own."""
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            if member.CRC:  # PyTorch can be told to leave them at zero
                archive.read(member)


def _unwrapped(tensors: Tensors, path: Path) -> Tensors:
    plain = {WRAPPERS.sub("", name): array for name, array in tensors.items()}
    if len(plain) != len(tensors):
        raise HitanError(f"{path} holds the same tensors with and without the prefix `module.`. Save one model.")
    return plain
