"""HiTAN (Wan et al., IEEE TMI 2021, doi 10.1109/TMI.2021.3063421) in PyTorch, held equal to hitan-jax by its tests.

This file stands alone: it needs PyTorch and safetensors, and no JAX. Research software, not a medical device.

    scorer = load("hitan.safetensors")
    probabilities = scorer(clips, sizes)
    dict(zip(scorer.labels, probabilities.labels[0].tolist()))

`Scorer.forward` describes the inputs. `scorer.network` is the trainable module.
"""

import hashlib
import json
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch.nn import functional

FEATURES = {"none": 21 * 32, "dinov2-small": 768, "resnet18": 512}
"""Of a frame, by encoder."""


class Outputs(NamedTuple):
    """What an ablation lacks is None."""

    label_logits: Tensor
    group_logits: Tensor | None
    frame_scores: Tensor | None
    selected: Tensor | None


class ConvolutionBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, pool: bool) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(outputs)
        self.pool = pool

    def forward(self, maps: Tensor) -> Tensor:
        maps = self.norm(self.conv(maps))
        # Pooling and ReLU commute, and this order rectifies a quarter as much.
        return functional.relu(functional.max_pool2d(maps, 2) if self.pool else maps, inplace=True)


class Backbone(nn.Sequential):
    def __init__(self) -> None:
        super().__init__()
        channels = (1, 8, 8, 16, 16, 32, 32)
        for number in range(1, 7):
            self.add_module(f"conv{number}", ConvolutionBlock(channels[number - 1], channels[number], number in (2, 4)))

    def forward(self, frames: Tensor) -> Tensor:
        """[frames, 1, height, width] -> [frames, 672], ordered by pyramid level, then channel, row and column."""
        maps = super().forward(frames)
        return torch.cat([_adaptive_max_pool(maps, level).flatten(1) for level in (4, 2, 1)], dim=1)


