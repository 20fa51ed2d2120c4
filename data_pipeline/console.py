"""What every command shares: parsing its flags, talking to the user, and showing progress."""

import atexit
import gc
import io
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Protocol, TypeVar

from data_pipeline.errors import InputError

Settings = TypeVar("Settings")
SECONDS_BETWEEN_LOG_LINES = 10.0


class Advance(Protocol):
    def __call__(self, n: int = 1, note: str = "") -> None:
        """Marks `n` more units of work as done, and shows `note` beside the count."""


def say(text: str) -> None:
    """Tells the user something that is not a result."""
    print(text, file=sys.stderr, flush=True)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def run_command(
    settings_class: type[Settings], action: Callable[[Settings], object], argv: list[str] | None = None
) -> None:
    """Parses `argv` into `settings_class` and calls `action`. A user's mistake ends in one message and status 2."""
    import tyro

    if isinstance(sys.stdout, io.TextIOWrapper):  # a name that the terminal cannot spell must not end the command
        sys.stdout.reconfigure(errors="backslashreplace")
    atexit.register(gc.freeze)  # or Python collects every library's modules on its way out, which takes a while
    plain_help = (tyro.conf.DisallowNone, tyro.conf.PositionalMetavarFromFieldName, tyro.conf.HelptextFromCommentsOff)
    try:
        action(tyro.cli(settings_class, args=argv, config=plain_help))
    except BrokenPipeError:  # as after `| head`, which is no mistake
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        raise SystemExit(141) from None
    except (InputError, OSError) as error:
        say(f"error: {error}")
        raise SystemExit(2) from None
    except KeyboardInterrupt:
        raise SystemExit(130) from None


@contextmanager
def progress(description: str, total: int, completed: int = 0) -> Iterator[Advance]:
    """Shows the work done and the time left: a bar on a terminal, and an occasional line in a log."""
    if not sys.stderr.isatty():
        yield _log_lines(description, total, completed)
        return

    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

    with Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
        TextColumn("{task.fields[note]}", markup=False),
        console=Console(stderr=True),
        redirect_stdout=False,  # results must stay on standard output
    ) as bar:
        task = bar.add_task(description, total=total, completed=completed, note="")

        def advance(n: int = 1, note: str = "") -> None:
            bar.update(task, advance=n, note=note)

        yield advance


def _log_lines(description: str, total: int, done: int) -> Advance:
    last_line = time.monotonic()
    first: tuple[float, int] | None = None  # the pace counts from here, since the first work includes start-up

    def advance(n: int = 1, note: str = "") -> None:
        nonlocal done, last_line, first
        done += n
        now = time.monotonic()
        started, done_then = first = first or (now, done)
        if now - last_line >= SECONDS_BETWEEN_LOG_LINES:
            last_line, line = now, f"{description}: {done}/{total}"
            if done > done_then:
                seconds = (now - started) * max(total - done, 0) / (done - done_then)
                line += f", {timedelta(seconds=round(seconds))} left"
            say(f"{line}  {note}".rstrip())

    return advance
