"""The twin's scorer as an ONNX model, and ONNX Runtime to run it."""

import logging
import warnings
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass

from hitan_jax.porting.twin import Scorer

OPSET = 18


class _Named(torch.nn.Module):
    """ONNX has no None, so inputs and outputs that a variant lacks are left out."""

    def __init__(self, scorer: Scorer, inputs: list[str], outputs: list[str]) -> None:
        super().__init__()
        self.scorer, self.inputs, self.outputs = scorer, inputs, outputs

    def forward(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        probabilities = self.scorer(**dict(zip(self.inputs, tensors, strict=True)))
        return [getattr(probabilities, name) for name in self.outputs]


def write_onnx(scorer: Scorer, path: Path, metadata: Mapping[str, str]) -> None:
    """One file, for any batch size. It has only the inputs that the model reads, and the outputs that it has."""
    kind, shape = scorer.clip_format()
    inputs = {"clips": torch.zeros(2, *shape, dtype=kind)}
    if scorer.needs_sizes:
        inputs["sizes"] = torch.zeros(2, 2)
    if scorer.network.use_time:
        inputs["times"] = torch.zeros(2, shape[0])
    outputs = [name for name, output in scorer(**inputs)._asdict().items() if output is not None]
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):  # they are about the exporter's own code
        program = torch.onnx.export(
            _Named(scorer, list(inputs), outputs).eval(),
            tuple(inputs.values()),
            input_names=list(inputs),
            output_names=outputs,
            dynamic_shapes=[({0: "batch"},) * len(inputs)],
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    ClearMetadataAndDocStringPass()(program.model)  # each node has a stack trace, with this machine's paths
    program.model.metadata_props.update(metadata)
    program.save(path, external_data=False)


class OnnxScorer:
    def __init__(self, path: Path, threads: int = 0) -> None:
        """With no number of `threads`, ONNX Runtime pins one to each of the machine's cores."""
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        self.session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        self.inputs = [each.name for each in self.session.get_inputs()]

    def __call__(self, clips: np.ndarray, sizes: np.ndarray, times: np.ndarray | None = None) -> list[np.ndarray]:
        """As `Scorer.forward`."""
        given = {"clips": clips, "sizes": sizes, "times": times}
        return self.session.run(None, {name: given[name] for name in self.inputs})
