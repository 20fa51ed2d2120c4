"""`hitan benchmark`: time the product beside its peers."""

import os
import platform
from collections.abc import Callable
from dataclasses import asdict, dataclass
from importlib import import_module, metadata
from itertools import product, starmap
from pathlib import Path
from typing import Annotated, Literal

import tyro

from data_pipeline.console import run_command, say
from data_pipeline.errors import InputError
from experiments.benchmarks.timing import Comparison
from experiments.extras import needing_extra
from hitan_jax.settings import Architecture, Execution, Recipe

Name = Literal["train", "inference", "preparation", "protocol", "detector", "perfusion", "rivals", "encoding"]
ON_A_CPU: tuple[Name, ...] = ("train", "inference", "preparation", "detector", "perfusion", "rivals", "encoding")
ON_A_GPU: tuple[Name, ...] = ("train", "protocol")
_NO_DEFAULT = tyro.conf.arg(help_behavior_hint="")


@dataclass(frozen=True)
class Benchmark:
    """Times us and our peers in turns, on the same work, and prints the ratios. Run it on an idle machine.

    Example: hitan benchmark --only train --sizes 64 --json speed.json
    """

    only: Annotated[tuple[Name, ...], _NO_DEFAULT] = ()
    """By default all but protocol on a CPU, and train and protocol on a GPU."""
    sizes: Annotated[tuple[int, ...], _NO_DEFAULT] = ()
    """Crop sizes for train, inference and rivals. By default 64, and for train on a CPU also 100 and 128."""
    frames: tuple[int, ...] = (Architecture.frames,)
    """Frames in a clip, for train and inference."""
    batch_sizes: Annotated[tuple[int, ...], _NO_DEFAULT] = ()
    """By default 10 for train, and 1 and 16 for inference. Each is timed at each size and number of frames."""
    models: Annotated[tuple[str, ...], _NO_DEFAULT] = ()
    """With `rivals`: time only these."""
    json: Path | None = None
    """Also write the results here."""
    quick: bool = False
    """A trial on small inputs, without torch.compile. Its ratios are not for quoting."""

    def __post_init__(self) -> None:
        for flag, values, least, most in (
            ("--sizes", self.sizes, 8, 512),
            ("--frames", self.frames or (0,), Architecture.selected_frames, 100),
            ("--batch-sizes", self.batch_sizes, 1, 128),
        ):
            if not all(least <= value <= most for value in values):
                raise ValueError(f"{flag} must be from {least} to {most}")


def run(settings: Benchmark) -> None:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the peers need the GPU's memory too
    from loky import cpu_count

    from experiments.methods.network import start_runtime
    from experiments.storage.output_folder import environment
    from experiments.storage.records import write_json
    from hitan_jax.runtime import on_cpu

    if settings.json is not None and settings.json.is_dir():
        raise InputError(f"--json {settings.json} is a folder. Name a file.")
    device = start_runtime(Execution()).description
    names = settings.only or (ON_A_CPU if on_cpu() else ON_A_GPU)
    comparisons = []
    for name, measure in [(name, _find(name, settings, on_cpu())) for name in names]:
        say(f"Timing {name} on {device}")
        comparisons += (latest := measure())
        print(_table(name, latest), end="\n\n", flush=True)
        if settings.json is not None:
            peers = {d.name: d.version for d in metadata.distributions() if d.name in ("torch", "onnxruntime")}
            machine = environment(device) | peers | {"processor": platform.machine(), "cores": cpu_count()}
            results = [asdict(each) | {"ratio": each.ratio} for each in comparisons]
            write_json(settings.json, {"environment": machine, "quick": settings.quick, "comparisons": results})


def _find(name: Name, settings: Benchmark, on_cpu: bool) -> Callable[[], list[Comparison]]:
    from experiments.benchmarks.workload import Shape

    def shapes(sizes: tuple[int, ...], batches: tuple[int, ...]) -> list[Shape]:
        return list(starmap(Shape, product(settings.sizes or sizes, settings.frames, settings.batch_sizes or batches)))

    quick = settings.quick
    with needing_extra("benchmark"):
        module = import_module(f"experiments.benchmarks.{'training' if name == 'train' else name}")
    if name == "train":
        return lambda: module.run(quick, shapes((64, 100, 128) if on_cpu else (64,), (Recipe.batch_size,)))
    if name == "inference":
        return lambda: module.run(quick, shapes((64,), (1, 16)))
    if name == "rivals":
        return lambda: module.run(quick, settings.sizes, settings.models)
    return lambda: module.run(quick)


def _table(name: str, comparisons: list[Comparison]) -> str:
    from experiments.report.tables import Table

    def verdict(each: Comparison) -> str:
        return "" if each.target is None else f"{each.target:.2g}×, {'met' if each.ratio >= each.target else 'MISSED'}"

    rows = [
        [c.work, c.peer, f"{1e3 * c.ours_seconds:,.2f}", f"{1e3 * c.peer_seconds:,.2f}", f"{c.ratio:.2f}×", verdict(c)]
        for c in comparisons
    ]
    table = Table(name, f"Benchmark: {name}", ["Work", "Peer", "Ours, ms", "Peer, ms", "Ratio", "Target"], rows, 2)
    return "\n".join([table.to_text(), *(f"{each.work}: {each.note}" for each in comparisons if each.note)])


def main(argv: list[str] | None = None) -> None:
    run_command(Benchmark, run, argv)


if __name__ == "__main__":
    main()
