"""One lesion as a scanner's screen shows it, with the truth about its views, nodule and motion."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import cv2
import numpy as np
from jaxtyping import Bool, Float

from data_pipeline.cines.base import Grey, Rgb
from data_pipeline.geometry import Box
from data_pipeline.phantom.artefacts import FLASH_DB, FLASH_S, Artefacts
from data_pipeline.phantom.lesions import Lesion
from data_pipeline.preparation.alignment import Transform

Field = Float[np.ndarray, "height width"]

DYNAMIC_RANGE_DB = 40.0
GLAND_PEAK_DB = -17.0
NOISE_FLOOR_DB = -40.0
PLATEAU = 0.15
FADE_S = 18.0
PLATEAU_FADE_S = 150.0
MARGIN_MM = 6.0
"""Of tissue simulated beyond the view, which motion brings into it."""


@dataclass(frozen=True)
class Scanner:
    width: int
    height: int
    bmode: Box
    contrast: Box
    mm_per_pixel: float
    fps: int
    seconds: int
    has_artefacts: bool = False


COMPACT = Scanner(256, 160, Box(8, 28, 112, 120), Box(124, 28, 112, 120), 0.36, fps=1, seconds=72)
FULL_SIZE = Scanner(800, 600, Box(24, 96, 360, 400), Box(392, 96, 360, 400), 0.11, fps=15, seconds=180)


def _amber() -> np.ndarray:
    """A tint whose luma is the grey that it stands for."""
    grey = np.arange(256.0)[:, None]
    return (grey + 2 * grey * (1 - grey / 255) * np.array([[0.36, -0.11, -0.38]])).round().astype(np.uint8)[:, None]


AMBER = _amber()


def mask_frame(lesion: Lesion, scanner: Scanner) -> int:
    """The nodule is drawn where the gland peaks."""
    return min(round((lesion.gland_arrival_s + lesion.gland_rise_s) * scanner.fps), scanner.fps * scanner.seconds - 1)


class Scene:
    def __init__(self, lesion: Lesion, scanner: Scanner = COMPACT) -> None:
        self.lesion, self.scanner = lesion, scanner
        self.times = np.arange(scanner.fps * scanner.seconds) / scanner.fps
        self.mask_frame = mask_frame(lesion, scanner)
        self.artefacts = Artefacts.draw_random(lesion.seed, scanner.seconds) if scanner.has_artefacts else Artefacts()
        self._rng = np.random.default_rng(lesion.seed)
        self._margin = round(MARGIN_MM / scanner.mm_per_pixel)
        self._shape = (scanner.contrast.h + 2 * self._margin, scanner.contrast.w + 2 * self._margin)
        self.motion = self._draw_motion()
        """For each frame, the map from the view in `mask_frame` to where that tissue then lies."""
        self._draw_tissue()

    def mask(self) -> Bool[np.ndarray, "height width"]:
        """The nodule in the full frame, over the contrast view of `mask_frame`."""
        mask = np.zeros((self.scanner.height, self.scanner.width), bool)
        mask[self.scanner.contrast.slices] = self._view(self._nodule, np.eye(3)) > 0.5
        return mask

    def frames(self, banner: str = "SIMULATED - NOT A PATIENT") -> Iterator[Rgb]:
        scanner, rng = self.scanner, np.random.default_rng([self.lesion.seed, 1])
        screen = self._screen(banner)
        view_shape = (scanner.contrast.h, scanner.contrast.w)
        speckles = [self._speckle(rng, self._shape, 0.16) for _ in range(2)]
        artefacts, nodule, frame = self.artefacts, Box.around(self.mask()), screen
        for index, (time, motion) in enumerate(zip(self.times.tolist(), self.motion, strict=True)):
            if time >= artefacts.end_time:
                yield np.zeros_like(frame) if artefacts.ends_black else frame
                continue
            if index % scanner.fps == 0:  # the probe slowly leaves its plane, so the speckle changes
                turn = 0.9 * time / scanner.seconds
                echo = np.abs(math.cos(turn) * speckles[0] + math.sin(turn) * speckles[1]) ** 2
                bmode = self._echo_db + _decibels(echo + 0.1)
            bubbles = _decibels(np.abs(self._speckle(rng, view_shape, 0.22)) ** 2 + 0.15)
            is_flash = artefacts.get_flash_age(time) < FLASH_S
            contrast = (FLASH_DB if is_flash else self._view(_decibels(self._power(time)), motion)) + bubbles
            hiss = 1.4 * rng.random(view_shape, np.float32) - 0.7
            frame = screen.copy()
            frame[scanner.bmode.slices] = self._display(self._view(bmode, motion) + hiss, 55)[..., None]
            frame[scanner.contrast.slices] = cv2.applyColorMap(self._display(contrast, DYNAMIC_RANGE_DB), AMBER)
            self._write(frame, f"{int(time) // 60}:{int(time) % 60:02d}", 0.85)
            artefacts.draw_overlays(frame, scanner.contrast, nodule, time)
            yield frame

    def _draw_motion(self) -> Float[np.ndarray, "frames 3 3"]:
        rng, times, view = self._rng, self.times, self.scanner.contrast
        breath = np.sin(2 * np.pi * times / rng.uniform(3.3, 5.5) + rng.uniform(0, 2 * np.pi))
        drift = times / self.scanner.seconds
        dx, dy, turn = (
            rng.uniform(*sway) * breath + rng.uniform(-reach, reach) * drift
            for sway, reach in (((-0.6, 0.6), 2.0), ((0.3, 0.9), 1.0), ((-0.5, 0.5), 1.0))  # mm, mm, degrees
        )
        motion = np.tile(np.eye(3), (len(times), 1, 1))
        motion[:, :2] = [cv2.getRotationMatrix2D((view.w / 2, view.h / 2), angle, 1) for angle in turn.tolist()]
        motion[:, :2, 2] += np.stack([dx, dy], axis=1) / self.scanner.mm_per_pixel
        return motion @ np.linalg.inv(motion[self.mask_frame])

    def _draw_tissue(self) -> None:
        rng, lesion, view, pixel = self._rng, self.lesion, self.scanner.contrast, self.scanner.mm_per_pixel
        depth, across = (np.indices(self._shape, np.float32) - self._margin) * pixel
        radius = lesion.diameter_mm / 2
        slack = np.clip(18 - radius, 0, 8)
        x = across - view.w * pixel / 2 - rng.uniform(-slack, slack)
        y = (depth - 23 - rng.uniform(-slack, slack) / 2) / rng.uniform(0.7, 1.0)
        angle = np.arctan2(y, x)
        outline = 1 + sum(rng.uniform(0, 0.2 / k) * np.cos(k * angle + rng.uniform(0, 7)) for k in range(2, 7))
        reach = np.hypot(x, y) / outline
        # Scaled so that the longer side of the irregular outline is the diameter.
        reach *= max(Box.around(reach <= radius)[2:]) * pixel / lesion.diameter_mm
        nodule = _step((radius - reach) / 0.25)
        wavy_depth = depth + 0.8 * self._blotches(4)
        gland = np.maximum(_step((wavy_depth - 6) / 0.5) * _step((39 - wavy_depth) / 1.2), nodule)
        fascia = sum(np.exp(-(((wavy_depth - level) / 0.45) ** 2)) for level in (1.0, 3.2, 5.4, 40.0)) * (1 - nodule)
        ring = lesion.ring * np.exp(-(((reach - radius) / 0.9) ** 2))
        patches = (4.0 if lesion.patchy else 1.0) * self._blotches(max(radius / 5, 0.6))
        centrality = np.clip(1 - reach / radius, 0, 1)

        peak_db = GLAND_PEAK_DB - 11 * (1 - gland) + self._blotches(2) + nodule * (lesion.peak_db + patches) + 5 * ring
        delay = nodule * (lesion.delay_s + lesion.centre_delay_s * centrality) + 0.3 * self._blotches(2)
        self._nodule = nodule.astype(np.float32)
        self._peak = (10 ** (peak_db / 10)).astype(np.float32)
        self._arrival = (lesion.gland_arrival_s + delay).astype(np.float32)
        self._washout = (1 + nodule * (lesion.washout - 1)).astype(np.float32)
        # Bright fascia leaks into the contrast view even before any bubble arrives.
        self._leak = (10 ** (NOISE_FLOOR_DB / 10) + 0.015 * fascia**2).astype(np.float32)
        echo_db = -33 + 7 * gland + 13 * fascia + 1.5 * self._blotches(1.2) - nodule * rng.uniform(2, 8) - 0.1 * depth
        self._echo_db = echo_db.astype(np.float32)

    def _power(self, time: float) -> Field:
        since = time - self._arrival
        rise = np.clip(since / np.float32(self.lesion.gland_rise_s), 0, 1)
        fading = np.maximum(since - np.float32(self.lesion.gland_rise_s), 0) * self._washout
        fall = (1 - PLATEAU) * np.exp(-fading / FADE_S) + PLATEAU * np.exp(-fading / PLATEAU_FADE_S)
        return self._leak + self._peak * rise * rise * (3 - 2 * rise) * fall * self.artefacts.get_bubble_fraction(time)

    def _blotches(self, size_mm: float) -> Field:
        """Smooth noise with a standard deviation of about 1."""
        cells = [max(round(side * self.scanner.mm_per_pixel / (2 * size_mm)), 2) for side in self._shape]
        coarse = self._rng.standard_normal(cells, np.float32)
        return cv2.resize(coarse, self._shape[::-1], interpolation=cv2.INTER_CUBIC)

    def _speckle(self, rng: np.random.Generator, shape: tuple[int, int], grain_mm: float) -> np.ndarray:
        """A complex echo of mean power 1, whose grains are wider than deep."""
        sigma = max(grain_mm / self.scanner.mm_per_pixel, 0.6)
        coarse = (round(shape[0] * min(1 / sigma, 1)), round(shape[1] * min(1 / sigma, 1)), 2)  # fewer random numbers
        parts = cv2.GaussianBlur(
            rng.standard_normal(coarse, np.float32), (0, 0), 1.7 * min(sigma, 1), sigmaY=min(sigma, 1)
        )
        parts = cv2.resize(parts, shape[::-1], interpolation=cv2.INTER_CUBIC)
        return (parts / (parts.std() * np.float32(2**0.5))).view(np.complex64)[..., 0]

    def _view(self, tissue: Field, motion: Transform) -> Field:
        to_tissue = np.linalg.inv(motion)[:2]
        to_tissue[:, 2] += self._margin
        return cv2.warpAffine(
            tissue, to_tissue, self.scanner.contrast[2:], flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        )

    def _display(self, decibels: Field, dynamic_range: float) -> Grey:
        return np.clip(255.5 + (decibels + self.lesion.gain_db) * (255 / dynamic_range), 0, 255).astype(np.uint8)

    def _screen(self, banner: str) -> Rgb:
        scanner, view = self.scanner, self.scanner.contrast
        screen = np.zeros((scanner.height, scanner.width, 3), np.uint8)
        screen[: scanner.height // 9] = (24, 32, 56)
        self._write(screen, banner, 0.03)
        unit = scanner.width // 256
        for row in np.arange(view.y, view.bottom, 5 / scanner.mm_per_pixel).astype(int):
            screen[row : row + unit, view.right + 3 * unit : view.right + 6 * unit] = (220, 220, 120)
        bar = AMBER[np.linspace(255, 0, view.h // 2).astype(int)]
        screen[view.y : view.y + len(bar), view.right + 9 * unit : view.right + 14 * unit] = bar
        return screen

    def _write(self, frame: Rgb, text: str, across: float) -> None:
        origin = (round(across * self.scanner.width), round(0.08 * self.scanner.height))
        cv2.putText(frame, text, origin, cv2.FONT_HERSHEY_SIMPLEX, self.scanner.height / 480, (235, 235, 235))


def _decibels(power: Field) -> Field:
    return 10 * np.log10(power)


def _step(x: Field) -> Field:
    return 0.5 + 0.5 * np.tanh(x)
