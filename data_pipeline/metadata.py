"""A cohort's per-case metadata, and its encoding as arrays. It holds no patient id, path or image."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from typing import TypedDict

import numpy as np

from data_pipeline.acquisition import Acquisition

ARRAY_NAMES = ("case_metadata", "signatures", "signature_lengths")


class CohortMetadata(TypedDict, total=False):
    """The fields of `Cohort` that have one value per case. Empty for a cohort that records none."""

    acquisition: tuple[Acquisition, ...]
    signatures: tuple[bytes, ...]
    content_statistics: tuple[dict[str, float], ...]
    case_warnings: tuple[tuple[str, ...], ...]


def encode_metadata(metadata: CohortMetadata) -> dict[str, np.ndarray]:
    """Returns arrays named by `ARRAY_NAMES`, none of which needs pickling."""
    columns = {name: values for name, values in metadata.items() if name != "signatures"}
    arrays = {"case_metadata": np.frombuffer(json.dumps(columns, default=asdict).encode(), np.uint8)}
    if "signatures" in metadata:
        arrays["signatures"] = np.frombuffer(b"".join(metadata["signatures"]), np.uint8)
        arrays["signature_lengths"] = np.array([len(signature) for signature in metadata["signatures"]], np.int64)
    return arrays


def decode_metadata(arrays: Mapping[str, np.ndarray], case_count: int) -> CohortMetadata:
    """Inverts `encode_metadata`. Raises ValueError if a column does not have `case_count` values."""
    metadata = CohortMetadata()
    columns = json.loads(arrays["case_metadata"].tobytes()) if "case_metadata" in arrays else {}
    if "acquisition" in columns:
        metadata["acquisition"] = tuple(Acquisition(**record) for record in columns["acquisition"])
    if "content_statistics" in columns:
        metadata["content_statistics"] = tuple(
            {name: float(value) for name, value in record.items()} for record in columns["content_statistics"]
        )
    if "case_warnings" in columns:
        metadata["case_warnings"] = tuple(tuple(map(str, warnings)) for warnings in columns["case_warnings"])
    if "signatures" in arrays:
        data, lengths = arrays["signatures"], arrays["signature_lengths"]
        if lengths.sum() != data.nbytes:
            raise ValueError(f"`signatures` has {data.nbytes} bytes; expected {lengths.sum()}")
        metadata["signatures"] = tuple(part.tobytes() for part in np.split(data, lengths.cumsum()[:-1]))
    for name, values in metadata.items():
        assert isinstance(values, tuple)
        if len(values) != case_count:
            raise ValueError(f"`{name}` has {len(values)} values; expected {case_count}")
    return metadata
