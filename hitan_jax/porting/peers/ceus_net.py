"""CEUS-Net in PyTorch."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from hitan_jax.porting.twin import ConvolutionBlock

FRAMES, GROWTH, FEATURES = 20, 8, 32


class DenseBlock(nn.Module):
    def __init__(self, inputs: int) -> None:
        super().__init__()
        for number in range(4):
            self.add_module(f"conv{number + 1}", ConvolutionBlock(inputs + number * GROWTH, GROWTH, pool=False))
        self.squeeze, self.excite = nn.Linear(FEATURES, 8), nn.Linear(8, FEATURES)

    def forward(self, maps: Tensor) -> Tensor:
        pieces = [maps]
        for layer in list(self.children())[:4]:
            pieces.append(layer(torch.cat(pieces, dim=1) if len(pieces) > 1 else maps))
        features = torch.cat(pieces[1:], dim=1)
        return features * self.excite(self.squeeze(features.mean(dim=(2, 3))).relu()).sigmoid()[:, :, None, None]


class CeusNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem1, self.stem2 = ConvolutionBlock(FRAMES, 6, pool=False), ConvolutionBlock(6, 16, pool=True)
        self.stem3, self.stem4 = ConvolutionBlock(16, 32, pool=True), ConvolutionBlock(32, 64, pool=False)
        self.down1, self.down2, self.down3, self.bottom = map(DenseBlock, (64, FEATURES, FEATURES, FEATURES))
        self.up3, self.up2, self.up1 = (DenseBlock(2 * FEATURES) for _ in range(3))
        self.head = nn.Linear(FEATURES, 1)

    def forward(self, views: Tensor) -> Tensor:
        """[batch, height, width, frames] -> logits of [batch, height, width]."""
        maps = self.stem4(self.stem3(self.stem2(self.stem1(views.permute(0, 3, 1, 2)))))
        skips = []
        for block in self.down1, self.down2, self.down3:
            skips.append(block(maps))
            maps = functional.avg_pool2d(skips[-1], 2)
        maps = self.bottom(maps)
        for block in self.up3, self.up2, self.up1:
            maps = block(torch.cat([functional.interpolate(maps, scale_factor=2), skips.pop()], dim=1))
        logits = self.head(maps.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        return functional.interpolate(logits, scale_factor=4, mode="bilinear")[:, 0]


def loss(logits: Tensor, masks: Tensor) -> Tensor:
    marked = logits.sigmoid()
    dice = (2 * (marked * masks).sum(dim=(1, 2)) + 1) / ((marked + masks).sum(dim=(1, 2)) + 1)
    return functional.binary_cross_entropy_with_logits(logits, masks) + 1 - dice.mean()


def state_dict(weights: Mapping[str, Any]) -> dict[str, Tensor]:
    """From Flax's variables, or from any of their collections."""
    names = {"scale": "norm.weight", "bias": "norm.bias", "mean": "norm.running_mean", "var": "norm.running_var"}

    def converted(path: str, tree: Mapping[str, Any]) -> dict[str, Any]:
        if "kernel" not in tree and "mean" not in tree:
            return {k: v for name, part in tree.items() for k, v in converted(f"{path}{name}.", part).items()}
        if tree.keys() == {"kernel", "bias"}:
            return {f"{path}weight": tree["kernel"].T, f"{path}bias": tree["bias"]}
        kernel = {f"{path}conv.weight": tree["kernel"].transpose(3, 2, 0, 1)} if "kernel" in tree else {}
        return kernel | {path + names[name]: value for name, value in tree.items() if name in names}

    collections = (converted("", collection) for collection in weights.values())
    return {name: torch.from_numpy(np.array(value)) for each in collections for name, value in each.items()}


def from_flax(weights: Mapping[str, Any]) -> CeusNet:
    network = CeusNet()
    network.load_state_dict(state_dict(weights))
    return network
