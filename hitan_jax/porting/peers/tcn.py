"""TCN in PyTorch, from stock convolutions."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from hitan_jax.porting.twin import Describer

WIDTH = 64


class CausalBlock(nn.Module):
    def __init__(self, inputs: int, dilation: int, dropout: float) -> None:
        super().__init__()
        self.conv1, self.conv2 = (nn.Conv1d(each, WIDTH, 2, dilation=dilation) for each in (inputs, WIDTH))
        self.shortcut = nn.Identity() if inputs == WIDTH else nn.Conv1d(inputs, WIDTH, 1)
        self.dropout, self.dilation = nn.Dropout(dropout), dilation

    def forward(self, frames: Tensor) -> Tensor:
        values = frames
        for convolution in self.conv1, self.conv2:
            values = self.dropout(convolution(functional.pad(values, (self.dilation, 0))).relu())
        return (values + self.shortcut(frames)).relu()


class TCN(Describer):
    def __init__(self, labels: int, width: int = 128, dropout: float = 0.2) -> None:
        super().__init__(width)
        self.dropout, self.tcn = nn.Dropout(dropout), nn.Sequential()
        for number, inputs in enumerate((width, WIDTH, WIDTH)):
            self.tcn.add_module(f"block{number + 1}", CausalBlock(inputs, 2**number, dropout))
        self.label_head = nn.Linear(WIDTH, labels)

    def forward(self, clips: Tensor, sizes: Tensor) -> Tensor:
        return self.label_head(self.tcn(self.dropout(self.describe(clips, sizes)).transpose(1, 2)).mean(dim=2))


def training_step(name: str, frames: int, size: int, batch: int) -> tuple[nn.Module, tuple[Tensor, ...]]:
    return TCN(labels=4), (torch.rand(batch, frames, size, size), torch.rand(batch, 2))
