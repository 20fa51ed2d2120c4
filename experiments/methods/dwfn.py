"""The reconstructed DWFN as a cross-validation method: its inputs, from a cohort's whole views."""

import dataclasses

import numpy as np
from jaxtyping import UInt8

from data_pipeline.clips.crop import crop_clip
from data_pipeline.clips.scenes import Scenes
from data_pipeline.cohort import ArrayClips, Cohort
from data_pipeline.console import progress
from data_pipeline.perfusion.flow import optical_flow
from data_pipeline.perfusion.watershed import runoff
from experiments.methods.hitan import lacks_bmode
from experiments.methods.network import NetworkFamily, examples_of, tested_frames
from hitan_jax.networks.dwfn import LEVELS_PER_PIXEL, NO_FLOW, DWFNTask, plane_kinds
from hitan_jax.settings import Architecture
from hitan_jax.training.feed import Examples

Pictures = UInt8[np.ndarray, "pictures size size"]


class DWFNFamily(NetworkFamily):
    def lacks(self, cohort: Cohort, architecture: Architecture) -> str | None:
        if cohort.scenes is None:
            if not (architecture.use_bmode or architecture.use_watershed):
                return None
            return (
                "makes its inputs from the whole views, which an .npz does not keep. "
                "Give the manifest, or train with --no-use-bmode --no-use-watershed."
            )
        reason = lacks_bmode(cohort) if architecture.use_bmode else None
        return reason and f"{reason} Otherwise train with --no-use-bmode."

    def examples(self, cohort: Cohort, architecture: Architecture) -> Examples:
        key = "dwfn", architecture.frames, architecture.use_bmode, architecture.use_watershed
        planes = cohort.derived(key, lambda: _planes(cohort, architecture))
        return dataclasses.replace(examples_of(cohort), blocks=ArrayClips(planes).blocks, clip_bytes=planes[0].nbytes)


DWFN = DWFNFamily(DWFNTask)


def _planes(cohort: Cohort, architecture: Architecture) -> UInt8[np.ndarray, "cases size size planes"]:
    """The frames are always the same ones, so that the flow is between the very frames that the network sees."""
    scenes, size, rows = cohort.scenes, cohort.preprocessing.size, np.arange(len(cohort.cases))
    keys = tested_frames(cohort, architecture)
    planes = np.empty((len(rows), size, size, len(plane_kinds(architecture))), np.uint8)
    with progress("DWFN's inputs", len(rows)) as advance:
        for row, (clip,) in enumerate(cohort.clips.blocks(rows[:, None])):
            pictures = [clip[keys]]
            if scenes and architecture.use_watershed:
                (magnitude,) = scenes.read(row, "magnitude")
                heights = clip[keys] if magnitude is None else crop_clip(magnitude[keys], scenes.box(row), size)
                pictures += watershed_pictures(heights)
            stills = [_bmode_picture(scenes, row, size)] if scenes and architecture.use_bmode else []
            planes[row] = np.dstack([*(picture for frame in zip(*pictures, strict=True) for picture in frame), *stills])
            advance()
    return planes


def watershed_pictures(heights: Pictures) -> list[Pictures]:
    """Each frame's runoff map, and how far it moves to the right, and down, by the next frame."""
    maps = np.stack([runoff(frame) for frame in heights])
    flow = np.rint(NO_FLOW + LEVELS_PER_PIXEL * optical_flow(maps)).clip(0, 255).astype(np.uint8)
    return [maps, flow[..., 0], flow[..., 1]]


def _bmode_picture(scenes: Scenes, row: int, size: int) -> UInt8[np.ndarray, "size size"]:
    """Of the key frame that is nearest to the one on which the nodule was drawn."""
    frames, indices, reference = scenes.read(row, "bmode", "key_indices", "reference")
    return crop_clip(frames[[np.abs(indices - reference).argmin()]], scenes.box(row), size)[0]
