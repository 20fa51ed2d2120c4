"""C3D, R(2+1)D and the reconstructed DWFN from PyTorch's stock layers, under the Flax modules' names."""

from collections import OrderedDict

import torch
from torch import Tensor, nn
from torch.nn import functional

WIDTH = 128


class _Halving(nn.Module):
    def forward(self, maps: Tensor) -> Tensor:
        pool = functional.max_pool3d if maps.ndim == 5 else functional.max_pool2d
        return pool(maps, [min(2, length) for length in maps.shape[2:]])


def _pooled_convolutions(rank: int, *channels: int) -> nn.Sequential:
    convolution, norm = (nn.Conv3d, nn.BatchNorm3d) if rank == 3 else (nn.Conv2d, nn.BatchNorm2d)
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    for number in range(1, len(channels)):
        layers[f"conv{number}"] = convolution(channels[number - 1], channels[number], 3, padding=1, bias=False)
        layers[f"norm{number}"] = norm(channels[number])
        layers[f"pool{number}"] = _Halving()  # before ReLU, which gives the same for less work
        layers[f"relu{number}"] = nn.ReLU()
    return nn.Sequential(layers)


class C3D(nn.Module):
    def __init__(self, labels: int, width: int = WIDTH) -> None:
        super().__init__()
        self.backbone = _pooled_convolutions(3, 1, 32, 64, 128, 256)
        self.dense1, self.dense2 = nn.Linear(21 * 256, width), nn.Linear(width, width)
        self.size, self.label_head = nn.Linear(2, width, bias=False), nn.Linear(width, labels)
        self.dropout = nn.Dropout(0.2)

    def forward(self, clips: Tensor, sizes: Tensor) -> Tensor:
        maps = self.backbone(clips[:, None])
        bins = torch.cat([functional.adaptive_max_pool3d(maps, (1, n, n)).flatten(2) for n in (4, 2, 1)], dim=2)
        hidden = self.dropout((self.dense1(bins.mT.flatten(1)) + self.size(sizes)).relu())
        return self.label_head(self.dropout(self.dense2(hidden).relu()))


class R2Plus1D(nn.Module):
    def __init__(self, labels: int) -> None:
        super().__init__()
        layers: OrderedDict[str, nn.Module] = OrderedDict(
            conv0=nn.Conv3d(1, 32, (1, 7, 7), (1, 2, 2), (0, 3, 3), bias=False),
            norm0=nn.BatchNorm3d(32),
            relu0=nn.ReLU(inplace=True),
        )
        widths = (32, 64, 32), (32, 112, 64), (64, 224, 128), (128, 448, 256)
        for number, (inputs, middle, outputs) in enumerate(widths, start=1):
            factors = OrderedDict(
                spatial=nn.Conv3d(inputs, middle, (1, 3, 3), (1, 2, 2), (0, 1, 1), bias=False),
                norm=nn.BatchNorm3d(middle),
                relu=nn.ReLU(inplace=True),
                temporal=nn.Conv3d(middle, outputs, (3, 1, 1), (2, 1, 1), (1, 0, 0), bias=False),
            )
            layers[f"conv{number}"] = nn.Sequential(factors)
            layers[f"norm{number}"], layers[f"relu{number}"] = nn.BatchNorm3d(outputs), nn.ReLU(inplace=True)
        self.backbone = nn.Sequential(layers)
        self.size, self.label_head = nn.Linear(2, 256, bias=False), nn.Linear(256, labels)

    def forward(self, clips: Tensor, sizes: Tensor) -> Tensor:
        return self.label_head(self.backbone(clips[:, None]).mean(dim=(2, 3, 4)) + self.size(sizes))


class DWFN(nn.Module):
    def __init__(self, labels: int, width: int = WIDTH) -> None:
        super().__init__()
        self.backbone = _pooled_convolutions(3, 4, 16, 32, 64, 128)
        self.bmode_backbone = _pooled_convolutions(2, 1, 16, 32, 64, 128)
        self.fusion, self.size = nn.Linear(256, width), nn.Linear(2, width, bias=False)
        self.label_head, self.dropout = nn.Linear(width, labels), nn.Dropout(0.1)

    def forward(self, clips: Tensor, bmode: Tensor, sizes: Tensor) -> Tensor:
        """`clips` is [batch, 4, time, height, width], and `bmode` is [batch, 1, height, width]."""
        features = self.backbone(clips).mean(dim=(2, 3, 4)), self.bmode_backbone(bmode).mean(dim=(2, 3))
        return self.label_head(self.dropout((self.fusion(torch.cat(features, dim=1)) + self.size(sizes)).relu()))


def training_step(name: str, frames: int, size: int, batch: int) -> tuple[nn.Module, tuple[Tensor, ...]]:
    sizes = torch.rand(batch, 2)
    if name == "dwfn":
        return DWFN(4), (torch.rand(batch, 4, frames, size, size), torch.rand(batch, 1, size, size), sizes)
    return {"c3d": C3D, "r2plus1d": R2Plus1D}[name](4), (torch.rand(batch, frames, size, size), sizes)
