"""CEUS-Net's PyTorch twin as a benchmark's peer. Like `pytorch_step`, this imports no JAX."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn.utils import fuse_conv_bn_eval

from experiments.benchmarks.pytorch_step import Gear, Peer
from hitan_jax.porting.peers import ceus_net
from hitan_jax.porting.twin import ConvolutionBlock

_loaded: dict[Gear, Callable[[], torch.Tensor]] = {}


class DetectorPeer(Peer):
    """It steps with Adam, which does the arithmetic of RMSProp with momentum and has a fused kernel."""

    def build(self, device: str, size: int) -> tuple[torch.nn.Module, Callable[[], torch.Tensor]]:
        network = ceus_net.CeusNet().to(device)
        views = torch.randn(self.batch, size, size, ceus_net.FRAMES, device=device)
        masks = (torch.rand(self.batch, size, size, device=device) < 0.2).float()
        return network, lambda: ceus_net.loss(network(views), masks)


def load(gear: Gear, device: str, weights: Any, greys: np.ndarray) -> np.ndarray:
    """Readies `segment` for these tiles, with every BatchNorm folded away, and returns their probabilities."""
    torch.set_flush_denormal(True)
    torch.backends.cudnn.allow_tf32 = False
    network = ceus_net.from_flax(weights).eval()
    block: Any
    for block in [each for each in network.modules() if isinstance(each, ConvolutionBlock)]:
        block.conv, block.norm = fuse_conv_bn_eval(block.conv, block.norm), torch.nn.Identity()
    network.to(device, memory_format=torch.channels_last if gear.channels_last else torch.contiguous_format)  # type: ignore[call-overload]

    def probabilities(tiles: torch.Tensor) -> torch.Tensor:
        return network(tiles.float()).sigmoid()

    run = torch.compile(probabilities, dynamic=False, options={"freezing": True}) if gear.compiled else probabilities

    @torch.inference_mode()
    def from_host(tiles: torch.Tensor) -> torch.Tensor:
        return run(tiles.to(device)).cpu()

    _loaded[gear] = functools.partial(from_host, torch.from_numpy(greys))
    return _loaded[gear]().numpy()


def segment(gear: Gear, times: int) -> None:
    for _ in range(times):
        _loaded[gear]()
