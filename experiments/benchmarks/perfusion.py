"""The watershed of a frame, the parametric maps beside SciPy, and the whole command beside only decoding the cine."""

import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from scipy.optimize import leastsq
from threadpoolctl import threadpool_limits

from data_pipeline.geometry import Box
from data_pipeline.manifest.loading import single_cine
from data_pipeline.perfusion.lognormal import Bolus, Curves, Times, first_guess
from data_pipeline.perfusion.maps import parametric_maps, pixel_curves
from data_pipeline.perfusion.recording import Recording
from data_pipeline.perfusion.watershed import runoff
from data_pipeline.phantom.lesions import draw_lesions
from data_pipeline.phantom.scene import DYNAMIC_RANGE_DB, FULL_SIZE, Scene
from data_pipeline.phantom.writing import write_video
from data_pipeline.preparation.case import prepare_case
from data_pipeline.settings import CineFlags, Preprocessing
from experiments.benchmarks.preparation import decode_video
from experiments.benchmarks.timing import Comparison, median_seconds

WATERSHED_LIMIT_S = 0.005
MAPS_TARGET, COMMAND_TARGET = 20, 1 / 2
QUICK_SECONDS = 40
PEER_PIXELS = 300


def run(quick: bool) -> list[Comparison]:
    scanner = replace(FULL_SIZE, seconds=QUICK_SECONDS, fps=5) if quick else FULL_SIZE
    scene = Scene(draw_lesions(1, seed=0)[0], scanner)
    with tempfile.TemporaryDirectory() as scratch:
        cine = Path(scratch) / "cine.mp4"
        write_video(cine, scene.frames(), scanner.fps)
        return compare(cine, scene, quick)


def compare(cine: Path, scene: Scene, quick: bool) -> list[Comparison]:
    box, rounds = Box.around(scene.mask()), 1 if quick else 3
    case = prepare_case(single_cine(cine, CineFlags(box=(box.x, box.y, box.w, box.h))).sources[0], Preprocessing())
    assert case.magnitude is not None
    heights = case.magnitude[case.magnitude.mean(axis=(1, 2)).argmax()]
    watershed = Comparison(
        work="Watershed of a 360×400 frame",
        peer=f"The limit of {1000 * WATERSHED_LIMIT_S:g} ms",
        ours_seconds=median_seconds({"ours": partial(runoff, heights)}, rounds)["ours"],
        peer_seconds=WATERSHED_LIMIT_S,
        target=1,
    )
    maps = _maps(Recording.of(vars(case)), rounds)
    seconds = median_seconds({"ours": partial(_command, cine, box), "peer": partial(decode_video, cine)}, rounds)
    command = Comparison(
        work=f"`perfusion` on a {scene.scanner.seconds} s 800×600 cine, H.264",
        peer="Only decoding it to grey (PyAV; all cores)",
        ours_seconds=seconds["ours"],
        peer_seconds=seconds["peer"],
        target=None if quick else COMMAND_TARGET,
        note="the target is for 3 minutes" if quick else "ours includes starting Python, with nothing prepared",
    )
    return [watershed, maps, command]


def _command(cine: Path, box: Box) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        flags = ["--box", *map(str, box), "--out", f"{scratch}/out", "--cache", f"{scratch}/cache"]
        subprocess.run([sys.executable, "-m", "experiments.perfusion", cine, *flags], check=True, capture_output=True)


def _maps(recording: Recording, rounds: int) -> Comparison:
    times, curves, _ = pixel_curves(recording, DYNAMIC_RANGE_DB)
    times, some = (times - times[0]) / np.ptp(times), curves[:: max(len(curves) // PEER_PIXELS, 1)].astype(np.float64)
    starts = np.stack(list(Bolus.of(first_guess(times, some)).usual_terms().values()), axis=1)
    rivals: dict[str, Callable[[], object]] = {
        "ours": partial(parametric_maps, recording, DYNAMIC_RANGE_DB),
        "peer": partial(_fit_each, times, some, starts),
    }
    with threadpool_limits(1):
        seconds = median_seconds(rivals, rounds)
    return Comparison(
        work=f"Maps of {len(curves):,} pixels × {len(times)} samples",
        peer="SciPy's MINPACK fit at each pixel, with derivatives",
        ours_seconds=seconds["ours"],
        peer_seconds=seconds["peer"] * len(curves) / len(some),
        target=MAPS_TARGET,
        note=f"the peer is timed on {len(some)} pixels, and is given our curves and first guesses free",
    )


def _fit_each(times: Times, curves: Curves, starts: np.ndarray) -> None:
    def shape(terms: np.ndarray) -> tuple[Times, Times, Times]:
        since = np.maximum(times - terms[2], 1e-9)
        z = (np.log(since) - terms[3]) / terms[4]
        return np.exp(-z * z / 2) / (since * terms[4] * np.sqrt(2 * np.pi)), z, since

    def residuals(terms: np.ndarray, curve: Times) -> Times:
        return terms[0] + terms[1] * shape(terms)[0] - curve

    def derivatives(terms: np.ndarray, _: Times) -> np.ndarray:
        density, z, since = shape(terms)
        scaled = terms[1] * density / terms[4]
        return np.array([np.ones_like(z), density, scaled * (z + terms[4]) / since, scaled * z, scaled * (z * z - 1)])

    for curve, start in zip(curves, starts, strict=True):
        leastsq(residuals, start, (curve,), derivatives, full_output=True, col_deriv=True, ftol=1e-5)
