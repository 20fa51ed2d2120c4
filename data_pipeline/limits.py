"""Limits on input, well above real use. What is past them, or claims to be, is refused before it is decoded."""

from data_pipeline.errors import InputError

MIN_SIDE = 16
MAX_SIDE = 4096
MAX_PIXELS = 4096 * 2160
MAX_FRAMES = 200_000
MAX_ROWS = 100_000
MAX_TEXT_BYTES = 64 << 20
"""Of a manifest or a LabelMe file."""
MAX_MASK_BYTES = 16 << 30
"""Of a mask volume, unpacked."""


def check_frame_size(width: int, height: int) -> None:
    if min(width, height) < MIN_SIDE or max(width, height) > MAX_SIDE or width * height > MAX_PIXELS:
        raise InputError(
            f"is {width}×{height} pixels; the limits are {MIN_SIDE} to {MAX_SIDE} a side and {MAX_PIXELS:,} in all"
        )


def check_frame_count(count: int) -> None:
    if count > MAX_FRAMES:
        raise InputError(f"has or claims at least {count:,} frames; the limit is {MAX_FRAMES:,}")


def check_text_size(size: int) -> None:
    if size > MAX_TEXT_BYTES:
        raise InputError(f"holds {size >> 20:,} MB; the limit is {MAX_TEXT_BYTES >> 20} MB")
