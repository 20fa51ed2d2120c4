"""The methods that `--model` can name. Their code is imported only when one is used."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from experiments.methods.interface import Family

VARIATIONS = ("second_level", "use_time", "use_bmode", "encoder")
"""Settings that make another method, so that one which ignored them would mislead."""
OF_HITAN = ("coarse_weight", "selected_frames", "selection", "biases")
OF_SOME_NETWORKS = (*OF_HITAN, "use_watershed")
_NO_BACKBONE = ("init", "pretrain_epochs")


@dataclass(frozen=True)
class MethodEntry:
    title: str
    """Its name in reports."""
    code: str
    """`module:name` of its `Family`, or of its `Task` if it is a network that reads only the clips."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """The settings in which it differs from HiTAN. A typed flag overrules them."""
    is_network: bool = False
    """Whether the architecture and the recipe apply to it. Every process of a job then takes part in its training."""
    refuses: tuple[str, ...] = _NO_BACKBONE
    """The settings of most networks that it has no way to honour."""
    takes: tuple[str, ...] = ()
    """Which of `VARIATIONS` and `OF_SOME_NETWORKS` it has."""
    reads_curves: bool = False
    """Whether it depends on a mask's shape and on the cine's clock, which the crops do not show."""

    @property
    def selects_frames(self) -> bool:
        """Whether D means anything to it."""
        return "selected_frames" in self.takes

    @property
    def family(self) -> Family:
        found = resolve_name(self.code)
        if not isinstance(found, type):
            return found
        from experiments.methods.network import NetworkFamily

        return NetworkFamily(found)


def _network(
    title: str, code: str, refuses: tuple[str, ...] = (), takes: tuple[str, ...] = (), **defaults: Any
) -> MethodEntry:
    return MethodEntry(title, code, defaults, True, refuses, takes)


def _hitan(title: str, **defaults: Any) -> MethodEntry:
    return _network(title, "experiments.methods.hitan:HITAN", takes=(*VARIATIONS, *OF_HITAN), **defaults)


_ENCODED: dict[str, Any] = {"encoder": "dinov2-small", "size": 224, "frames": 8, "selected_frames": 3}
_SEGMENTS: dict[str, Any] = {
    "size": 224,
    "frames": 4,
    "selected_frames": 4,
    "width": 512,
    "dropout": 0.5,
    "batch_size": 4,
    "learning_rate": 0.01,
}

METHODS = {
    "hitan": _hitan("HiTAN"),
    "hitan-time": _hitan("HiTAN-time", use_time=True),
    "hitan-dual": _hitan("HiTAN-dual", use_bmode=True),
    "hitan-time-dual": _hitan("HiTAN-time-dual", use_time=True, use_bmode=True),
    "hitan-pretrained": _hitan("HiTAN-pretrained", **_ENCODED, epochs=20, learning_rate=3e-4),
    "auto": _network(
        "Auto", "experiments.methods.auto:AUTO", _NO_BACKBONE, ("encoder", *OF_HITAN), encoder="dinov2-small"
    ),
    "nl-tan": _hitan("NL-TAN", second_level="none"),
    "ll-hcn": _hitan("LL-HCN", second_level="local-local"),
    "gg-hcn": _hitan("GG-HCN", second_level="global-global"),
    "gl-hcn": _hitan("GL-HCN", second_level="global-local"),
    "svm-a": MethodEntry("SVM-A", "experiments.methods.classical.rivals:SVM_A", reads_curves=True),
    "svm-a-p": MethodEntry("SVM-A-P", "experiments.methods.classical.rivals:SVM_A_P", reads_curves=True),
    "mkl": MethodEntry("MKL", "experiments.methods.classical.rivals:MKL"),
    "dcca": _network(
        "DCCA",
        "experiments.methods.classical.dcca:DCCA",
        (*_NO_BACKBONE, "frames", "width", "dropout", "augment"),
        batch_size=100,
    ),
    "c3d": _network("C3D", "hitan_jax.networks.c3d:C3DTask", epochs=30, learning_rate=0.003, dropout=0.2),
    "r2plus1d": _network(
        "R2Plus1D", "hitan_jax.networks.r2plus1d:R2Plus1DTask", ("width", "dropout"), epochs=40, batch_size=8
    ),
    "tcn": _network("TCN", "hitan_jax.networks.tcn:TCNTask", epochs=40, dropout=0.2),
    "cnn-lstm": _network(
        "CNN-LSTM", "hitan_jax.networks.cnn_lstm:CNNLSTMTask", epochs=40, batch_size=8, learning_rate=0.005
    ),
    "tsn": _network("TSN", "hitan_jax.networks.segments:TSNTask", **_SEGMENTS),
    "tsm": _network("TSM", "hitan_jax.networks.segments:TSMTask", **_SEGMENTS),
    "dwfn": _network(
        "DWFN (reconstruction)",
        "experiments.methods.dwfn:DWFN",
        ("pretrain_epochs",),
        ("use_bmode", "use_watershed"),
        epochs=200,
        learning_rate=1e-4,
        use_bmode=True,
    ),
    "probe": MethodEntry(
        "Linear probe", "experiments.methods.pretrained.probe:PROBE", _ENCODED, takes=("encoder", "use_bmode")
    ),
    "majority": MethodEntry("Majority label", "experiments.methods.baselines:MAJORITY"),
    "size": MethodEntry("Size alone", "experiments.methods.baselines:SIZE"),
    "thumbnail": MethodEntry("Thumbnail", "experiments.methods.baselines:THUMBNAIL"),
    "acquisition": MethodEntry("Acquisition", "experiments.methods.acquisition:ACQUISITION"),
}
SIMPLE_BASELINES = ("majority", "size", "thumbnail", "acquisition")
"""These stand beside the model in every report whose cohort supports them."""


def method_title(name: str, size_unit: str | None) -> str:
    return METHODS[name].title + (" (no sizes)" if name == "size" and size_unit is None else "")
