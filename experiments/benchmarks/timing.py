"""Timing rivals in turns, so that a machine's slow moments hit all of them alike."""

import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock


@dataclass(frozen=True)
class Comparison:
    work: str
    peer: str
    ours_seconds: float
    peer_seconds: float
    target: float | None
    """The least ratio that we aim for."""
    note: str = ""

    @property
    def ratio(self) -> float:
        return self.peer_seconds / self.ours_seconds


def seconds_of(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def median_seconds(rivals: Mapping[str, Callable[[], object]], rounds: int, turn: float = 0.3) -> dict[str, float]:
    """Each rival's median time for a call. In a round, each warms up, then runs for `turn` seconds or one call."""
    times: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(rounds):
        for name, work in rivals.items():
            time.sleep(0.05)  # the last rival's threads spin for a while before they sleep
            work()
            ends = time.perf_counter() + turn
            times[name].append(seconds_of(work))
            while time.perf_counter() < ends:
                times[name].append(seconds_of(work))
    return {name: statistics.median(values) for name, values in times.items()}


@contextmanager
def own_process(environment: Mapping[str, str]) -> Iterator[Callable[..., Any]]:
    """Yields `call(function, *arguments)`, which runs in one fresh process with these extra variables."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with mock.patch.dict(os.environ, environment):
            pool.submit(int).result()  # starts it
        yield lambda function, *arguments: pool.submit(function, *arguments).result()
