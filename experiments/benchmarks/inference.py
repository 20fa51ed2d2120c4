"""Scoring stored clips, from uint8 to probabilities, beside PyTorch and ONNX Runtime in float32 on the CPU."""

import copy
import itertools
import os
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import torch
from loky import cpu_count
from scipy.special import softmax
from torch.nn.utils import fuse_conv_bn_eval

from data_pipeline.labels import KNOWN_GROUPS, build_hierarchy
from experiments.benchmarks.timing import Comparison, median_seconds
from experiments.benchmarks.workload import Shape
from experiments.methods.network import build_model
from experiments.stored_model import ModelDescription, positive_group
from hitan_jax.inference import Classifier
from hitan_jax.model.weights import Weights, initial_weights
from hitan_jax.porting import twin
from hitan_jax.porting.agreement import TOLERANCE, Clips, Sizes, made_up_cases
from hitan_jax.porting.layouts import to_state_dict
from hitan_jax.porting.onnx_model import OnnxScorer, write_onnx
from hitan_jax.runtime import on_cpu

Rival = Callable[[Clips, Sizes], np.ndarray]
"""Gives the labels' probabilities, as [cases, labels]."""

TARGET = 2.0


def run(quick: bool, shapes: Sequence[Shape]) -> list[Comparison]:
    comparisons = []
    for _, batches in itertools.groupby(shapes, lambda shape: (shape.size, shape.frames)):
        comparisons += _score(list(batches), quick)
    return comparisons


def _score(shapes: list[Shape], quick: bool) -> list[Comparison]:
    """The shapes differ only in their batch."""
    hierarchy, _ = build_hierarchy(list(KNOWN_GROUPS.items()))
    architecture, preprocessing = shapes[0].architecture, shapes[0].preprocessing
    description = ModelDescription(
        "hitan", architecture, hierarchy, preprocessing, "mm", positive_group(hierarchy), simulated=True
    )
    model = build_model(description.architecture, hierarchy)
    weights = initial_weights(model, seed=0)
    classifier = Classifier(model, weights)

    def ours(clips: Clips, sizes: Sizes) -> np.ndarray:
        return softmax(classifier.logits(clips, sizes)[0], axis=1)

    peers = _peers(description, weights, quick)
    # One case's maps fit in the processor's cache, so a peer may do best by taking a batch apart.
    in_turn = {f"{name}, case by case": partial(_case_by_case, peer) for name, peer in peers.items()}
    comparisons = []
    for shape in shapes:
        cases = made_up_cases(shape.batch, preprocessing.key_frames, shape.size)
        comparisons.append(compare(f"Score {shape}", ours, peers | (in_turn if shape.batch > 1 else {}), *cases, quick))
    return comparisons


def compare(work: str, ours: Rival, peers: dict[str, Rival], clips: Clips, sizes: Sizes, quick: bool) -> Comparison:
    """Against the fastest peer, once all have shown that they do the same work."""
    expected = ours(clips, sizes)
    for name, peer in peers.items():
        np.testing.assert_allclose(peer(clips, sizes), expected, rtol=0, atol=TOLERANCE, err_msg=name)
    rivals = {name: partial(rival, clips, sizes) for name, rival in {"ours": ours, **peers}.items()}
    seconds = median_seconds(rivals, rounds=2 if quick else 5)
    ranked = sorted(peers, key=seconds.__getitem__)
    other = next(name for name in ranked if name.split()[0] != ranked[0].split()[0])
    notes = [f"{other}: {1000 * seconds[other]:.1f} ms"]
    notes += ["without torch.compile"] if quick else []
    notes += [] if on_cpu() else [f"ours on {jax.devices()[0].device_kind}, the peers on the CPU"]
    return Comparison(
        work=work,
        peer=ranked[0],
        ours_seconds=seconds["ours"],
        peer_seconds=seconds[ranked[0]],
        target=TARGET if on_cpu() else None,
        note="; ".join(notes),
    )


def _peers(description: ModelDescription, weights: Weights, quick: bool) -> dict[str, Rival]:
    state = {name: torch.from_numpy(array) for name, array in to_state_dict(weights).items()}
    eager = twin.Scorer(description.to_record(), state)
    folded = with_norms_folded(eager)
    scorers: dict[str, Callable[..., twin.Probabilities]] = {
        "eager": eager,
        "channels-last": _channels_last(eager),
        "BatchNorm folded": folded,
        "channels-last, BatchNorm folded": _channels_last(folded),
    }
    if not quick:
        torch.compiler.config.recompile_limit = 64  # each shape is another version of the same function
        scorers["compiled"] = torch.compile(_channels_last(folded), dynamic=False, options={"freezing": True})
    with tempfile.TemporaryDirectory() as scratch:
        write_onnx(eager, Path(scratch) / "hitan.onnx", {})
        # By itself it would crowd a thread for every core onto the few that this process may use.
        onnx = OnnxScorer(Path(scratch) / "hitan.onnx", cpu_count() if cpu_count() != os.cpu_count() else 0)
    peers: dict[str, Rival] = {f"PyTorch ({name})": partial(_in_pytorch, scorer) for name, scorer in scorers.items()}
    return peers | {"ONNX Runtime": lambda clips, sizes: onnx(clips, sizes)[0]}


def with_norms_folded(scorer: twin.Scorer) -> twin.Scorer:
    folded = copy.deepcopy(scorer)
    block: Any
    for block in folded.network.backbone.children():
        block.conv, block.norm = fuse_conv_bn_eval(block.conv, block.norm), torch.nn.Identity()
    return folded


def _channels_last(scorer: twin.Scorer) -> Callable[..., twin.Probabilities]:
    return copy.deepcopy(scorer).to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def _in_pytorch(scorer: Callable[..., twin.Probabilities], clips: Clips, sizes: Sizes) -> np.ndarray:
    with torch.inference_mode():
        return scorer(torch.from_numpy(clips), torch.from_numpy(sizes)).labels.numpy()


def _case_by_case(peer: Rival, clips: Clips, sizes: Sizes) -> np.ndarray:
    return np.concatenate([peer(clips[row : row + 1], sizes[row : row + 1]) for row in range(len(clips))])
