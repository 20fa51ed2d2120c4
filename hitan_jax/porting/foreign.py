"""Fitting a state dict to the twin's, tensor by tensor. Either all of it fits, or every misfit is listed."""

import re
import statistics
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hitan_jax.model.hitan import HiTAN
from hitan_jax.model.weights import blank_weights
from hitan_jax.porting.conventions import Conventions
from hitan_jax.porting.layouts import to_state_dict
from hitan_jax.porting.name_map import Blocks, NameMap
from hitan_jax.porting.tensor_files import Tensors

Shapes = Mapping[str, tuple[int, ...]]

STOCK_GRU_NAME = re.compile(r"(^|\.)weight_hh(_l\d+)?$")
STOCK_GRU = (
    "{name} belongs to a stock GRUCell or GRU, which computes another function than the paper's Eq. 9-12: it applies "
    "the reset gate after the matrix, and outputs h rather than o. No conversion of weights makes up for that. To "
    "compare with this model, give its predictions.csv to `hitan compare`. If the cell only borrows the names and "
    "does follow the paper, set paper_gru = true under [conventions]"
)
OPTIONAL_BIAS = re.compile(r"(gru\.\w+|lgta\.F|.*\.attend\.\w\.linear)\.bias")
AS_LONG_AS_WIDTH = re.compile(r"descriptor\.bias|.*\.attend\.\w\.norm\.\w+")
SUMMED = [{"gru.Wz", "gru.Uz"}, {"gru.Wr", "gru.Ur"}, {"gru.Wo", "gru.Uo"}, {"descriptor", "size"}]
"""The layers whose outputs are added, so that one matrix on their joined inputs can stand for both."""


@dataclass
class Fit:
    state: Tensors = field(default_factory=dict)
    """In the twin's names and shapes. Complete only if there are no problems."""
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def visible_architecture(tensors: Tensors, names: NameMap) -> dict[str, Any]:
    """The settings of `Architecture` that the tensors show."""
    ours = {each: array for name, array in tensors.items() for row in names.destination(name) or [] for each in row}
    shown: dict[str, Any] = {"use_size": "size.weight" in ours, "biases": any(map(OPTIONAL_BIAS.fullmatch, ours))}
    if widths := [array.size for name, array in ours.items() if AS_LONG_AS_WIDTH.fullmatch(name)]:
        shown["width"] = statistics.mode(widths)  # so that one misshapen tensor is blamed, not all the others
    return shown


def fit_state(tensors: Tensors, model: HiTAN, names: NameMap, conventions: Conventions) -> Fit:
    wanted = {name: array.shape for name, array in to_state_dict(blank_weights(model)).items()}
    folded = _folded_biases(wanted)
    shapes = wanted | {bias: wanted[into] for bias, (into, _) in folded.items()}
    fit, sources = _place_all(tensors, shapes, names, conventions)

    for layer in names.without_bias:
        if f"{layer}.bias" in sources or f"{layer}.weight" not in wanted:
            fit.problems.append(f"without_bias lists {layer}, which has a bias or is no layer of ours")
        elif f"{layer}.bias" in wanted:
            sources[f"{layer}.bias"], fit.state[f"{layer}.bias"] = "without_bias", np.zeros(wanted[f"{layer}.bias"])
    for name in wanted:
        if name not in sources:
            may_lack = name.endswith(".bias") and ".norm." not in name and name.replace(".bias", ".weight") in sources
            hint = " (if the layer has none, list it under without_bias)" if may_lack else ""
            fit.problems.append(f"missing: {name} {list(wanted[name])}{hint}")
    if fit.problems:
        return fit

    if present := [bias for bias in folded if bias in fit.state]:
        fit.notes.append(f"Folded into the next BatchNorm or bias, which changes no result: {', '.join(present)}.")
    for bias in present:
        into, sign = folded[bias]
        fit.state[into] = fit.state[into] + sign * fit.state.pop(bias)
    fit.state = {name: array.astype(np.float32) for name, array in conventions.absorb(fit.state).items()}
    return fit


def _folded_biases(wanted: Shapes) -> dict[str, tuple[str, int]]:
    """Biases that our network lacks, with the tensor that can take each one, and the sign."""
    means = [name for name in wanted if name.endswith(".norm.running_mean")]
    folded = {mean.replace("norm.running_mean", "conv.bias"): (mean, -1) for mean in means}
    return folded | ({"size.bias": ("descriptor.bias", 1)} if "size.weight" in wanted else {})


