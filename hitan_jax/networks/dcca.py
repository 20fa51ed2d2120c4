"""Deep canonical correlation analysis (Andrew et al., 2013) between each pair of three frames' texture features."""

import dataclasses
from itertools import combinations
from typing import Any, NamedTuple, Self

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from hitan_jax.model.backbone import Arithmetic
from hitan_jax.model.weights import Weights
from hitan_jax.tasks import Task
from hitan_jax.training.optimiser import Optimiser
from hitan_jax.training.sampling import Batch, Bits, Block, batch_of

FRAMES, FEATURES = 3, 66
WIDTHS = (52, 48, 32, 24)
PAIRS = np.array(list(combinations(range(FRAMES), 2)))
RIDGE = 0.1
"""Added to a covariance's diagonal, as a share of its mean variance. A batch can hold fewer cases than outputs."""
MEMORY = 0.5
"""The weight that the running moments keep at each step."""

Views = Float[Array, "batch pairs 2 width"]
Moments = Float[Array, "pairs both both"]
"""Sums over cases of the outer product of (1, first view, second view) with itself."""


class Canonical(NamedTuple):
    """Linear CCA of each pair of views, with the strongest correlation first."""

    centres: Float[Array, "pairs 2 width"]
    directions: Float[Array, "pairs 2 width width"]
    correlations: Float[Array, "pairs width"]

    def variates(self, views: Views) -> Views:
        return jnp.einsum("bpsi,psio->bpso", views - self.centres[None], self.directions)


class Correlated(NamedTuple):
    variates: Views
    correlation: Float[Array, ""]
    """The mean over pairs and variates. In testing, along the directions that were found in training."""


class Mlp(nn.Module):
    @nn.compact
    def __call__(self, features: Float[Array, "batch features"]) -> Float[Array, "batch width"]:
        chex.assert_shape(features, (None, FEATURES))
        for width in WIDTHS[:-1]:
            features = jnp.tanh(nn.Dense(width)(features))
        return nn.Dense(WIDTHS[-1])(features)


class DeepCca(nn.Module):
    """Two MLPs for each pair of frames. As BatchNorm keeps its means, it keeps their canonical directions."""

    arithmetic: Arithmetic = Arithmetic()

    @nn.compact
    def __call__(
        self, frames: Float[Array, "batch 3 66"], *, train: bool = False, valid: Bool[Array, "batch"] | None = None
    ) -> Correlated:
        chex.assert_shape(frames, (None, FRAMES, FEATURES))
        pairs, width = len(PAIRS), WIDTHS[-1]
        mlps = nn.vmap(Mlp, in_axes=1, out_axes=1, variable_axes={"params": 0}, split_rngs={"params": True})
        views = mlps(name="mlps")(frames[:, PAIRS.ravel()]).reshape(len(frames), pairs, 2, width)

        running = self.variable("batch_stats", "moments", jnp.zeros, (pairs, 2 * width + 1, 2 * width + 1))
        shapes = Canonical._fields, [(pairs, 2, width), (pairs, 2, width, width), (pairs, width)]
        kept = [self.variable("batch_stats", name, jnp.zeros, shape) for name, shape in zip(*shapes, strict=True)]
        variates = Canonical(*(variable.value for variable in kept)).variates(views)
        if not train:
            return Correlated(variates, plain_correlations(self._moments(variates, valid)).mean())
        latest = self._moments(views, valid)
        # Kept rather than found again on loading: an SVD's signs differ between devices.
        running.value = jax.lax.stop_gradient(MEMORY * running.value + latest)
        for variable, value in zip(kept, canonical(running.value), strict=True):
            variable.value = value
        return Correlated(variates, canonical(latest).correlations.mean())

    @nn.nowrap
    def example_inputs(self) -> dict[str, Any]:
        return {"frames": jax.ShapeDtypeStruct((1, FRAMES, FEATURES), "f")}

    @nn.nowrap
    def _moments(self, views: Views, valid: Bool[Array, "batch"] | None) -> Moments:
        own, axis = moments(views, jnp.ones(len(views), bool) if valid is None else valid), self.arithmetic.batch_axis
        return jax.lax.psum(own, axis) if axis else own


