"""A rival's PyTorch twin as a benchmark's peer. Like `pytorch_step`, this imports no JAX."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module

import torch

from experiments.benchmarks.pytorch_step import Peer

TWINS = {
    "c3d": "volumes",
    "r2plus1d": "volumes",
    "tcn": "tcn",
    "cnn-lstm": "cnn_lstm",
    "tsn": "segments",
    "tsm": "segments",
    "dwfn": "volumes",
}
"""The module of `hitan_jax.porting.peers` whose `training_step` gives each model's twin and its inputs."""


@dataclass(frozen=True, kw_only=True)
class RivalPeer(Peer):
    model: str

    def build(self, device: str, size: int) -> tuple[torch.nn.Module, Callable[[], torch.Tensor]]:
        twins = import_module(f"hitan_jax.porting.peers.{TWINS[self.model]}")
        network, inputs = twins.training_step(self.model, self.frames, size, self.batch)
        network, inputs = network.to(device), [each.to(device) for each in inputs]
        labels = torch.arange(self.batch, device=device) % 4
        return network, lambda: torch.nn.functional.cross_entropy(network(*inputs), labels)
