"""Preparing a scanner-sized cine, beside only decoding it to grey frames on the same cores."""

import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import cast

import av
import cv2
import loky
import numpy as np
import pydicom
from pydicom.encaps import encapsulate, generate_frames

from data_pipeline.cines import open_cine
from data_pipeline.geometry import Box
from data_pipeline.manifest.loading import single_cine
from data_pipeline.phantom.lesions import draw_lesions
from data_pipeline.phantom.scene import FULL_SIZE, Scene
from data_pipeline.phantom.writing import write_video
from data_pipeline.preparation.case import prepare_case
from data_pipeline.settings import CineFlags, Preprocessing
from experiments.benchmarks.timing import Comparison, median_seconds

TARGET = 1 / 1.5
QUICK_SECONDS = 20
WMV = {"b": "8M", "g": "75"}


def run(quick: bool) -> list[Comparison]:
    scanner = replace(FULL_SIZE, seconds=QUICK_SECONDS) if quick else FULL_SIZE
    scene = Scene(draw_lesions(1, seed=0)[0], scanner)
    with tempfile.TemporaryDirectory() as scratch:
        return [_compare(name, path, scene, quick) for name, path in write_cines(scene, Path(scratch)).items()]


def write_cines(scene: Scene, folder: Path) -> dict[str, Path]:
    """The scene in three formats. Simulating is slow, so the others are made from the first."""
    h264, wmv, dicom = folder / "cine.mp4", folder / "cine.wmv", folder / "cine.dcm"
    write_video(h264, scene.frames(), scene.scanner.fps)
    write_video(wmv, (frame.rgb() for frame in open_cine(h264).frames()), scene.scanner.fps, "wmv2", WMV)
    quality = [cv2.IMWRITE_JPEG_QUALITY, 90, cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_422]
    pictures = (cv2.cvtColor(frame.rgb(), cv2.COLOR_RGB2BGR) for frame in open_cine(h264).frames())
    _write_dicom(dicom, [cv2.imencode(".jpg", picture, quality)[1].tobytes() for picture in pictures], scene)
    return {"H.264": h264, "WMV": wmv, "JPEG DICOM": dicom}


def _write_dicom(path: Path, jpegs: list[bytes], scene: Scene) -> None:
    dataset = pydicom.Dataset()
    dataset.file_meta = pydicom.FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = pydicom.uid.JPEGBaseline8Bit
    dataset.SOPClassUID = pydicom.uid.UltrasoundMultiFrameImageStorage
    dataset.SOPInstanceUID = pydicom.uid.generate_uid()
    dataset.Rows, dataset.Columns, dataset.NumberOfFrames = scene.scanner.height, scene.scanner.width, len(jpegs)
    dataset.SamplesPerPixel, dataset.PhotometricInterpretation, dataset.BitsAllocated = 3, "YBR_FULL_422", 8
    dataset.FrameTime = f"{1000 / scene.scanner.fps:.6f}"
    dataset.PixelData = encapsulate(jpegs)
    dataset.save_as(path, enforce_file_format=True)


def _compare(name: str, path: Path, scene: Scene, quick: bool) -> Comparison:
    is_dicom = path.suffix == ".dcm"
    box = Box.around(scene.mask())
    # A fresh process, so that its peak memory is that of the work.
    with loky.ProcessPoolExecutor(1) as process:
        ours, peer, peak = process.submit(measure, path, box, is_dicom, 1 if quick else 3).result()
    note = f"peak memory {peak} MB" if peak else ""
    return Comparison(
        work=f"Prepare a {scene.scanner.seconds} s 800×600 cine, {name}",
        peer=f"Only decoding it to grey ({'OpenCV; one thread each' if is_dicom else 'PyAV; all cores'})",
        ours_seconds=ours,
        peer_seconds=peer,
        target=None if quick else TARGET,
        note=f"the target is for 3 minutes; {note}" if quick else note,
    )


def measure(path: Path, box: Box, is_dicom: bool, repeats: int) -> tuple[float, float, int | None]:
    """Our median time, the peer's, and the peak memory in MB where the system tells."""
    if is_dicom:
        cv2.setNumThreads(1)  # as its peer has
    ours, peer = partial(_prepare, path, box), partial(_decode_dicom if is_dicom else decode_video, path)
    seconds = median_seconds({"ours": ours, "peer": peer}, repeats)
    status = Path("/proc/self/status")
    peak = int(status.read_text().split("VmHWM:")[1].split()[0]) >> 10 if status.exists() else None
    return seconds["ours"], seconds["peer"], peak


def _prepare(path: Path, box: Box) -> None:
    source = single_cine(path, CineFlags(box=(box.x, box.y, box.w, box.h))).sources[0]
    prepare_case(source, Preprocessing()).save(path.with_suffix(".npz"))


def decode_video(path: Path) -> None:
    with av.open(str(path)) as container:
        stream = container.streams.video[0]
        stream.thread_type = "AUTO"
        for frame in container.decode(stream):
            plane = frame.planes[0]  # the luma as it is stored, which is quicker than any conversion
            np.frombuffer(cast(bytes, plane), np.uint8).reshape(-1, plane.line_size)[:, : plane.width].copy()


def _decode_dicom(path: Path) -> None:
    with path.open("rb") as file:
        count = int(pydicom.dcmread(file, stop_before_pixels=True).NumberOfFrames)
        file.seek(12, 1)  # past the head of the Pixel Data element
        for jpeg in generate_frames(file, number_of_frames=count):
            cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_GRAYSCALE)
