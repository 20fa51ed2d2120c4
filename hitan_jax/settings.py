"""Settings, with the paper's values as defaults. This module imports no JAX, so that `--help` is quick."""

import math
import re
from dataclasses import dataclass
from typing import Literal


def _require(settings: object, name: str, least: float, below: float = math.inf) -> None:
    value = getattr(settings, name)
    if not least <= value < below:
        upper = "" if below == math.inf else f" and below {below}"
        raise ValueError(f"--{name.replace('_', '-')} must be at least {least}{upper}, not {value}")


@dataclass(frozen=True)
class Architecture:
    """The network."""

    frames: int = 20
    """T, the frames sampled from each clip."""
    selected_frames: int = 7
    """D, the frames that the second level attends from. The default is cut to --frames."""
    width: int = 128
    """d, the length of a frame's descriptor."""
    dropout: float = 0.1
    """The share of activations dropped in training."""
    selection: Literal["straight-through", "hard"] = "straight-through"
    """Whether a gradient reaches the frame scores. `hard` is the paper as printed, where F never learns."""
    use_size: bool = True
    """Give the network the crop's height and width, which resizing erases."""
    biases: bool = False
    """Add biases to the attention and GRU matrices. The paper's equations have none; other people's code may."""
    second_level: Literal["local-global", "local-local", "global-global", "global-local", "none"] = "local-global"
    """From which frames the second level attends, and to which. All but the first are the paper's ablations."""
    use_time: bool = False
    """Give the network each frame's time since the contrast arrived."""
    use_bmode: bool = False
    """Give the network the B-mode crop too."""
    use_watershed: bool = True
    """Give DWFN the runoff maps and their optical flow."""
    encoder: Literal["none", "dinov2-small", "resnet18"] = "none"
    """A frozen public encoder to use in place of HiTAN's backbone."""
    encoder_size: int = 224
    """The height and width to which frames are resized for the encoder."""
    encoder_sha256: str = ""
    """The digest that the encoder's weights must have. It is recorded with the model."""

    def __post_init__(self) -> None:
        _require(self, "frames", 1, 1025)
        _require(self, "selected_frames", 1, self.frames + 1)
        _require(self, "width", 2, 4097)
        _require(self, "dropout", 0, 1)
        _require(self, "encoder_size", 28, 519)
        if not re.fullmatch("([0-9a-f]{64})?", self.encoder_sha256):  # it names a file
            raise ValueError("--encoder-sha256 must be 64 lower-case hexadecimal digits")


@dataclass(frozen=True)
class Recipe:
    """How the network is trained."""

    epochs: int = 50
    """Passes over the training cases. The warm-up ends at 10% of them and the rate drops at 80%, at most 5 and 10."""
    batch_size: int = 10
    """Cases per step."""
    learning_rate: float = 1e-3
    """The first rate. For HiTAN it later drops to a tenth."""
    coarse_weight: float = 0.25
    """λd, the weight of the loss on groups."""
    augment: bool = True
    """Shift the first frame at random, and flip or turn each clip."""
    pretrain_epochs: int = 0
    """Epochs as an auto-encoder on the fold's training cases, after which the backbone learns ten times slower."""

    def __post_init__(self) -> None:
        _require(self, "epochs", 1, 100_000)
        _require(self, "batch_size", 1, 4097)
        _require(self, "learning_rate", 0)
        _require(self, "coarse_weight", 0)
        _require(self, "pretrain_epochs", 0, 100_000)

    @property
    def warm_up_epochs(self) -> int:
        """The epochs in which every frame is selected."""
        return min(5, (self.epochs + 5) // 10)


@dataclass(frozen=True)
class Execution:
    """Where and how the work is run."""

    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """The backbone's activations in training. `auto` is bfloat16 on a GPU and float32 on a CPU."""
    parallel: Literal["auto", "none", "folds", "batch"] = "auto"
    """With several devices: use one, spread the folds, or split each batch. `auto` spreads folds if it can."""
    together: Literal["auto", "no", "vmap"] = "auto"
    """How the folds on one device train at once. `auto` is `vmap` on a GPU for up to a million weights, else `no`."""
    convolution: Literal["auto", "kernels", "plain", "packed"] = "auto"
    """How the backbone is computed. `auto` is `packed` on a GPU, `kernels` on a CPU in float32, or else `plain`."""
    resident_mb: int | None = None
    """The largest cohort that stays on the device; a larger one streams. By default 1,024 on a CPU and a third of
    a GPU's memory."""
    checkpoint_seconds: float = 45.0
    """The time between checkpoints, which are written at the end of an epoch."""
    profile: bool = False
    """Trace a few real steps into the first fold's `profile` folder."""
    distributed: bool = False
    """Join other processes as one job, found through Slurm, Open MPI or the next three flags."""
    coordinator: str | None = None
    """HOST:PORT of the first process."""
    processes: int | None = None
    """The number of processes."""
    process: int | None = None
    """This process's number, from 0."""

    def __post_init__(self) -> None:
        _require(self, "checkpoint_seconds", 0)
        if self.resident_mb is not None:
            _require(self, "resident_mb", 0)
        if self.convolution == "kernels" and self.precision == "bfloat16":
            raise ValueError("--convolution kernels computes in float32, so it cannot go with --precision bfloat16")
        given = [flag is not None for flag in (self.coordinator, self.processes, self.process)]
        if any(given) and not all(given):
            raise ValueError("--coordinator, --processes and --process go together")
        if self.processes is not None:
            _require(self, "processes", 1)
            _require(self, "process", 0, self.processes)

    def result_settings(self) -> dict[str, str]:
        """The settings that change results by more than rounding, and so must match when a run continues."""
        return {"precision": self.precision}
