"""TSN and TSM in PyTorch. TSN is handed its flow, which our own step computes."""

import torch
from torch import Tensor, nn

from hitan_jax.porting.peers.resnet import ResNet18

STREAMS = {"tsn": {"frame": 1, "difference": 1, "flow": 2}, "tsm": {"frame": 1}}


class SegmentNetwork(nn.Module):
    def __init__(self, name: str, segments: int, labels: int = 4, width: int = 512, dropout: float = 0.5) -> None:
        super().__init__()
        self.channels, shifted = list(STREAMS[name].values()), segments if name == "tsm" else None
        self.backbone = nn.ModuleDict({key: ResNet18(n, width // 8, shifted) for key, n in STREAMS[name].items()})
        self.dropout = nn.Dropout(dropout)
        self.size = nn.Linear(2, width * len(self.backbone), bias=False)
        self.label_head = nn.Linear(width * len(self.backbone), labels)

    def forward(self, clips: Tensor, sizes: Tensor) -> Tensor:
        """`clips` are [batch, segments, channels, height, width]."""
        inputs = clips.flatten(0, 1).split(self.channels, dim=1)
        features = torch.cat([stream(each) for stream, each in zip(self.backbone.values(), inputs, strict=True)], dim=1)
        features = self.dropout(features).unflatten(0, clips.shape[:2]) + self.size(sizes)[:, None]
        return self.label_head(features).mean(dim=1) / len(self.backbone)


def training_step(name: str, frames: int, size: int, batch: int) -> tuple[nn.Module, tuple[Tensor, ...]]:
    twin = SegmentNetwork(name, frames)
    return twin, (torch.rand(batch, frames, sum(twin.channels), size, size), torch.rand(batch, 2))
