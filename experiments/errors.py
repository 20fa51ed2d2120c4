"""The kinds of `InputError` that the experiments add."""

from collections.abc import Iterator
from contextlib import contextmanager

from data_pipeline.errors import InputError
from hitan_jax.errors import HitanError


class Unsupported(InputError):
    """The cohort lacks what a method or a setting needs. The message names no file, so a report may show it."""


@contextmanager
def as_input_errors() -> Iterator[None]:
    """The two libraries know nothing of each other, so each has its own error for a user's mistake."""
    try:
        yield
    except HitanError as error:
        raise InputError(str(error)) from error
