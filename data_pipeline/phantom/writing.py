"""The phantom as files: cines, masks and a manifest, like any other cohort's."""

import csv
from collections.abc import Iterable
from pathlib import Path

import av
from av.video.reformatter import VideoReformatter
from PIL import Image

from data_pipeline.cines.base import SIMULATED_MARK, Rgb
from data_pipeline.console import progress
from data_pipeline.errors import InputError
from data_pipeline.files import atomic_path
from data_pipeline.labels import KNOWN_GROUPS
from data_pipeline.phantom.lesions import Lesion, draw_lesions
from data_pipeline.phantom.scene import Scanner, Scene, mask_frame
from data_pipeline.workers import run_jobs

H264 = {"crf": "23", "preset": "superfast"}


def write_cohort(folder: Path, cases: int, seed: int, scanner: Scanner) -> None:
    """Fills an empty folder. The manifest comes last, so it marks a complete cohort."""
    lesions = draw_lesions(cases, seed)
    with progress("Simulating cines", cases) as advance:
        for _, problem in run_jobs(_write_case, [(folder.absolute(), lesion, scanner) for lesion in lesions]):
            if problem:
                raise InputError(f"The phantom could not be written to {folder}: a worker crashed or timed out.")
            advance()
    with atomic_path(folder / "manifest.csv") as partial, partial.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["case", "patient", "cine", "label", "group", "mask", "mask_frame", "mm_per_pixel"])
        for lesion in lesions:
            cine, mask = _files(lesion)
            known = [lesion.name, lesion.patient, cine, lesion.label, KNOWN_GROUPS[lesion.label]]
            writer.writerow([*known, mask, mask_frame(lesion, scanner), scanner.mm_per_pixel])


def write_video(
    path: Path, frames: Iterable[Rgb], fps: int, codec: str = "libx264", options: dict[str, str] = H264
) -> None:
    reformatter = VideoReformatter()
    with av.open(str(path), "w") as container:
        container.metadata["comment"] = SIMULATED_MARK
        stream = container.add_stream(codec, rate=fps, options=options)
        assert isinstance(stream, av.VideoStream)
        stream.thread_count = 1  # so that the file is the same on any number of cores
        for index, pixels in enumerate(frames):
            if index == 0:
                stream.height, stream.width = pixels.shape[:2]
            frame = reformatter.reformat(
                av.VideoFrame.from_ndarray(pixels, format="rgb24"), format="yuv420p", threads=1
            )
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))


def _files(lesion: Lesion) -> tuple[str, str]:
    return f"cines/{lesion.name}.mp4", f"masks/{lesion.name}.png"


def _write_case(folder: Path, lesion: Lesion, scanner: Scanner) -> None:
    scene, (cine, mask) = Scene(lesion, scanner), _files(lesion)
    with atomic_path(folder / cine) as partial:
        write_video(partial, scene.frames(), scanner.fps)
    with atomic_path(folder / mask) as partial:
        Image.fromarray(scene.mask().astype("uint8") * 255).save(partial)
