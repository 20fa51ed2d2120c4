"""Keeps a long command quick and stoppable, and its output its own, where the libraries beneath it would not."""

import _thread
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


def handle_stray_exceptions() -> None:
    """Deals with two exceptions that are raised where Python can only print them and go on."""
    fallback = sys.unraisablehook

    def handle(stray: Any) -> None:
        if isinstance(stray.exc_value, KeyboardInterrupt):
            # Ctrl-C often lands in JAX's garbage-collection callback. Raised again at once, it would land here.
            threading.Timer(0.01, _thread.interrupt_main).start()
        elif str(stray.exc_value) != "Event loop is closed":  # each write that Orbax abandons once the disk is full
            fallback(stray)

    sys.unraisablehook = handle


@contextmanager
def standard_output_muted() -> Iterator[None]:
    """Gloo, which joins processes on CPUs, announces each of its connections there."""
    kept = os.dup(1)
    try:
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), 1)
        yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)


@contextmanager
def pytorch_hidden() -> Iterator[None]:
    """tensorboardX imports PyTorch where it finds it, which takes seconds, only to annotate a type."""
    modules: dict[str, Any] = sys.modules
    modules.setdefault("torch", None)
    try:
        yield
    finally:
        if modules["torch"] is None:
            del modules["torch"]
