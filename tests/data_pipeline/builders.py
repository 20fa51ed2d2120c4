"""Small files as scanners and people make them, drawn independently of the phantom."""

from fractions import Fraction

import av
import cv2
import numpy as np
import pydicom
from PIL import Image
from pydicom import uid
from pydicom.encaps import encapsulate

from data_pipeline.geometry import Box
from data_pipeline.manifest.loading import single_cine
from data_pipeline.preparation.case import prepare_case
from data_pipeline.settings import CineFlags, Preprocessing

WIDTH, HEIGHT = 320, 240
LEFT, RIGHT = Box(20, 50, 130, 150), Box(156, 50, 130, 150)
AMBER = (1.0, 0.72, 0.3)
NAME = "ZHANG WEI 1961-04-17"


def speckle(rng, height, width, grain=1.2):
    """Smooth noise from about 0.2 to 1."""
    noise = cv2.GaussianBlur(rng.standard_normal((height, width)).astype(np.float32), (0, 0), grain)
    return np.clip(0.6 + 0.18 * noise / noise.std(), 0.1, 1)


def screen(
    contrast=RIGHT, bmode=LEFT, *, count=12, tint=AMBER, enhances=True, sector=False, shifts=None, name=NAME, seed=0
):
    """Frames with a banner, a running clock, a scale, a colour bar and up to two views."""
    rng = np.random.default_rng(seed)
    view = contrast or bmode
    tissue = speckle(rng, view.h + 80, view.w + 80)
    shown = np.ones((view.h, view.w), np.uint8)
    if sector:
        shown = cv2.ellipse(shown * 0, (view.w // 2, -10), (view.h + 9, view.h + 9), 90, -23, 23, 1, -1)
    frames = []
    for index in range(count):
        frame = np.zeros((HEIGHT, WIDTH, 3), np.uint8)
        frame[:22] = (30, 40, 90)
        cv2.putText(frame, name, (4, 15), cv2.FONT_HERSHEY_SIMPLEX, 0.4, (255, 255, 255))
        cv2.putText(frame, f"10:{index * 7 % 60:02d}", (270, 15), cv2.FONT_HERSHEY_SIMPLEX, 0.4, (255, 255, 255))
        frame[50:200:15, 294:299] = 220
        frame[60:160, 305:313] = np.linspace(255, 0, 100)[:, None, None] * np.array(AMBER)
        if sector:
            cv2.putText(frame, name[:3], (view.x, view.y + 12), cv2.FONT_HERSHEY_SIMPLEX, 0.4, (255, 255, 255))
        dx, dy = shifts[index] if shifts else (0, 0)
        moved = tissue[40 - dy : 40 - dy + view.h, 40 - dx : 40 - dx + view.w]
        level = np.interp(index / max(count - 1, 1), [0, 0.15, 0.5, 1], [0.08, 0.08, 1, 0.6]) if enhances else 0.7
        views = [(bmode, 190 * moved, (1, 1, 1)), (contrast, 230 * level * moved, tint)]
        for box, grey, colour in views:
            if box:
                pixels = np.clip(grey + rng.normal(0, 3, grey.shape), 0, 255)[..., None] * np.array(colour)
                frame[box.slices][shown == 1] = pixels[shown == 1]
        frames.append(frame)
    return frames


def numbered(count, height=48, width=64):
    """Frames that can be told apart: frame i is black on the left, and of grey 20 + 8 i on the right."""
    frames = np.zeros((count, height, width, 3), np.uint8)
    frames[:, :, width // 2 :] = (20 + 8 * np.arange(count))[:, None, None, None]
    return list(frames)


def numbers_in(cine):
    return [round((frame.rgb()[8:-8, -16:-4].mean() - 20) / 8) for frame in cine.frames()]


def write_video(
    path, frames, codec="libx264", *, fps=25, stamps_ms=None, container=None, options=None, muxing=None, aspect=None
):
    with av.open(str(path), "w", format=container, options=muxing or {}) as output:
        stream = output.add_stream(codec, rate=fps, options=options or {})
        stream.height, stream.width = frames[0].shape[:2]
        stream.pix_fmt = {"gif": "gray", "mjpeg": "yuvj420p", "rawvideo": "bgr24", "ffv1": "bgr0"}.get(codec, "yuv420p")
        stream.thread_count = 1
        if codec != "libx264":
            stream.bit_rate = 4_000_000
        if aspect:
            stream.codec_context.sample_aspect_ratio = aspect
        if stamps_ms:
            stream.codec_context.time_base = Fraction(1, 1000)
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            if stamps_ms:
                frame.pts, frame.time_base = stamps_ms[index], Fraction(1, 1000)
            output.mux(stream.encode(frame))
        output.mux(stream.encode(None))
    return path


def write_folder(folder, frames):
    folder.mkdir()
    for index, frame in enumerate(frames):
        Image.fromarray(frame).save(folder / f"ceus-{index}.png", compress_level=1)
    return folder


def region(box, spacing_cm=0.01, data_type=1, spatial_format=1):
    item = pydicom.Dataset()
    item.RegionSpatialFormat, item.RegionDataType = spatial_format, data_type
    item.RegionLocationMinX0, item.RegionLocationMinY0 = box.x, box.y
    item.RegionLocationMaxX1, item.RegionLocationMaxY1 = box.right - 1, box.bottom - 1
    item.PhysicalUnitsXDirection = item.PhysicalUnitsYDirection = 3
    item.PhysicalDeltaX = item.PhysicalDeltaY = spacing_cm
    return item


def write_dicom(path, frames, space="RGB", *, syntax=uid.ExplicitVRLittleEndian, pixel_data=None, **tags):
    """`frames` are stored as they are, unless `pixel_data` gives their bytes, or a list of compressed frames."""
    pixels = np.asarray(frames)
    dataset = pydicom.Dataset()
    dataset.file_meta = pydicom.FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = syntax
    dataset.SOPClassUID, dataset.SOPInstanceUID = uid.UltrasoundMultiFrameImageStorage, "1.2.3.4"
    dataset.NumberOfFrames, dataset.Rows, dataset.Columns = pixels.shape[:3]
    dataset.PhotometricInterpretation, dataset.SamplesPerPixel = space, 3 if pixels.ndim == 4 else 1
    dataset.BitsAllocated = dataset.BitsStored = 8 * pixels.itemsize
    dataset.HighBit, dataset.PixelRepresentation, dataset.PlanarConfiguration = dataset.BitsStored - 1, 0, 0
    dataset.PixelData = encapsulate(pixel_data) if isinstance(pixel_data, list) else pixel_data or pixels.tobytes()
    for keyword, value in tags.items():
        setattr(dataset, keyword, value)
    dataset.save_as(path, enforce_file_format=True)
    return path


def write_mask(path, box, size=(WIDTH, HEIGHT)):
    mask = np.zeros(size[::-1], np.uint8)
    mask[box.slices] = 255
    Image.fromarray(mask).save(path)
    return path


def prepared(path, settings=None, **flags):
    """The slow stage, in this process."""
    return prepare_case(single_cine(path, CineFlags(**flags)).sources[0], settings or Preprocessing())
