import pytest

from data_pipeline.errors import InputError
from data_pipeline.preparation import cache
from tests.data_pipeline.builders import screen, write_video


@pytest.fixture(scope="session")
def dual_cine(tmp_path_factory):
    """12 frames at 2 a second, with B-mode on the left and contrast on the right."""
    return write_video(tmp_path_factory.mktemp("dual") / "dual.mp4", screen(), fps=2, options={"crf": "15"})


@pytest.fixture(scope="session")
def cine_bytes(tmp_path_factory):
    """Six small videos that differ."""
    folder = tmp_path_factory.mktemp("cines")
    return [write_video(folder / "a.mp4", screen(count=6, seed=seed), fps=2).read_bytes() for seed in range(6)]


@pytest.fixture
def study(tmp_path, cine_bytes):
    """A folder that holds cines/0.mp4 to cines/5.mp4."""
    (tmp_path / "cines").mkdir()
    for number, data in enumerate(cine_bytes):
        (tmp_path / "cines" / f"{number}.mp4").write_bytes(data)
    return tmp_path


@pytest.fixture
def jobs(monkeypatch):
    """The cines of the cases that get prepared. That happens in this process, since workers are slow to start."""
    seen = []

    def run_jobs(function, jobs):
        for position, job in enumerate(jobs):
            seen.append(job[0].cine.name)
            try:
                function(*job)
            except InputError as error:
                yield position, str(error)
            else:
                yield position, None

    monkeypatch.setattr(cache, "run_jobs", run_jobs)
    return seen
