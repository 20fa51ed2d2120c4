"""A run that is really killed, interrupted and starved of disk ends as an undisturbed one does."""

import shlex
import signal
import subprocess
import time

import pytest

from tests.experiments.commands import PATIENCE_SECONDS, TINY_RUN, command, finish, here, hitan, start
from tests.experiments.made_up import read_csv

pytestmark = pytest.mark.usefixtures("no_score_pictures")

EVERY_EPOCH = ("--checkpoint-seconds", 0)


@pytest.fixture(scope="module")
def undisturbed(tiny, tmp_path_factory):
    out = tmp_path_factory.mktemp("undisturbed")
    here("cv", tiny / "cohort.npz", *TINY_RUN, "--out", out)
    return (out / "predictions.csv").read_bytes()


def signal_when(process, number, moment):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not moment() and process.poll() is None and time.monotonic() < deadline:
        time.sleep(0.001)
    process.send_signal(number)
    return process


def test_kills_an_interrupt_and_failed_writes_change_no_byte(tiny, undisturbed, tmp_path):
    arguments = ("cv", tiny / "cohort.npz", *TINY_RUN, *EVERY_EPOCH, "--out", tmp_path)

    def writing_a_later_checkpoint():
        return any(tmp_path.glob("fold_0/last-*")) and (tmp_path / "fold_0" / ".partial-checkpoint").exists()

    finish(signal_when(start(*arguments), signal.SIGKILL, writing_a_later_checkpoint), -signal.SIGKILL)
    first_epoch = read_csv(tmp_path / "fold_0" / "history.csv")[0]

    small_files = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))"
    assert "Could not write" in hitan(*arguments, prelude=small_files, status=2).stderr

    # A shell that runs the tests in the background has them ignore Ctrl-C.
    as_in_a_terminal = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    interrupted = start(*arguments, prelude=as_in_a_terminal)
    finish(signal_when(interrupted, signal.SIGINT, (tmp_path / "fold_1" / "history.csv").exists), 130)
    assert "0" in {row["fold"] for row in read_csv(tmp_path / "predictions.csv")}

    finish(
        signal_when(start(*arguments), signal.SIGKILL, (tmp_path / "fold_2" / "history.csv").exists), -signal.SIGKILL
    )
    assert "Folds to run: 1 of 3" in hitan(*arguments).stderr
    assert (tmp_path / "predictions.csv").read_bytes() == undisturbed
    assert (
        read_csv(tmp_path / "fold_0" / "history.csv")[0]["train_seconds"] == first_epoch["train_seconds"]
    )  # not redone
    assert not list(tmp_path.rglob(".partial-*"))


def test_a_full_disk_changes_no_byte(tiny, undisturbed, tmp_path):
    def in_private_mounts(script):
        unshare = f"unshare --map-root-user --mount sh -ec {shlex.quote(script)}"
        return subprocess.run(
            unshare, shell=True, cwd=tmp_path, capture_output=True, text=True, timeout=PATIENCE_SECONDS
        )

    (tmp_path / "disk").mkdir()
    if in_private_mounts("mount -t tmpfs tmpfs disk").returncode:
        pytest.skip("this user cannot mount a small disk")
    one_fold = sum(path.stat().st_size for path in (tiny / "run" / "fold_0").rglob("*"))
    cv = shlex.join(command("cv", tiny / "cohort.npz", *TINY_RUN, *EVERY_EPOCH, "--out", "disk/run"))
    done = in_private_mounts(
        f"mount -t tmpfs -o size={2 * one_fold} tmpfs disk; {cv} 2>stderr || echo $? >status; "
        f"mount -o remount,size={20 * one_fold} disk; {cv}; cp disk/run/predictions.csv ."
    )
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "status").read_text() == "2\n"
    assert "No space left" in (tmp_path / "stderr").read_text()
    assert "Traceback" not in (tmp_path / "stderr").read_text()
    assert (tmp_path / "predictions.csv").read_bytes() == undisturbed


def test_an_interrupt_that_lands_in_a_callback_still_stops_the_run(tiny, tmp_path):
    prelude = f"""
import gc, os, signal
signal.signal(signal.SIGINT, signal.default_int_handler)

def interrupt(*_):
    if os.path.exists({str(tmp_path / "splits.json")!r}):
        gc.callbacks.remove(interrupt)
        raise KeyboardInterrupt

gc.callbacks.append(interrupt)
"""
    hitan("cv", tiny / "cohort.npz", *TINY_RUN, "--out", tmp_path, prelude=prelude, status=130)
    assert not (tmp_path / "report.html").exists()


def test_the_last_fold_of_a_resumed_run_keeps_its_place_among_the_devices(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "2")
    arguments = ("cv", tiny / "cohort.npz", *TINY_RUN, "--out", "run")
    whole_run_without_its_last_fold = """
import shutil
from experiments.__main__ import main
main()
shutil.move("run/predictions.csv", "whole.csv")
shutil.rmtree("run/fold_2")
"""
    assert "Folds to run: 1 of 3" in hitan(*arguments, prelude=whole_run_without_its_last_fold, cwd=tmp_path).stderr
    assert (tmp_path / "run/predictions.csv").read_bytes() == (tmp_path / "whole.csv").read_bytes()
