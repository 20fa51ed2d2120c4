"""What the linear SVM and EasyMKL have in common: each gives a margin for every label against the rest."""

from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar, Protocol, Self

import numpy as np
from jaxtyping import Bool, Float, Int

Features = Float[np.ndarray, "cases features"]
Labels = Int[np.ndarray, "cases"]
Margins = Float[np.ndarray, "cases labels"]
"""About 1 for a typical case of the label, and -1 for the rest."""
Setting = Mapping[str, float]


class Machine(Protocol):
    """A fitted classifier: a dataclass of arrays."""

    MOST_CASES: ClassVar[float]
    """That it can learn from."""

    def margins(self, features: Features) -> Margins: ...

    @classmethod
    def fit(
        cls, features: Features, views: Int[np.ndarray, "features"], labels: Labels, settings: Sequence[Setting]
    ) -> Iterator[Self]:
        """One machine for each setting. `views` numbers the groups of features that belong together."""
        ...


def against_the_rest(labels: Labels) -> Bool[np.ndarray, "problems cases"]:
    """Each label's cases. Of two labels only the second's, since the first's problem is its mirror image."""
    count = labels.max() + 1
    return np.arange(1 if count == 2 else 0, count)[:, None] == labels[None]


def for_every_label(margins: Float[np.ndarray, "cases problems"]) -> Margins:
    return np.hstack([-margins, margins]) if margins.shape[1] == 1 else margins


def products(rows: Float[np.ndarray, "cases inner"], matrix: Float[np.ndarray, "inner out"]) -> np.ndarray:
    """Not BLAS, whose rounding depends on a row's place: equal cases must tie exactly."""
    return np.einsum("ci,io->co", rows, matrix)
