import errno
import subprocess
import sys
from dataclasses import dataclass

import pytest

from data_pipeline import console
from data_pipeline.errors import InputError
from data_pipeline.files import atomic_path


@dataclass(frozen=True)
class Settings:
    count: int = 1


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [
        (InputError("[bold]row[/] 3"), 2, "error: [bold]row[/] 3\n"),
        (OSError(errno.ENOSPC, "No space left on device"), 2, "error: [Errno 28] No space left on device\n"),
        (KeyboardInterrupt(), 130, ""),
    ],
)
def test_a_command_ends_in_one_plain_message(capsys, error, status, message):
    def fail(settings):
        assert settings == Settings(3)
        raise error

    with pytest.raises(SystemExit) as stop:
        console.run_command(Settings, fail, ["--count", "3"])
    assert (stop.value.code, *capsys.readouterr()) == (status, "", message)


def test_the_time_left_in_a_log_counts_neither_start_up_nor_an_earlier_run(capsys, monkeypatch):
    clock = iter([0, 100, 105, 110])
    monkeypatch.setattr(console, "time", type("Clock", (), {"monotonic": clock.__next__}))
    with console.progress("Work", 10, completed=4) as advance:
        advance()
        advance()
        advance(note="[x]")
    assert capsys.readouterr().err == "Work: 5/10\nWork: 7/10, 0:00:15 left  [x]\n"


def test_a_file_appears_whole_or_not_at_all(tmp_path):
    with atomic_path(tmp_path / "a.txt") as partial:
        partial.write_text("old")
    with pytest.raises(RuntimeError), atomic_path(tmp_path / "a.txt") as partial:
        partial.write_text("half")
        raise RuntimeError
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize("command", ["check", "prepare", "phantom"])
def test_help_has_an_example_and_loads_no_heavy_library(command):
    arguments = [sys.executable, "-X", "importtime", "-m", f"data_pipeline.{command}", "--help"]
    result = subprocess.run(arguments, capture_output=True, text=True, check=True)
    assert f"Example: hitan {command}" in result.stdout
    assert not {"cv2", "av", "jax", "tensorflow"} & {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
