import shlex
import sys
import tomllib
from pathlib import Path

import pytest

from data_pipeline.errors import InputError
from experiments.extras import needing_extra

EXTRAS = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]["optional-dependencies"]


@pytest.mark.parametrize(("extra", "module"), [("torch", "torch.nn"), ("onnx", "torch"), ("onnx", "onnx_ir")])
def test_a_missing_package_gets_a_command_that_installs_its_whole_extra_into_this_python(extra, module):
    with pytest.raises(InputError, match=f"the extra `{extra}`") as refusal, needing_extra(extra):
        raise ModuleNotFoundError(name=module)
    command = shlex.split(str(refusal.value).partition("run: ")[2])
    assert command == [sys.executable, "-m", "pip", "install", *EXTRAS[extra]]


def test_a_module_that_the_extra_would_not_bring_is_not_blamed_on_it():
    with pytest.raises(ModuleNotFoundError), needing_extra("torch"):
        raise ModuleNotFoundError(name="onnx")
