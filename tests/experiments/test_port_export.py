import json
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
import safetensors.numpy
import torch

from data_pipeline.npz import save_cohort
from experiments import cv
from experiments.porting import exporting
from experiments.predictor import Predictor
from experiments.stored_model import open_model
from hitan_jax.porting import twin
from tests.experiments.made_up import THREE_GROUPS, cohort_of, snapshot
from tests.experiments.porting_helpers import DESCRIPTION, KEY_FRAMES, SIZE, refusal, run, store_model, weights_in
from tests.hitan_jax.helpers import assert_identical


def cohort(seed, hierarchy=DESCRIPTION.hierarchy, count=24):
    made = cohort_of(count, hierarchy, seed, SIZE, KEY_FRAMES)
    return replace(made, preprocessing=DESCRIPTION.preprocessing)


TRAINING = cohort(seed=0)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return store_model(tmp_path_factory.mktemp("secret-folder") / "model", learned_from=TRAINING.cases.contents)


@pytest.fixture(scope="module")
def exported(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "hitan.safetensors"
    run("export", model, "--fold", 0, "--to", "torch", "--out", path)
    return path


@pytest.fixture(scope="module")
def imported(exported, tmp_path_factory):
    path = tmp_path_factory.mktemp("import") / "model"
    run("import", exported, "--out", path)
    return path


@pytest.fixture(scope="module")
def expected(model):
    """What `predict` reports, in the order of the twin's outputs."""
    rows, hierarchy = Predictor(model).score(TRAINING).rows(), DESCRIPTION.hierarchy
    heads = ("p_", hierarchy.labels), ("p_group_", hierarchy.groups), ("coarse_", hierarchy.groups)
    table = np.array([[row[prefix + name] for prefix, names in heads for name in names] for row in rows], float)
    assert np.ptp(table, axis=0).min() > 5e-3
    return table


def resaved(exported, path, drop=None, **changes):
    with safetensors.safe_open(exported, "numpy") as file:
        metadata = {key: value for key, value in (file.metadata() | changes).items() if value is not None}
    tensors = safetensors.numpy.load_file(exported)
    tensors.pop(drop, None)
    safetensors.numpy.save_file(tensors, path, metadata)
    return path


def test_export_then_import_changes_nothing(model, imported):
    assert_identical(weights_in(imported), weights_in(model))
    assert open_model(imported).description == DESCRIPTION
    assert set(Predictor(imported).score(TRAINING).seen) == {"cine"}


def test_a_colleague_needs_only_pytorch_and_the_two_files(exported, expected, tmp_path):
    folder = shutil.copytree(exported.parent, tmp_path / "theirs")
    torch.save([torch.from_numpy(TRAINING.clips.array), torch.from_numpy(TRAINING.sizes)], folder / "cases.pt")
    script = """
import sys
sys.modules.update(dict.fromkeys(["jax", "flax", "hitan_jax", "experiments", "data_pipeline"]))
import json, torch, hitan_twin
scorer = hitan_twin.load("hitan.safetensors")
print(json.dumps([scorer.labels, torch.cat(scorer(*torch.load("cases.pt")), 1).tolist()]))
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=folder, capture_output=True, text=True, check=True)
    labels, probabilities = json.loads(done.stdout)
    assert tuple(labels) == DESCRIPTION.hierarchy.labels
    np.testing.assert_allclose(probabilities, expected, rtol=0, atol=1e-5)


def test_the_twin_refuses_inputs_that_would_give_wrong_numbers(exported):
    scorer, clips = twin.load(exported), torch.from_numpy(TRAINING.clips.array)
    sizes = torch.from_numpy(TRAINING.sizes)
    for inputs in (clips / 255, sizes), (clips[..., 1:], sizes), (clips[0], sizes), (clips,), (clips, sizes[:1]):
        with pytest.raises(ValueError, match="must be"):
            scorer(*inputs)


def test_onnx_runs_at_any_batch_size_and_names_nobody(model, exported, expected, tmp_path):
    run("export", model, "--to", "onnx", "--out", tmp_path / "hitan.onnx")
    assert [path.name for path in tmp_path.iterdir()] == ["hitan.onnx"]
    session = onnxruntime.InferenceSession(tmp_path / "hitan.onnx")
    for count in 1, 2, 24:
        inputs = {"clips": TRAINING.clips.array[:count], "sizes": TRAINING.sizes[:count]}
        outputs = np.hstack(session.run(["labels", "groups", "coarse"], inputs))
        np.testing.assert_allclose(outputs, expected[:count], rtol=0, atol=1e-5)
    settings = json.loads(session.get_modelmeta().custom_metadata_map["model"])
    assert tuple(settings["hierarchy"]["labels"]) == DESCRIPTION.hierarchy.labels
    for data in (tmp_path / "hitan.onnx").read_bytes(), exported.read_bytes():
        assert not [word for word in (b"secret", b"twin.py", b"site-packages") if word in data]


@pytest.mark.parametrize("fault", [np.transpose, lambda weight: weight * np.nan])
def test_an_export_that_disagrees_is_not_written(model, tmp_path, capsys, monkeypatch, fault):
    def convert(weights, correct=exporting.to_state_dict):
        state = correct(weights)
        return state | {"gru.Ur.weight": fault(state["gru.Ur.weight"]).copy()}

    monkeypatch.setattr(exporting, "to_state_dict", convert)
    assert "differs from our" in refusal(capsys, "export", model, "--to", "torch", "--out", tmp_path / "x")


def test_nothing_is_overwritten(model, exported, imported, tmp_path, capsys):
    (tmp_path / "hitan_twin.py").write_text("# edited")
    before = [snapshot(folder) for folder in (exported.parent, imported, tmp_path)]
    assert str(exported) in refusal(capsys, "export", model, "--to", "onnx", "--out", exported)
    assert "hitan_twin.py" in refusal(capsys, "export", model, "--to", "torch", "--out", tmp_path / "x")
    assert str(imported) in refusal(capsys, "import", exported, "--out", imported)
    assert [snapshot(folder) for folder in (exported.parent, imported, tmp_path)] == before


def test_what_cannot_be_exported_is_named(model, tmp_path, capsys):
    damaged = shutil.copytree(model, tmp_path / "damaged")
    largest = max((damaged / "fold_0").rglob("*"), key=lambda path: path.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:-1])
    baseline = store_model(tmp_path / "baseline", replace(DESCRIPTION, method="size"))
    for words, message in [
        ([damaged], f"{largest} is missing or damaged"),
        ([tmp_path], f"{tmp_path} is not a model"),
        ([baseline], "Only HiTAN"),
        ([model, "--fold", 1], "no finished fold 1"),
    ]:
        assert message in refusal(capsys, "export", *words, "--to", "torch", "--out", tmp_path / "x")


@pytest.mark.parametrize(("to", "package"), [("torch", "torch"), ("onnx", "onnxruntime")])
def test_a_missing_extra_is_named(model, tmp_path, capsys, monkeypatch, to, package):
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.delitem(sys.modules, "hitan_jax.porting.onnx_model", raising=False)
    assert f"the extra `{to}`" in refusal(capsys, "export", model, "--to", to, "--out", tmp_path / "x")


def test_damaged_and_newer_exports_are_refused(exported, tmp_path, capsys):
    data, path = exported.read_bytes(), tmp_path / "bad.safetensors"
    for spoil, message in [
        (lambda: path.write_bytes(data[:-100]), "truncated"),
        (lambda: path.write_bytes(data[:-4] + bytes([data[-4] ^ 1]) + data[-3:]), "damaged"),
        (lambda: path.write_bytes(data.replace(b'gamma\\": 1.5', b'gamma\\": 1.7')), "damaged"),
        (lambda: resaved(exported, path, format_version="2"), "Upgrade"),
        (lambda: resaved(exported, path, drop="gru.Wz.weight", sha256=None), "missing: gru.Wz.weight"),
    ]:
        spoil()
        said = refusal(capsys, "import", path, "--out", tmp_path / "model")
        assert message in said and str(path) in said
        with pytest.raises((ValueError, RuntimeError, safetensors.SafetensorError)):
            twin.load(path)


def test_an_export_takes_no_map(exported, tmp_path, capsys):
    (tmp_path / "map.toml").write_text('labels = ["a", "b"]\ngroups = ["a", "b"]')
    words = "import", exported, "--map", tmp_path / "map.toml", "--out", tmp_path / "model"
    assert "Leave out --map" in refusal(capsys, *words)


def test_init_refuses_the_cohort_behind_an_import(imported, tmp_path, capsys):
    save_cohort(TRAINING, tmp_path / "cohort.npz")
    said = refusal(capsys, tmp_path / "cohort.npz", "--init", imported, "--out", tmp_path / "run", command=cv)
    assert "has learned from 24 cases" in said


@pytest.mark.parametrize("hierarchy", [DESCRIPTION.hierarchy, THREE_GROUPS], ids=["same labels", "other labels"])
def test_init_starts_from_an_import(imported, tmp_path, capsys, hierarchy):
    save_cohort(cohort(1, hierarchy), tmp_path / "cohort.npz")
    flags = "--folds", 2, "--fold", 1, "--epochs", 1, "--learning-rate", 1e-5, "--out", tmp_path / "run"
    run(tmp_path / "cohort.npz", "--init", imported, *flags, command=cv)
    start, end = weights_in(imported)["params"], weights_in(tmp_path / "run", fold=1)["params"]

    def moved(layer):
        return np.abs(end[layer]["kernel"] - start[layer]["kernel"]).max()

    assert 0 < moved("descriptor") < 1e-4
    assert (moved("label_head") < 1e-4) == (hierarchy == DESCRIPTION.hierarchy)
    assert end["group_head"]["bias"].shape == (len(hierarchy.groups),)

    assert "--fold" in refusal(capsys, "export", tmp_path / "run", "--to", "torch", "--out", tmp_path / "x")
    run("export", tmp_path / "run", "--fold", 1, "--to", "torch", "--out", tmp_path / "x")
    run("import", tmp_path / "x", "--out", tmp_path / "again")
    assert_identical(weights_in(tmp_path / "again")["params"], end)
    assert open_model(tmp_path / "again").fold(0).learned_from > set(TRAINING.cases.contents)
    assert not [word for word in (b"Secret", b"secret", b"case1-") if word in (tmp_path / "x").read_bytes()]
