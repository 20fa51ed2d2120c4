"""The profiler and the benchmark report what they should. No test asserts a speed."""

import json

import pytest

from experiments.benchmarks import timing
from experiments.benchmarks.workload import HIERARCHY, made_up_folds
from experiments.methods.network import build_model
from hitan_jax.profile import count_flops, part_of
from hitan_jax.settings import Architecture
from tests.experiments.commands import TINY_CLIPS, TINY_RUN, here, hitan, refusal


def test_flops_are_those_of_the_layers():
    flops = count_flops(build_model(Architecture(), HIERARCHY), batch=10, size=64, train=True)
    layers = [(1, 8, 64), (8, 8, 64), (8, 16, 32), (16, 16, 32), (16, 32, 16), (32, 32, 16)]
    for number, (inputs, outputs, side) in enumerate(layers, start=1):
        forward = 2 * 200 * side**2 * 9 * inputs * outputs
        assert flops[f"conv{number}", "forward"] == forward
        assert flops[f"conv{number}", "backward"] == forward * (1 if number == 1 else 2)
    assert flops["nlta", "forward"] == 2 * 200 * 128 * (4 * 128 + 2 * 20)


@pytest.mark.parametrize(
    ("scope", "part"),
    [
        ("jit(train)/while/body/transpose(jvp(HiTAN))/backbone/conv2/ffi_call", ("conv2", "backward")),
        ("jit(train)/while/body/vmap(jvp(HiTAN))/lgta/attend/U/transpose", ("lgta", "forward")),
        ("jit(train)/while/body/vmap(optimiser)/mul", ("optimiser", "forward")),
        ("jit(train)/while/body/convert_element_type", ("other", "forward")),
    ],
)
def test_scopes_are_sorted_into_parts(scope, part):
    assert part_of(scope) == part


def test_a_profile_covers_every_part_and_leaves_traces(tiny, tmp_path):
    printed = hitan("profiling", tiny / "cohort.npz", "--out", tmp_path, *TINY_RUN).stdout
    assert "4 × 4 frames of 16×16" in printed
    train = json.loads((tmp_path / "profile.json").read_text())["train"]
    timed = {(part["part"], part["pass"]) for part in train["parts"] if part["seconds"] > 0}
    layers = [*(f"conv{number}" for number in range(1, 7)), "spp", "nlta", "lgta", "gru"]
    assert timed >= {(name, way) for name in layers for way in ("forward", "backward")} | {("optimiser", "forward")}
    for step in "train", "validate":
        assert "hitan_kernel" in (tmp_path / step / "optimised.hlo.txt").read_text()
        assert {"pb", "gz"} <= {path.name.split(".")[-1] for path in (tmp_path / step).rglob("*")}


def test_the_profiler_leaves_a_run_folder_alone(tiny, capsys):
    assert "config.json" in refusal(capsys, "profiling", "--out", tiny / "run", *TINY_CLIPS)


def test_the_profiler_takes_the_model_that_it_is_given_or_refuses_it(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("experiments.benchmarks.step_profile.profile_steps", lambda settings: settings.architecture)
    here("profiling", "--out", tmp_path, "--model", "GL-HCN")
    assert "second_level='global-local'" in capsys.readouterr().out
    assert "--model must be one of" in refusal(capsys, "profiling", "--out", tmp_path, "--model", "c3d")
    assert "--use-time" in refusal(capsys, "profiling", "--out", tmp_path, "--use-time")


def test_a_flag_cannot_resize_a_prepared_cohort(tiny, tmp_path, capsys):
    assert "already prepared" in refusal(capsys, "profiling", tiny / "cohort.npz", "--out", tmp_path, "--size", 32)


def test_tracing_real_steps_changes_no_result(tiny, tmp_path):
    here("cv", tiny / "cohort.npz", "--out", tmp_path, *TINY_RUN, "--fold", 0, "--profile")
    assert any((tmp_path / "fold_0" / "profile").rglob("*.xplane.pb"))
    assert (tmp_path / "fold_0/scores.json").read_bytes() == (tiny / "run/fold_0/scores.json").read_bytes()


def test_the_benchmark_sets_each_target_against_the_right_peer(tmp_path, capsys):
    here("benchmark", "--only", "train", "--sizes", 8, "--quick", "--json", tmp_path / "speed.json")
    rows = json.loads((tmp_path / "speed.json").read_text())["comparisons"]
    assert len(rows) == 3
    assert min((row for row in rows if "float32" in row["peer"]), key=lambda row: row["peer_seconds"])["target"] == 3
    assert min(rows, key=lambda row: row["peer_seconds"])["target"] in (2, 3)
    printed = capsys.readouterr().out
    assert all(f"{row['peer_seconds'] / row['ours_seconds']:.2f}×" in printed for row in rows)


def test_rivals_get_their_own_median_without_the_warm_up(monkeypatch):
    clock, costs = [0.0], {"a": iter([100, 1, 100, 9, 100, 2]), "b": iter([100, 5, 100, 4, 100, 60])}
    monkeypatch.setattr(timing.time, "perf_counter", lambda: clock[0])

    def rival(name):
        return lambda: clock.__setitem__(0, clock[0] + next(costs[name]))

    assert timing.median_seconds({name: rival(name) for name in costs}, rounds=3) == {"a": 2, "b": 5}


def test_made_up_folds_have_the_papers_22_steps():
    assert {-(-len(fold.train) // 10) for fold in made_up_folds(336)} == {22}
