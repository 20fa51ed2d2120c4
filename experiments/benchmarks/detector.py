"""CEUS-Net's train step and inference, beside its PyTorch twin."""

from dataclasses import replace
from functools import partial

import numpy as np

from experiments.benchmarks import detector_peer
from experiments.benchmarks.pytorch_step import ENVIRONMENT, Gear
from experiments.benchmarks.timing import Comparison, median_seconds, own_process
from experiments.benchmarks.training import ONE_DEVICE, against_pytorch
from hitan_jax.model.weights import initial_weights
from hitan_jax.networks.ceus_net import FRAMES, CeusNet
from hitan_jax.networks.detection import BATCH, PATCH, TILE, DetectionTask, Segmenter
from hitan_jax.porting.agreement import TOLERANCE
from hitan_jax.runtime import on_cpu
from hitan_jax.settings import Recipe
from hitan_jax.training.feed import Examples
from hitan_jax.training.trainer import Fold, Trainer

TARGET = 2.0
CASES, FOLDS = 88, 5
CALLS = 8
"""Per timing, so that reaching the peer's process costs it little."""


def run(quick: bool) -> list[Comparison]:
    """Views of the default side make one small tile each. The paper's tiles are the large ones."""
    return [*train_step(quick), *(inference(side, quick) for side in (PATCH, TILE))]


def train_step(quick: bool) -> list[Comparison]:
    """Ours includes cutting the turned and scaled patches out of the views."""
    cases = np.arange(CASES)
    views = np.random.default_rng(0).integers(-128, 128, (len(cases), TILE, TILE, FRAMES + 1), np.int8)
    views[..., FRAMES] = views[..., FRAMES] < -80
    examples = replace(Examples.unlabelled(views), sizes=np.full((len(cases), 2), TILE))
    folds = [Fold(index, 0, cases, cases[:BATCH]) for index in range(FOLDS)]
    call = Trainer(DetectionTask(), Recipe(batch_size=BATCH), ONE_DEVICE, examples, folds).first_calls(folds)["train"]
    work, peer = f"CEUS-Net's train step, {BATCH} patches of {PATCH}×{PATCH}", detector_peer.DetectorPeer(batch=BATCH)
    return against_pytorch(work, (call.run, call.steps), PATCH, quick, lambda ranked: {ranked[0]: TARGET}, peer)


def inference(side: int, quick: bool) -> Comparison:
    """From int8 tiles to probabilities, in float32, against the fastest gear once all have given our result."""
    weights = initial_weights(CeusNet(), seed=0)
    tiles = np.random.default_rng(0).integers(-128, 128, (BATCH, side, side, FRAMES), np.int8)
    segmenter = Segmenter(weights, side)
    expected = segmenter.on_tiles(tiles)
    gears = [Gear(), Gear(channels_last=True), *([] if quick else [Gear(channels_last=True, compiled=True)])]
    with own_process(ENVIRONMENT) as apart:
        for gear in gears:
            found = apart(detector_peer.load, gear, "cpu" if on_cpu() else "cuda", weights, tiles)
            np.testing.assert_allclose(found, expected, rtol=0, atol=TOLERANCE, err_msg=str(gear))
        peers = {str(gear): partial(apart, detector_peer.segment, gear, CALLS) for gear in gears}
        seconds = median_seconds(
            {"ours": lambda: [segmenter.on_tiles(tiles) for _ in range(CALLS)], **peers}, rounds=1 if quick else 5
        )
    best = min(peers, key=seconds.__getitem__)
    work, note = f"CEUS-Net on {BATCH} tiles of {side}×{side}", "without torch.compile" if quick else ""
    return Comparison(work, f"{best}, BatchNorm folded", seconds["ours"] / CALLS, seconds[best] / CALLS, TARGET, note)
