"""The frozen encoders, from uint8 frames to features, beside PyTorch in float32 on the same kind of device."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers  # noqa: F401  # the peer, whose absence is to be reported before any work

from data_pipeline.settings import DEFAULT_CACHE
from experiments.benchmarks.timing import Comparison, median_seconds
from experiments.methods.pretrained.weights import open_encoder, weights_file
from experiments.storage.provenance import PUBLISHED
from hitan_jax.porting.peers import encoders
from hitan_jax.runtime import on_cpu
from hitan_jax.settings import Architecture

TARGET, TOLERANCE = 1.0, 1e-3


def run(quick: bool) -> list[Comparison]:
    return [_compare(name, quick) for name in PUBLISHED]


def _compare(name: Any, quick: bool) -> Comparison:
    size, count = (56, 4) if quick else (224, 8 if on_cpu() else 32)
    architecture = Architecture(encoder=name, encoder_size=size)
    path = weights_file(architecture, DEFAULT_CACHE)
    frames = np.random.default_rng(0).integers(0, 256, (count, size, size), np.uint8)
    device = "cuda" if not on_cpu() and torch.cuda.is_available() else "cpu"
    eager: Any = encoders.open_model(name, path).to(device)
    models = {"eager": eager, "channels-last": copy.deepcopy(eager).to(memory_format=torch.channels_last)}
    if not quick:
        models["compiled"] = torch.compile(models["channels-last"], dynamic=False, options={"freezing": True})

    def in_pytorch(model: Any) -> np.ndarray:
        with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False):
            return encoders.features(name, model, torch.from_numpy(frames).to(device), size).cpu().numpy()

    ours = partial(open_encoder(architecture, path), frames)
    peers: dict[str, Callable[[], Any]] = {f"PyTorch ({gear})": partial(in_pytorch, m) for gear, m in models.items()}
    for title, peer in peers.items():
        np.testing.assert_allclose(peer(), ours(), rtol=0, atol=TOLERANCE, err_msg=title)
    seconds = median_seconds({"ours": ours, **peers}, rounds=1 if quick else 3)
    fastest = min(peers, key=seconds.__getitem__)
    notes = ["without torch.compile"] * quick + ["the peer is on the CPU"] * (device == "cpu" and not on_cpu())
    work = f"Encode a frame with {name} at {size}×{size}"
    return Comparison(work, fastest, seconds["ours"] / count, seconds[fastest] / count, TARGET, "; ".join(notes))
