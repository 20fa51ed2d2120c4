import json
import shutil

import numpy as np
import pytest

from hitan_jax.errors import HitanError
from hitan_jax.training import checkpoint
from tests.hitan_jax.helpers import assert_identical

TREE = {"params": {"kernel": np.arange(600, dtype="f").reshape(20, 30)}, "count": np.array(3, np.int32)}


@pytest.fixture
def fold(tmp_path):
    checkpoint.save_best(tmp_path / "lr[1]", TREE)
    return shutil.move(tmp_path / "lr[1]", tmp_path / "moved 折 [*] \\ 100%")


def test_it_opens_after_a_move(fold):
    assert_identical(checkpoint.load_best(fold, TREE), TREE)


def test_damage_to_any_file_is_named(fold):
    for file in (path for path in fold.rglob("*") if path.is_file()):
        whole = file.read_bytes()
        file.write_bytes(whole[:-2] + b"?")
        with pytest.raises(HitanError, match=r"best.*damaged"):
            checkpoint.load_best(fold, TREE)
        file.write_bytes(whole)


def test_a_newer_format_is_refused(fold):
    seal = fold / "best" / checkpoint.SEAL
    seal.write_text(json.dumps(json.loads(seal.read_text()) | {"format_version": 2}))
    with pytest.raises(HitanError, match="format version 2"):
        checkpoint.load_best(fold, TREE)


@pytest.mark.parametrize("params", [{"kernel": np.zeros((30, 20), "f")}, {"other": np.zeros(1, "f")}])
def test_another_models_weights_are_refused(fold, params):
    with pytest.raises(HitanError, match="this model"):
        checkpoint.load_best(fold, TREE | {"params": params})