def moments(views: Views, valid: Bool[Array, "batch"]) -> Moments:
    chex.assert_shape(views, (len(valid), None, 2, None))
    rows = jnp.pad(views.reshape(*views.shape[:2], -1), [(0, 0), (0, 0), (1, 0)], constant_values=1)
    rows = jnp.where(valid[:, None, None], rows, 0)
    return jnp.einsum("bpi,bpj->pij", rows, rows)


def canonical(sums: Moments, ridge: float = RIDGE) -> Canonical:
    """The singular value decomposition of the cross-covariance of the whitened views."""
    centres, own, across = _covariances(sums)
    identity = jnp.eye(own.shape[-1])

    def whitening(covariance: Float[Array, "width width"]) -> Float[Array, "width width"]:
        # The floor is above float32's rounding of the moments, so that views that do not vary still have a root.
        root = jnp.linalg.cholesky(covariance + (ridge * covariance.diagonal().mean() + 1e-4) * identity)
        return jax.scipy.linalg.solve_triangular(root, identity, lower=True).T

    def solve(pair: tuple[Array, Array]) -> tuple[Array, Array]:
        first, second = map(whitening, pair[0])
        whitened = first.T @ pair[1] @ second
        # Equal singular values make the vectors' gradient infinite. The values' own needs only the vectors' values.
        left, _, right = jnp.linalg.svd(jax.lax.stop_gradient(whitened))
        return jnp.stack([first @ left, second @ right.T]), jnp.einsum("ik,ij,kj->k", left, whitened, right)

    # One matrix at a time. On a CPU a batched decomposition waits for XLA's threads while it holds one of them, so
    # two at once can hang for ever.
    return Canonical(centres, *jax.lax.map(solve, (own, across)))


def plain_correlations(sums: Moments) -> Float[Array, "pairs width"]:
    """Pearson's, of each column of the first view with the same column of the second. 0 if one does not vary."""
    _, own, across = _covariances(sums)
    variances = jnp.maximum(jnp.diagonal(own, axis1=2, axis2=3), 1e-4)
    return jnp.diagonal(across, axis1=1, axis2=2) / jnp.sqrt(variances.prod(axis=1))


def _covariances(
    sums: Moments,
) -> tuple[Float[Array, "pairs 2 width"], Float[Array, "pairs 2 width width"], Float[Array, "pairs width width"]]:
    """Each view's mean and covariance, and the covariance between the two."""
    chex.assert_rank(sums, 3)
    means, width = sums[:, 1:] / jnp.maximum(sums[:, :1, :1], 1), sums.shape[1] // 2
    centres = means[:, :, 0]
    joint = means[:, :, 1:] - centres[:, :, None] * centres[:, None]
    own = jnp.stack([joint[:, :width, :width], joint[:, width:, width:]], axis=1)
    return centres.reshape(-1, 2, width), own, joint[:, :width, width:]


@dataclasses.dataclass(frozen=True)
class DccaTask(Task):
    """Raises the correlation, and sees no label. The history shows the correlation in the place of accuracy."""

    optimiser = Optimiser("rmsprop", factor=1)

    def computed_with(self, arithmetic: Arithmetic) -> Self:
        # A GPU's default would round the moments to three digits, and a covariance could then have no root.
        return super().computed_with(dataclasses.replace(arithmetic, precision="float32"))

    def batch(self, block: Block, rows: Int[Array, "batch"], bits: Bits | None) -> Batch:
        return batch_of(block, rows, jnp.asarray(block.clips)[jnp.maximum(rows, 0)])

    def forward(self, weights: Weights, batch: Batch, d: Int[Array, ""], **mode: Any) -> Any:
        mode.pop("dropout_seeds", None)
        return self.model.apply(weights, batch.clips, **{**mode, "valid": batch.valid})

    def judge(
        self, outputs: Correlated, batch: Batch, coarse_weight: Float[Array, ""]
    ) -> tuple[Float[Array, "batch"], Float[Array, "batch"]]:
        correlation = jnp.broadcast_to(outputs.correlation, batch.valid.shape)
        return 1 - correlation, correlation
