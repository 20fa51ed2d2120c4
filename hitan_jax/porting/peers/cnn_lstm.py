"""CNN-LSTM in PyTorch, with the stock LSTM."""

import torch
from torch import Tensor, nn

from hitan_jax.porting.twin import Describer

WIDTH = 64


class CNNLSTM(Describer):
    def __init__(self, labels: int, width: int = 128, dropout: float = 0.1) -> None:
        super().__init__(width)
        self.norm = nn.BatchNorm1d(width)
        self.dropout = nn.Dropout(dropout)
        self.lstm = nn.LSTM(width, WIDTH, num_layers=2, batch_first=True, dropout=dropout)
        self.label_head = nn.Linear(WIDTH, labels)

    def forward(self, clips: Tensor, sizes: Tensor) -> Tensor:
        hidden, _ = self.lstm(self.dropout(self.norm(self.describe(clips, sizes).mT).mT))
        return self.label_head(hidden.mean(dim=1))


def training_step(name: str, frames: int, size: int, batch: int) -> tuple[nn.Module, tuple[Tensor, ...]]:
    return CNNLSTM(labels=4), (torch.rand(batch, frames, size, size), torch.rand(batch, 2))
