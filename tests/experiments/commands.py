"""Running `hitan` as a user does."""

import subprocess
import sys
from unittest.mock import patch

import pytest

from experiments.__main__ import main

TINY_CLIPS = ("--size", 16, "--key-frames", 8)
TINY_RUN = ("--folds", 3, "--epochs", 4, "--frames", 4, "--selected-frames", 2, "--width", 16, "--batch-size", 4)
PATIENCE_SECONDS = 900
LAUNCHER = """
import sys
from importlib.machinery import PathFinder

class Finder(PathFinder):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        return None if name in {without} else super().find_spec(name, path, target)

sys.meta_path[sys.meta_path.index(PathFinder)] = Finder
{prelude}
from experiments.__main__ import main
main()
"""


def command(*arguments, without=(), prelude=""):
    """A command line. The modules in `without` cannot be imported, as if they were not installed."""
    return [sys.executable, "-c", LAUNCHER.format(without=list(without), prelude=prelude), *map(str, arguments)]


def start(*arguments, cwd=None, **options):
    return subprocess.Popen(
        command(*arguments, **options), cwd=cwd, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


def finish(process, status=0):
    try:
        stdout, stderr = process.communicate(timeout=PATIENCE_SECONDS)
    finally:
        process.kill()
    assert process.returncode == status, stderr
    assert "Traceback" not in stderr
    return subprocess.CompletedProcess(process.args, status, stdout, stderr)


def hitan(*arguments, status=0, **options):
    return finish(start(*arguments, **options), status)


def here(*arguments):
    """Runs a command in this process, which is quicker."""
    main(list(map(str, arguments)))


def refusal(capsys, *arguments):
    """The message with which a command is refused."""
    capsys.readouterr()
    with pytest.raises(SystemExit) as stop:
        here(*arguments)
    printed = capsys.readouterr()
    assert (stop.value.code, printed.out) == (2, "")
    return printed.err


def stopped_at_a_checkpoint(*arguments):
    """Runs `cv` until it has stored one epoch."""
    from hitan_jax.training import checkpoint

    def save_and_stop(*state, save=checkpoint.save_last):
        save(*state)
        raise KeyboardInterrupt

    with patch.object(checkpoint, "save_last", save_and_stop), pytest.raises(SystemExit, match="130"):
        here(*arguments, "--checkpoint-seconds", 0)
