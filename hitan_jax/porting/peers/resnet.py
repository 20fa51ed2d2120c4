"""ResNet-18 in PyTorch, with the names of timm and torchvision, and TSM's shift as its authors wrote it."""

import torch
from torch import Tensor, nn


def temporal_shift(maps: Tensor, segments: int) -> Tensor:
    clips, share = maps.unflatten(0, (-1, segments)), maps.shape[1] // 8
    shifted = torch.zeros_like(clips)
    shifted[:, :-1, :share] = clips[:, 1:, :share]
    shifted[:, 1:, share : 2 * share] = clips[:, :-1, share : 2 * share]
    shifted[:, :, 2 * share :] = clips[:, :, 2 * share :]
    return shifted.flatten(0, 1)


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, shifted_segments: int | None) -> None:
        super().__init__()
        self.segments, stride = shifted_segments, outputs // inputs
        self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs)
        self.downsample = nn.Sequential()
        if stride > 1:
            self.downsample.extend([nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)])

    def forward(self, maps: Tensor) -> Tensor:
        branch = temporal_shift(maps, self.segments) if self.segments else maps
        branch = self.bn2(self.conv2(self.bn1(self.conv1(branch)).relu_()))
        return (branch + self.downsample(maps)).relu_()


class ResNet18(nn.Module):
    """Gives the mean of the last maps."""

    def __init__(self, inputs: int = 3, first: int = 64, shifted_segments: int | None = None) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(inputs, first, 7, 2, 3, bias=False), nn.BatchNorm2d(first)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(Block(a * first, b * first, shifted_segments), Block(b * first, b * first, shifted_segments))
            for a, b in [(1, 1), (1, 2), (2, 4), (4, 8)]
        )

    def forward(self, images: Tensor) -> Tensor:
        maps = nn.functional.max_pool2d(self.bn1(self.conv1(images)).relu_(), 3, 2, 1)
        return self.layer4(self.layer3(self.layer2(self.layer1(maps)))).mean(dim=(2, 3))
