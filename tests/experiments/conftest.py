"""One tiny phantom and one run of the real network on it, which the end-to-end tests share."""

import os

import pytest
from filelock import FileLock

from tests.experiments.commands import TINY_CLIPS, TINY_RUN, hitan

NEVER_PYTORCH = "import atexit, os; atexit.register(lambda: 'torch' in sys.modules and os._exit(3))"


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A folder with `phantom/`, `cohort.npz`, the default cache, and `run/`, which was trained from the manifest.

    All workers share it, so a test may add to its cache and change nothing else.
    """
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "tiny"
    with FileLock(f"{folder}.lock"):
        if not (folder / "stderr").exists():
            folder.mkdir()
            hitan("phantom", "phantom", "--cases", 18, cwd=folder)
            hitan("prepare", "phantom/manifest.csv", "--npz", "cohort.npz", *TINY_CLIPS, cwd=folder)
            flags = "--out", "run", *TINY_CLIPS, *TINY_RUN
            done = hitan("cv", "phantom/manifest.csv", *flags, cwd=folder, prelude=NEVER_PYTORCH)
            (folder / "stdout").write_text(done.stdout)
            (folder / "stderr").write_text(done.stderr)
    return folder


@pytest.fixture
def no_score_pictures(monkeypatch):
    """For tests that do not look at them: they take longer to draw than a small run takes to train."""
    monkeypatch.setattr("experiments.report.cv_report.score_pictures", lambda *arguments: [])
