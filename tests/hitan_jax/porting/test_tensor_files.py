import sys

import numpy as np
import pytest
import safetensors.torch
import torch

from hitan_jax.errors import HitanError
from hitan_jax.porting.tensor_files import read_tensors, sealed_safetensors

STATE = {"fc.weight": torch.arange(200.0).reshape(10, 20).T.contiguous(), "fc.bias": torch.ones(20)}
OPTIMISER = {"state": {0: {"exp_avg": torch.ones(2)}}, "param_groups": [{"lr": 0.1}]}
OTHER = {name: -tensor for name, tensor in STATE.items()}


def changed(rename=str, convert=torch.clone):
    return {rename(name): convert(tensor) for name, tensor in STATE.items()}


SAVERS = {
    "plain": lambda path: torch.save(STATE, path),
    "before PyTorch 1.6": lambda path: torch.save(STATE, path, _use_new_zipfile_serialization=False),
    "parameters": lambda path: torch.save(changed(convert=torch.nn.Parameter), path),
    "bfloat16": lambda path: torch.save(changed(convert=torch.Tensor.bfloat16), path),
    "compiled and parallel": lambda path: torch.save(changed("_orig_mod.module.{}".format), path),
    "checkpoint": lambda path: torch.save({"net": STATE, "optimizer": OPTIMISER, "loss": torch.ones(())}, path),
    "beside another": lambda path: torch.save({"ema": OTHER, "state_dict": STATE}, path),
    "safetensors": lambda path: safetensors.torch.save_file(changed("module.{}".format, torch.Tensor.bfloat16), path),
}


@pytest.mark.parametrize("how", SAVERS)
def test_each_way_of_saving_gives_the_same_tensors(tmp_path, how):
    SAVERS[how](tmp_path / "model.pt")
    tensors = read_tensors(tmp_path / "model.pt").tensors
    assert {name: array.astype(float).tolist() for name, array in tensors.items()} == changed(str, torch.Tensor.tolist)


def test_of_several_state_dicts_one_must_be_chosen(tmp_path):
    torch.save({"model": STATE, "ema": OTHER}, tmp_path / "model.pt")
    with pytest.raises(HitanError, match=r"\['model', 'ema'\]"):
        read_tensors(tmp_path / "model.pt")
    assert read_tensors(tmp_path / "model.pt", "ema").tensors["fc.bias"][0] == -1


def test_safetensors_need_no_pytorch(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    (tmp_path / "model").write_bytes(sealed_safetensors({"zeros": np.zeros(3)}, {"a": "b"}))
    file = read_tensors(tmp_path / "model")
    assert file.intact and file.metadata["a"] == "b" and len(file.metadata["sha256"].strip("0")) > 50


def test_code_in_a_file_is_not_run(tmp_path):
    class Toucher:
        def __reduce__(self):
            return type(tmp_path).touch, (tmp_path / "touched",)

    for saved in {"state_dict": STATE, "extra": Toucher()}, torch.nn.Linear(2, 2):
        torch.save(saved, tmp_path / "model.pt")
        with pytest.raises(HitanError, match=r"model\.pt holds code or objects.*state_dict\(\)"):
            read_tensors(tmp_path / "model.pt")
    assert not (tmp_path / "touched").exists()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.write_text("cine,label\n"), "not a model"),
        (lambda path: torch.save([1, 2], path), "no state dict"),
        (lambda path: torch.save({}, path), "no state dict"),
        (lambda path: path.write_bytes(path.read_bytes()[:900]), "damaged"),
        (lambda path: path.write_bytes(path.read_bytes().replace(np.float32(77).tobytes(), bytes(4))), "damaged"),
        (lambda path: torch.save(changed(convert=torch.Tensor.to_sparse), path), "sparse"),
        (lambda path: torch.save(STATE | changed("module.{}".format), path), "with and without"),
    ],
)
def test_what_is_no_model_is_named(tmp_path, spoil, message):
    torch.save(STATE, tmp_path / "model.pt")
    spoil(tmp_path / "model.pt")
    with pytest.raises(HitanError, match=rf"model\.pt.*{message}"):
        read_tensors(tmp_path / "model.pt")
