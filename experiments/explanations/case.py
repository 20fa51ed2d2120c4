"""One explained case."""

import io
import math
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
from jaxtyping import Bool, Float, Int, UInt8

from data_pipeline.pictures import open_picture

Axis = Literal["seconds", "frame", "key frame"]
Points = Float[np.ndarray, "points 2"]


@dataclass(frozen=True)
class ExplainedCase:
    name: str
    fold: int
    """The fold that tested the case, or `NO_FOLD` for an ensemble."""
    label: str | None
    predicted: str
    confidence: float
    """The probability of the predicted label."""
    axis: Axis
    """What `at` and the curves count in: `seconds` or, without timing, `frame` of the cine or `key frame`."""
    at: Float[np.ndarray, "time"]
    """When each of the network's T frames was taken."""
    scores: Float[np.ndarray, "time"]
    """A of Eq. 4."""
    selected: Bool[np.ndarray, "time"]
    shown: Int[np.ndarray, "shown"]
    """The frames that have a picture, in time order: the selected ones, or the highest-scoring of too many."""
    jpegs: tuple[bytes, ...]
    aspect: float
    """The crop's width over its height. The pictures are square, as the network saw them."""
    outlines: tuple[Points, ...]
    """The nodule's edges, as x and y in shares of the crop from its top left; none without a mask."""
    crop_curve: Points
    """The time and mean grey of each key frame: inside the outline, or without one in the whole crop."""
    view_curve: Points
    """The same for the whole contrast view, all through the cine; empty for an `.npz`."""

    def __post_init__(self) -> None:
        if self.axis not in get_args(Axis) or not len(self.crop_curve) or not 0 < self.aspect < math.inf:
            raise ValueError(f"the case {self.name} has no axis, curve or aspect to draw it by")

    def pictures(self) -> UInt8[np.ndarray, "shown side side"]:
        def decoded(jpeg: bytes) -> np.ndarray:
            with open_picture(io.BytesIO(jpeg)) as picture:
                return np.asarray(picture)

        return np.stack([decoded(jpeg) for jpeg in self.jpegs])
