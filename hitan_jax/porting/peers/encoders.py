"""The frozen encoders' features, as PyTorch computes them."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from hitan_jax.porting.peers.resnet import ResNet18


def open_model(name: str, weights: Path) -> nn.Module:
    """DINOv2 is its publisher's own class. ResNet-18 is our twin, since timm needs torchvision."""
    if name == "resnet18":
        model: Any = ResNet18()
        model.load_state_dict({key: each for key, each in load_file(weights).items() if not key.startswith("fc.")})
        return model.eval()
    from transformers import Dinov2Config, Dinov2Model

    config = Dinov2Config(hidden_size=384, num_attention_heads=6, image_size=518)
    return Dinov2Model.from_pretrained(None, config=config, state_dict=load_file(weights)).eval()


@torch.inference_mode()
def features(name: str, model: nn.Module, frames: Tensor, size: int) -> Tensor:
    """From uint8 frames of [frames, height, width]."""
    grey = nn.functional.interpolate(frames[:, None] / 255, (size, size), mode="bicubic", antialias=True)
    mean, deviation = grey.new_tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[:, :, None, None]
    outputs = model((grey - mean) / deviation)
    if name == "resnet18":
        return outputs
    return torch.cat([outputs.last_hidden_state[:, 0], outputs.last_hidden_state[:, 1:].mean(dim=1)], dim=1)
