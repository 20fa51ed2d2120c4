"""Where a compiled program's arithmetic and time go, by part of the network."""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend import core

from hitan_jax.model.backbone import Arithmetic
from hitan_jax.model.hitan import HiTAN
from hitan_jax.model.weights import blank_weights

Part = tuple[str, str]
"""A name, and `forward` or `backward`."""

OTHER = "other"
_PARTS = re.compile(r"(?<![^/(])(sampling|conv\d+|spp|descriptor|nlta|lgta|gru|optimiser)(?![^/)])")


def part_of(scope: str) -> Part:
    """From a named scope, such as `while/body/transpose(jvp(HiTAN))/backbone/conv2/mul`."""
    found = _PARTS.search(scope)
    return found[1] if found else OTHER, "backward" if "transpose(" in scope else "forward"


def count_flops(model: HiTAN, batch: int, size: int, train: bool) -> Counter[Part]:
    """A step's multiplications and additions in convolutions and matrix products.

    They are counted on the plain definition, which covers the custom kernels whatever shortcuts those take.
    """
    plain = model.clone(arithmetic=Arithmetic())
    clips = jax.ShapeDtypeStruct((batch, model.architecture.frames, size, size), np.float32)
    program = jax.make_jaxpr(plain.apply)(blank_weights(model), clips, jax.ShapeDtypeStruct((batch, 2), np.float32))
    flops: Counter[Part] = Counter()
    for scope, count in _products(program.jaxpr, ""):
        name, _ = part_of(scope)
        flops[name, "forward"] += count
        if train:  # a gradient for each operand, but none for the frames
            flops[name, "backward"] += count if name == "conv1" else 2 * count
    return flops


def _products(jaxpr: Any, outer: str) -> Iterator[tuple[str, int]]:
    for equation in jaxpr.eqns:
        scope = f"{outer}/{equation.source_info.name_stack}"
        if equation.primitive.name == "conv_general_dilated":
            yield scope, 2 * equation.outvars[0].aval.size * int(np.prod(equation.invars[1].aval.shape[:3]))
        elif equation.primitive.name == "dot_general":
            (summed, _), _ = equation.params["dimension_numbers"]
            length = np.prod([equation.invars[0].aval.shape[axis] for axis in summed])
            yield scope, 2 * equation.outvars[0].aval.size * int(length)
        for inner in core.jaxprs_in_params(equation.params):
            yield from _products(inner, scope)


def seconds_by_part(trace: Path, hlo: str) -> dict[Part, float]:
    """Reads the `*.xplane.pb` of a program whose optimised text is `hlo`.

    Operations that overlap share the time equally, so that the parts add up to the time that anything was running.
    """
    scopes = dict(re.findall(r'^\s*(?:ROOT )?%?([\w.-]+) = .*op_name="([^"]*)"', hlo, re.MULTILINE))
    scopes |= {re.sub(r"[.-]", "_", name): scope for name, scope in scopes.items()}  # as GPU kernels are named
    edges = []
    for name, start, end in _operations(trace):
        if not name.startswith(("while", "call", "conditional")):  # these only contain others
            part = part_of(scopes.get(name, ""))
            edges += [(start, 1, part), (end, -1, part)]
    seconds: dict[Part, float] = {}
    running: Counter[Part] = Counter()
    before = 0.0
    for now, change, part in sorted(edges):
        running = +running
        for each, count in running.items():
            seconds[each] = seconds.get(each, 0) + (now - before) * 1e-9 * count / running.total()
        running[part] += change
        before = now
    return seconds


def _operations(trace: Path) -> Iterator[tuple[str, float, float]]:
    """Each operation's name, start and end in nanoseconds, on the first accelerator or else on the host."""
    planes = list(jax.profiler.ProfileData.from_file(str(trace)).planes)
    for plane in planes:
        if plane.name.startswith("/device:GPU"):
            for event in (event for line in plane.lines if "Stream" in line.name for event in line.events):
                operation = str(dict(event.stats).get("hlo_op", "command_buffer"))
                name = event.name if operation.startswith("command_buffer") else operation
                yield name, event.start_ns, event.end_ns
            return
    # On a CPU, an event lasts while the thread that started the operation works on it.
    for event in (event for plane in planes for line in plane.lines for event in line.events):
        if "hlo_op" in dict(event.stats):
            yield event.name, event.start_ns, event.end_ns