def _place_all(
    tensors: Tensors, shapes: Shapes, names: NameMap, conventions: Conventions
) -> tuple[Fit, dict[str, str]]:
    """Also returns, for each of our tensors that was offered, which of theirs offered it."""
    fit, ignored = Fit(), []
    sources: dict[str, str] = {}
    for name, array in tensors.items():
        blocks = names.destination(name)
        if blocks is None:
            ignored.append(name)
            continue
        if name.endswith("num_batches_tracked"):  # no result depends on it
            continue
        if STOCK_GRU_NAME.search(name) and not conventions.paper_gru and array.ndim == 2 and len(array) % 3 == 0:
            fit.problems.insert(0, STOCK_GRU.format(name=name))
        targets = [each for row in blocks for each in row]
        title = f"{name} {list(array.shape)}" + ("" if targets == [name] else f", mapped to {', '.join(targets)}")
        if not all(each in shapes for each in targets):
            fit.problems.append(f"extra: {title}")
            continue
        for each in targets:
            if each in sources:
                fit.problems.append(f"given twice: {each}, by {sources[each]} and by {name}")
            sources[each] = name
        try:
            fit.state |= _split(_as_layer(name, array, targets, conventions), blocks, shapes)
        except _Misfit as misfit:
            fit.problems.append(f"{misfit.args[0]}: {title}; {misfit.args[1]}")
    fit.problems += [f"the map names {name}, and the file has no such layer" for name in names.unused(tensors)]
    if ignored:
        fit.notes.append(f"Left out, as the map asks: {', '.join(ignored)}.")
    return fit, sources


class _Misfit(Exception):
    """Its arguments are the kind of misfit and the reason."""


def _as_layer(name: str, array: np.ndarray, targets: list[str], conventions: Conventions) -> np.ndarray:
    """In float64, as [outputs], [outputs, inputs] or [outputs, inputs, 3, 3]."""
    if array.dtype.kind in "biuc":
        raise _Misfit("unusable", f"it holds {array.dtype}, not floating-point numbers")
    array = array.astype(np.float64)
    if not (np.abs(array) <= np.finfo(np.float32).max).all():
        raise _Misfit("unusable", "it holds NaN or infinity")
    if targets[0].endswith("running_var") and (array + conventions.batch_norm_eps <= 0).any():
        raise _Misfit("unusable", "it holds a negative variance")
    if array.ndim == 2 and name.rpartition(".")[2] != "weight":
        if conventions.bare_matrices is None:
            raise _Misfit("ambiguous", 'set bare_matrices = "x @ W" or "x @ W.T" under [conventions]')
        return array.T if conventions.bare_matrices == "x @ W" else array
    # A 1×1 convolution is a linear layer, and a 1×3×3 one works frame by frame. A 3×1×3 one does not.
    while array.ndim > 2 and array.shape[2] == 1:
        array = array[:, :, 0]
    return array


def _split(array: np.ndarray, blocks: Blocks, shapes: Shapes) -> Tensors:
    for row in blocks:
        if len(row) > 1 and {name.rpartition(".")[0] for name in row} not in SUMMED:
            raise _Misfit("wrongly fused", f"{' and '.join(row)} are not added together, so they cannot share a row")
    outlines = [_row_shape([shapes[name] for name in row]) for row in blocks]
    expected = (sum(outline[0] for outline in outlines), *outlines[0][1:])
    if any(outline[1:] != expected[1:] for outline in outlines):
        raise _Misfit("wrongly fused", "its rows take inputs of different lengths")
    if array.shape != expected:
        raise _Misfit("misshapen", f"it should be {list(expected)}")
    parts: Tensors = {}
    for row, band in zip(blocks, np.split(array, np.cumsum([each[0] for each in outlines])[:-1]), strict=True):
        if band.ndim == 1:  # a sum of layers needs its bias once
            pieces = [band, *(np.zeros_like(band) for _ in row[1:])]
        else:
            pieces = np.split(band, np.cumsum([shapes[name][1] for name in row])[:-1], axis=1)
        parts |= dict(zip(row, pieces, strict=True))
    return parts


def _row_shape(shapes: list[tuple[int, ...]]) -> tuple[int, ...]:
    first = shapes[0]
    if any(len(shape) != len(first) for shape in shapes):
        raise _Misfit("wrongly fused", "it mixes weights and biases")
    return first if len(first) == 1 else (first[0], sum(shape[1] for shape in shapes), *first[2:])
