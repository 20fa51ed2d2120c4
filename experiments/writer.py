"""Of a job's processes only the first touches files. The others must hear how it went, or they would wait for ever."""

import json
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from data_pipeline.console import say
from data_pipeline.errors import InputError
from hitan_jax.errors import HitanError
from hitan_jax.runtime import from_writer, is_writer

Value = TypeVar("Value")


def on_writer(work: Callable[[], Value]) -> Value:
    """Does `work` in the writing process alone, and gives every process its JSON result or its refusal."""
    try:
        text = json.dumps({"value": work() if is_writer() else None})
    except (InputError, HitanError, OSError) as error:
        text = json.dumps({"refusal": str(error)})
    length = int(from_writer(np.int32(len(text))))
    letters = from_writer(np.resize(np.frombuffer(text.encode(), np.uint8), length))
    shared = json.loads(letters.astype(np.uint8).tobytes())
    if "refusal" in shared:
        raise InputError(shared["refusal"])
    return shared["value"]


def arrays_from_writer(read: Callable[[], Value], like: Value) -> Value:
    """The same for a tree of arrays that are shaped as `like`."""
    trees = [like]
    on_writer(lambda: trees.append(read()))
    return from_writer(trees[-1])


def say_once(text: str) -> None:
    if is_writer():
        say(text)
