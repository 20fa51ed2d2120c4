"""How HiTAN is trained."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from hitan_jax.model.backbone import Arithmetic
from hitan_jax.model.hitan import HiTAN, Outputs, joint_loss
from hitan_jax.model.weights import Weights
from hitan_jax.tasks import Task, Verdict
from hitan_jax.training.optimiser import Optimiser
from hitan_jax.training.sampling import Batch, Bits, Block, batch_of


class HiTANTask(Task):
    module = HiTAN

    @property
    def optimiser(self) -> Optimiser:  # type: ignore[override]
        # A head on frozen features overfits within a few epochs at the full rate.
        return Optimiser() if self.model.architecture.encoder == "none" else Optimiser(short_run_fraction=0.2)

    def computed_with(self, arithmetic: Arithmetic) -> Self:
        # D arrives as data, so networks that differ only in it share their programs.
        architecture = dataclasses.replace(self.model.architecture, selected_frames=1)
        return dataclasses.replace(self, model=self.model.clone(architecture=architecture, arithmetic=arithmetic))

    def batch(self, block: Block, rows: Int[Array, "batch"], bits: Bits | None) -> Batch:
        if self.model.architecture.encoder == "none":
            return super().batch(block, rows, bits)
        # The frames were sampled before they were encoded.
        taken = jax.tree.map(lambda column: jnp.asarray(column)[jnp.maximum(rows, 0)], (block.clips, block.times))
        return batch_of(block, rows, *taken)

    def forward(self, weights: Weights, batch: Batch, d: Int[Array, ""], **mode: Any) -> Any:
        return self.model.apply(weights, batch.clips, batch.sizes, times=batch.times, d=d, **mode)

    def judge(
        self, outputs: Outputs, batch: Batch, coarse_weight: Float[Array, ""]
    ) -> tuple[Float[Array, "batch"], Float[Array, "batch"]]:
        correct = outputs.label_logits.argmax(axis=-1) == batch.labels
        return joint_loss(outputs, batch.labels, batch.groups, coarse_weight), correct

    def verdict(self, outputs: Outputs) -> Verdict:
        return Verdict(outputs.label_logits, outputs.group_logits, outputs.frame_scores, outputs.selected)

    @property
    def selected_frames(self) -> int:
        architecture = self.model.architecture
        return 0 if architecture.second_level in ("none", "global-global") else architecture.selected_frames


def as_task(network: Task | HiTAN) -> Task:
    return network if isinstance(network, Task) else HiTANTask(network)
