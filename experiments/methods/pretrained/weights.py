"""Finding an encoder's weights, on the Hugging Face hub or in the user's folder.

A model knows its encoder's weights by their SHA-256. Those from a folder are kept in the cache under that name.
"""

import hashlib
import re
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

from data_pipeline.errors import InputError
from data_pipeline.files import atomic_path, cache_folder
from experiments.storage.provenance import PUBLISHED, provenance
from hitan_jax.settings import Architecture

FILE = "model.safetensors"
MOST_BYTES = 2**28
"""More than either encoder takes in float64."""
MAX_CAUSE_CHARACTERS = 300


class NoDownload(InputError):
    """The hub cannot be reached."""


def admit_weights(architecture: Architecture, folder: Path | None, cache: Path) -> Architecture:
    """Makes sure that the encoder's weights are at hand, and names them in the architecture.

    If it already names some, any others are refused.
    """
    if architecture.encoder == "none":
        if folder is not None:
            raise InputError("--encoder-weights needs a model with an --encoder, such as hitan-pretrained.")
        return architecture
    if folder is None:
        weights_file(architecture, cache)
        return replace(architecture, encoder_sha256=provenance(architecture).sha256)

    path = folder if folder.is_file() else folder / FILE
    if not path.is_file():
        raise InputError(f"--encoder-weights {folder} has no {FILE}. {_advice(architecture.encoder)}")
    if path.stat().st_size > MOST_BYTES:
        raise InputError(f"{path} is too large to be {architecture.encoder}. {_advice(architecture.encoder)}")
    sha256 = _sha256(path)
    if architecture.encoder_sha256 not in ("", sha256):
        raise InputError(
            f"{path} holds other weights than the model's: their SHA-256 is {sha256}, not "
            f"{architecture.encoder_sha256}."
        )
    open_encoder(architecture, path)
    if not _holds(kept := _kept(sha256, cache), sha256):
        with atomic_path(kept) as partial:
            shutil.copyfile(path, partial)
    return replace(architecture, encoder_sha256=sha256)


def weights_file(architecture: Architecture, cache: Path) -> Path:
    """The file with the architecture's digest. The publisher's is downloaded once."""
    wanted = provenance(architecture)
    if _holds(kept := _kept(wanted.sha256, cache), wanted.sha256):
        return kept
    if wanted.repository is None:
        raise InputError(
            f"The model needs the {architecture.encoder} weights whose SHA-256 is {wanted.sha256}, which are not the "
            "publisher's. Name their folder with --encoder-weights."
        )
    from huggingface_hub import hf_hub_download

    try:
        path = Path(hf_hub_download(wanted.repository, FILE, revision=wanted.revision))
    except Exception as error:  # each release of the hub's client raises another HTTP library's errors
        advice = _advice(architecture.encoder)
        raise NoDownload(
            f"The weights of {architecture.encoder} could not be downloaded ({_describe_causes(error)}). {advice}"
        ) from error
    if not _holds(path, wanted.sha256):
        raise InputError(f"The download {path.resolve()} is damaged. Delete it, and run the command again.")
    return path


def open_encoder(architecture: Architecture, path: Path) -> Any:
    from safetensors import SafetensorError
    from safetensors.numpy import load_file

    from hitan_jax.errors import HitanError
    from hitan_jax.networks.encoders import Encoder

    try:
        return Encoder(architecture.encoder, load_file(path), architecture.encoder_size)
    except (SafetensorError, HitanError, TypeError, AttributeError) as error:  # the last two are for exotic dtypes
        advice = _advice(architecture.encoder)
        raise InputError(f"{path} cannot be read as --encoder {architecture.encoder}: {error}. {advice}") from error


def _describe_causes(error: BaseException) -> str:
    """Names `error` and its root cause: the hub's client reports every network failure as a file missing locally."""
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    descriptions = []
    for exception in dict.fromkeys([chain[0], chain[-1]]):
        # A proxy's URL can hold a password, and a download's a signature.
        message = re.sub(r"(?<=://)[^/\s]*@|(?<=\S)\?\S+", "", " ".join(str(exception).split()))
        name = type(exception).__name__
        descriptions.append(f"{name}: {message[:MAX_CAUSE_CHARACTERS].rstrip('.')}" if message else name)
    return "; caused by ".join(descriptions)


def _kept(sha256: str, cache: Path) -> Path:
    return cache_folder(cache, "encoders") / f"{sha256}.safetensors"


def _holds(path: Path, sha256: str) -> bool:
    return path.is_file() and _sha256(path) == sha256


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _advice(encoder: str) -> str:
    published = PUBLISHED[encoder]
    address = f"https://huggingface.co/{published.repository}/resolve/{published.revision}/{FILE}"
    return f"Download {address} into a folder, and name that folder with --encoder-weights."
