"""`hitan port`: weights to PyTorch or ONNX, and from PyTorch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from tyro.conf import Positional, arg, subcommand

from data_pipeline.console import run_command


@dataclass(frozen=True, kw_only=True)
class Export:
    """Writes one fold's network for PyTorch or ONNX Runtime, and checks that it gives our probabilities.

    Example: hitan port export runs/first --fold 0 --to torch --out share/hitan.safetensors
    """

    model: Positional[Path]
    """A run folder or an imported model."""
    fold: int | None = None
    """The fold, counted from 0. Needed where the model has several."""
    to: Literal["torch", "onnx"]
    """`torch` writes safetensors, with hitan_twin.py beside it to run them."""
    out: Path
    """A file that does not exist yet."""


@dataclass(frozen=True, kw_only=True)
class Import:
    """Turns an export, or somebody else's PyTorch weights, into a model for `predict` and `cv --init`.

    Example: hitan port import theirs.pth --map theirs.toml --out models/theirs
    """

    file: Positional[Path]
    """Our safetensors, or a state dict as .pt, .pth or safetensors."""
    out: Path
    """A new or empty folder."""
    map: Path | None = None
    """A TOML file with the labels, layer names and preprocessing of a foreign model. Leave it out to see an example."""
    reference: Path | None = None
    """An .npz of `clips`, `sizes` and their code's `probabilities`, which the imported model must repeat."""


@dataclass(frozen=True)
class Port:
    """Exports a trained network to PyTorch or ONNX, or imports one from PyTorch.

    Example: hitan port export runs/first --fold 0 --to onnx --out hitan.onnx
    """

    command: Annotated[Annotated[Export, subcommand("export")] | Annotated[Import, subcommand("import")], arg(name="")]


def run(port: Port) -> None:
    from experiments.errors import as_input_errors
    from experiments.extras import needing_extra
    from experiments.porting.exporting import export_model
    from experiments.porting.importing import import_model

    command = port.command
    with needing_extra(command.to if isinstance(command, Export) else "torch"), as_input_errors():
        if isinstance(command, Export):
            export_model(command.model, command.fold, command.to, command.out)
        else:
            import_model(command.file, command.out, command.map, command.reference)


def main(argv: list[str] | None = None) -> None:
    run_command(Port, run, argv)


if __name__ == "__main__":
    main()