def _adaptive_max_pool(maps: Tensor, level: int) -> Tensor:
    height, width = maps.shape[-2:]
    if height % level == 0 and width % level == 0:  # the same result, from a quicker kernel
        return functional.max_pool2d(maps, (height // level, width // level))
    if torch.compiler.is_exporting():  # ONNX has no adaptive pooling
        return _adaptive_maxima(_adaptive_maxima(maps, level, 2), level, 3)
    return functional.adaptive_max_pool2d(maps, level)


def _adaptive_maxima(maps: Tensor, level: int, axis: int) -> Tensor:
    length = maps.shape[axis]
    edges = [(index * length // level, -(-(index + 1) * length // level)) for index in range(level)]
    return torch.stack([maps.narrow(axis, start, end - start).amax(axis) for start, end in edges], dim=axis)


class Projection(nn.Module):
    def __init__(self, width: int, biases: bool, dropout: float, first_gain: float = 1.0) -> None:
        super().__init__()
        self.linear = nn.Linear(width, width, bias=biases)
        self.norm = nn.LayerNorm(width)
        self.dropout = nn.Dropout(dropout)
        nn.init.constant_(self.norm.weight, first_gain)

    def forward(self, values: Tensor) -> Tensor:
        return self.dropout(self.norm(self.linear(values)))


class NonLocal(nn.Module):
    """Eq. 1-2 and 6-7."""

    def __init__(self, width: int, biases: bool, dropout: float) -> None:
        super().__init__()
        self.U = Projection(width, biases, dropout, first_gain=width**-0.5)
        self.V, self.P, self.H = (Projection(width, biases, dropout) for _ in range(3))

    def forward(self, frames: Tensor, prior: Tensor | None = None) -> Tensor:
        logits = self.U(frames) @ self.V(frames).transpose(1, 2)
        attention = torch.softmax(logits if prior is None else logits + prior.unsqueeze(1), dim=-1)
        return frames + self.H(attention @ self.P(frames))


class NLTA(nn.Module):
    def __init__(self, width: int, biases: bool, dropout: float) -> None:
        super().__init__()
        self.attend = NonLocal(width, biases, dropout)

    def forward(self, frames: Tensor) -> Tensor:
        return self.attend(frames).mean(dim=1)


class LGTA(nn.Module):
    def __init__(self, width: int, biases: bool, dropout: float, straight_through: bool, reach: str) -> None:
        super().__init__()
        self.F = nn.Linear(width, width, bias=biases)
        self.attend = NonLocal(width, biases, dropout)
        self.straight_through, self.reach = straight_through, reach

    def forward(self, frames: Tensor, guide: Tensor, d: int) -> tuple[Tensor, Tensor, Tensor]:
        logits = (frames * self.F(guide).unsqueeze(1)).sum(dim=-1)
        scores = torch.softmax(logits, dim=-1)
        # A frame's rank is the number of frames that beat it. A tie goes to the earlier one.
        own, other, times = (
            logits.unsqueeze(2),
            logits.unsqueeze(1),
            torch.arange(logits.shape[1], device=logits.device),
        )
        selected = ((other > own) | ((other == own) & (times.unsqueeze(0) < times.unsqueeze(1)))).sum(dim=-1) < d
        nudge = scores - scores.detach() if self.straight_through and self.training else torch.zeros_like(scores)
        updated = self.attend(frames, None if self.reach == "local-global" else nudge.where(selected, -torch.inf))
        if self.reach == "global-local":
            return updated.mean(dim=1), scores, selected
        return ((selected.to(scores.dtype) + nudge).unsqueeze(-1) * updated).sum(dim=1) / d, scores, selected


class GRU(nn.Module):
    """Eq. 9-12. `nn.GRUCell` is another function: it resets after the matrix, and outputs h rather than o."""

    def __init__(self, width: int, biases: bool) -> None:
        super().__init__()
        self.Wz, self.Uz, self.Wr, self.Ur, self.Wo, self.Uo = (nn.Linear(width, width, bias=biases) for _ in range(6))

    def forward(self, x: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
        update = torch.sigmoid(self.Wz(x) + self.Uz(h))
        reset = torch.sigmoid(self.Wr(x) + self.Ur(h))
        output = torch.tanh(self.Wo(x) + self.Uo(reset * h))
        return output, (1 - update) * h + update * output


class RunningStandardiser(nn.Module):
    running_mean: Tensor
    running_var: Tensor

    def __init__(self, features: int) -> None:
        super().__init__()
        self.register_buffer("running_mean", torch.zeros(features))
        self.register_buffer("running_var", torch.ones(features))

    def forward(self, values: Tensor) -> Tensor:
        if self.training:
            errors = (values - self.running_mean).detach()
            self.running_mean += 0.05 * errors.mean(dim=0)
            self.running_var += 0.05 * (errors.square().mean(dim=0) - self.running_var)
        return (values - self.running_mean) * torch.rsqrt(self.running_var + 0.01)


class Timing(nn.Module):
    """Not in the paper: each frame's phase, and the time-intensity curves of three rings of the crop."""

    def __init__(self, width: int, has_pixels: bool) -> None:
        super().__init__()
        self.code, self.change = nn.Linear(8, width, bias=False), _starting_at_zero(8, width)
        if has_pixels:
            self.standardiser, self.curves = RunningStandardiser(37), _starting_at_zero(37, width)

    def forward(self, frames: Tensor, times: Tensor, clips: Tensor | None) -> Tensor:
        nearness = -(torch.asinh(times).unsqueeze(-1) / 0.75 - torch.arange(8, device=times.device)).square()
        phases = nearness.softmax(dim=-1)
        frames = frames + self.code(phases) + self.change(10 * phases) * (frames - frames.mean(dim=1, keepdim=True))
        if clips is None:
            return frames
        rows, columns = ((2 * torch.arange(length).to(times) + 1) / length - 1 for length in clips.shape[2:])
        radii = (rows.unsqueeze(1).square() + columns.square()).sqrt().flatten()
        rings = torch.stack([radii < 0.6, (radii >= 0.6) & (radii < 0.95), radii >= 0.95], dim=1).to(times)
        curves = nearness.softmax(dim=1).transpose(1, 2) @ (clips.flatten(2) @ (25.5 * rings / rings.sum(dim=0)))
        steps, heights = curves[:, 1:] - curves[:, :-1], curves[..., :-1] - curves[..., -1:]
        shapes = self.standardiser(torch.cat([steps.flatten(1), heights.flatten(1)], dim=1))
        return frames + self.curves(2 * shapes).unsqueeze(1)


class Standardiser(nn.Module):
    """Takes the backbone's place for a frozen encoder's features."""

    running_mean: Tensor
    weight: Tensor

    def __init__(self, features: int) -> None:
        super().__init__()
        self.register_buffer("running_mean", torch.zeros(features))
        self.register_buffer("weight", torch.ones(features))

    def forward(self, features: Tensor) -> Tensor:
        kept = functional.dropout(torch.ones_like(features[:, :1]), 0.5, self.training)
        return (features - self.running_mean) * self.weight * kept


class Probe(nn.Module):
    """Blends in a logistic regression on a clip's mean features."""

    weight: Tensor
    bias: Tensor
    share: Tensor

    def __init__(self, features: int, labels: int) -> None:
        super().__init__()
        for name, shape in ("weight", (labels, features)), ("bias", (labels,)), ("share", (1,)):
            self.register_buffer(name, torch.zeros(shape))

    def forward(self, features: Tensor, logits: Tensor) -> Tensor:
        own = functional.linear(features.mean(dim=1).flatten(1), self.weight, self.bias)
        return (1 - self.share) * logits + self.share * own


def _starting_at_zero(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias=False)
    nn.init.zeros_(layer.weight)
    return layer


class Describer(nn.Module):
    """From frames to their descriptors."""

    def __init__(self, width: int = 128, use_size: bool = True, encoder: str = "none") -> None:
        super().__init__()
        self.has_pixels, self.features = encoder == "none", FEATURES[encoder]
        self.backbone = self.new_backbone()
        self.descriptor = nn.Linear(self.features, width)
        self.size = _starting_at_zero(2, width) if use_size else None

    def new_backbone(self) -> nn.Module:
        return Backbone() if self.has_pixels else Standardiser(self.features)

    def encode(self, backbone: nn.Module, clips: Tensor) -> Tensor:
        if not self.has_pixels:
            return backbone(clips)
        return backbone(clips.flatten(0, 1).unsqueeze(1)).unflatten(0, clips.shape[:2])

    def describe(self, clips: Tensor, sizes: Tensor) -> Tensor:
        descriptors = self.descriptor(self.encode(self.backbone, clips))
        return descriptors if self.size is None else descriptors + self.size(sizes).unsqueeze(1)


class HiTAN(Describer):
    """The keywords are those of `hitan_jax.settings.Architecture`, some of which are about other things."""

    def __init__(
        self,
        labels: int,
        groups: int,
        *,
        frames: int = 20,
        selected_frames: int = 7,
        width: int = 128,
        dropout: float = 0.1,
        selection: str = "straight-through",
        use_size: bool = True,
        biases: bool = False,
        second_level: str = "local-global",
        use_time: bool = False,
        use_bmode: bool = False,
        encoder: str = "none",
        **_: Any,
    ) -> None:
        super().__init__(width, use_size, encoder)
        self.frames, self.selected_frames, self.second_level = frames, selected_frames, second_level
        self.use_time, self.use_bmode = use_time, use_bmode
        if use_bmode:
            self.bmode_backbone = self.new_backbone()
            self.bmode_descriptor = nn.Linear(self.features, width, bias=False)
        if use_time:
            self.time = Timing(width, self.has_pixels)
        self.dropout = nn.Dropout(dropout)
        self.nlta = NLTA(width, biases, dropout)
        self.lgta: nn.Module
        if second_level == "global-global":
            self.lgta = NLTA(width, biases, dropout)
        elif second_level != "none":
            self.lgta = LGTA(width, biases, dropout, selection == "straight-through", second_level)
        if second_level != "none":
            self.gru, self.group_head = GRU(width, biases), nn.Linear(width, groups)
        self.label_head = nn.Linear(width, labels)
        if not self.has_pixels:
            self.probe = Probe(self.features * (1 + use_bmode), labels)

    def forward(self, clips: Tensor, sizes: Tensor, d: int | None = None, times: Tensor | None = None) -> Outputs:
        """`clips` is [batch, frames, height, width] in [0, 1]. `Scorer.forward` describes the other inputs."""
        contrast = clips[..., 0] if self.use_bmode else clips
        descriptors = self.describe(contrast, sizes)
        if self.use_bmode:
            descriptors = descriptors + self.bmode_descriptor(self.encode(self.bmode_backbone, clips[..., 1]))
        if self.use_time:
            descriptors = self.time(descriptors, times, contrast if self.has_pixels else None)
        outputs = self.classify(self.dropout(descriptors), min(d or self.selected_frames, clips.shape[1]))
        return outputs if self.has_pixels else outputs._replace(label_logits=self.probe(clips, outputs.label_logits))

    def classify(self, descriptors: Tensor, d: int) -> Outputs:
        overall = self.nlta(descriptors)
        if self.second_level == "none":
            return Outputs(self.label_head(overall), None, None, None)
        coarse, state = self.gru(overall, torch.zeros_like(overall))
        if self.second_level == "global-global":
            local, scores, selected = self.lgta(descriptors), None, None
        else:
            local, scores, selected = self.lgta(descriptors, coarse, d)
        fine, _ = self.gru(local, state)
        return Outputs(self.label_head(fine), self.group_head(coarse), scores, selected)


def joint_loss(outputs: Outputs, labels: Tensor, groups: Tensor, coarse_weight: float = 0.25) -> Tensor:
    """Eq. 13."""
    coarse = 0 if outputs.group_logits is None else functional.cross_entropy(outputs.group_logits, groups)
    return coarse_weight * coarse + functional.cross_entropy(outputs.label_logits, labels)


class Probabilities(NamedTuple):
    labels: Tensor
    """[batch, labels]."""
    groups: Tensor
    """[batch, groups]: the sum over each group's labels, which is what hitan-jax reports."""
    coarse: Tensor | None
    """[batch, groups]: the group head's own, which NL-TAN lacks."""


class Scorer(nn.Module):
    """From stored clips to probabilities. `settings` is the `model` entry of an export's metadata."""

    membership: Tensor

    def __init__(self, settings: dict[str, Any], state: dict[str, Tensor]) -> None:
        super().__init__()
        self.settings, hierarchy = settings, settings["hierarchy"]
        self.labels, self.groups = list(hierarchy["labels"]), list(hierarchy["groups"])
        self.network = HiTAN(len(self.labels), len(self.groups), **settings["architecture"])
        self.network.load_state_dict(state)
        self.needs_sizes = self.network.size is not None and settings["size_unit"] is not None
        self.register_buffer("membership", torch.eye(len(self.groups))[list(hierarchy["parents"])])
        self.eval().requires_grad_(False)

    def forward(self, clips: Tensor, sizes: Tensor | None = None, times: Tensor | None = None) -> Probabilities:
        """`clips` is uint8 [batch, key frames, size, size], cut as `settings["preprocessing"]` says.

        `sizes` is [batch, 2]: the natural log of each crop's height and width before resizing, in
        `settings["size_unit"]`. It is read only if `needs_sizes`. `hitan prepare --npz` writes both arrays.

        With `use_time`, `times` holds the seconds since the contrast's arrival of each frame in `clips`. With
        `use_bmode`, `clips` has a last axis of the contrast and the B-mode view. With an `encoder`, `clips` holds its
        float32 features of the frames that `frame_indices` names, as [batch, frames, features].
        """
        network, kind = self.network, self.membership.dtype
        wanted, shape = self.clip_format()
        first = 2 if network.has_pixels else 1  # any number of key frames will do
        if clips.dtype != wanted or clips.shape[first:] != shape[first - 1 :]:
            raise ValueError(f"clips must be {wanted}, each of shape {shape}, not {clips.dtype} {clips.shape}")
        if not self.needs_sizes:
            sizes = self.membership.new_zeros(clips.shape[0], 2)
        if sizes is None or sizes.shape != (clips.shape[0], 2):
            raise ValueError(f"sizes must be [batch, 2]: log height and width in {self.settings['size_unit']}")
        if network.use_time and (times is None or times.shape != clips.shape[:2]):
            raise ValueError(f"times must be [batch, {clips.shape[1]}]: seconds since the contrast's arrival")
        sampled = torch.tensor(frame_indices(clips.shape[1], network.frames), device=clips.device)
        frames = clips.index_select(1, sampled).to(kind) / (255 if network.has_pixels else 1)
        times = times.index_select(1, sampled).to(kind) if network.use_time and times is not None else None
        outputs = network(frames, sizes.to(kind), times=times)
        labels = outputs.label_logits.softmax(dim=-1)
        coarse = None if outputs.group_logits is None else outputs.group_logits.softmax(dim=-1)
        return Probabilities(labels, labels @ self.membership, coarse)

    def clip_format(self) -> tuple[torch.dtype, tuple[int, ...]]:
        """The type and shape of one case's `clips`."""
        network, settings, views = self.network, self.settings["preprocessing"], [2] * self.network.use_bmode
        if network.has_pixels:
            return torch.uint8, (settings["key_frames"], settings["size"], settings["size"], *views)
        return self.membership.dtype, (network.frames, network.features, *views)


def frame_indices(key_frames: int, frames: int) -> list[int]:
    """Spreads `frames` evenly from the first key frame to the last, rounding halves up."""
    gaps = max(1, frames - 1)
    return [(2 * index * (key_frames - 1) + gaps) // (2 * gaps) for index in range(frames)]


def load(path: Path | str) -> Scorer:
    """Opens what `hitan port export --to torch` wrote."""
    with safe_open(path, "pt") as file:
        metadata, names = file.metadata() or {}, file.keys()
        state = {name: file.get_tensor(name) for name in names}
    if (metadata.get("format"), metadata.get("format_version")) != ("hitan-export", "1"):
        raise ValueError(f"{path} is not a hitan-export of format version 1. Use the twin that came with it.")
    if checksum := metadata.get("sha256"):  # taken of the file with zeros in its own place
        unsealed = Path(path).read_bytes().replace(checksum.encode(), b"0" * 64)
        if hashlib.sha256(unsealed).hexdigest() != checksum:
            raise ValueError(f"{path} is damaged, or has been changed since it was exported.")
    return Scorer(json.loads(metadata["model"]), state)
