"""Perceptual signatures, which identify a recording after recoding, trimming, cropping or rescaling."""

from typing import TYPE_CHECKING

from data_pipeline.signatures.matching import find_copies

if TYPE_CHECKING:
    from data_pipeline.signatures.builder import SignatureBuilder

__all__ = ["SignatureBuilder", "find_copies"]


def __getattr__(name: str) -> type:
    """Imports the builder on first use, so that `find_copies` works without OpenCV."""
    if name != "SignatureBuilder":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from data_pipeline.signatures.builder import SignatureBuilder

    return SignatureBuilder
