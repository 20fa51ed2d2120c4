"""The twin's train step in each of PyTorch's gears. It runs in a process of its own, and imports no JAX."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch

from hitan_jax.porting import twin
from hitan_jax.settings import Architecture

ENVIRONMENT = {
    # Otherwise malloc hands every large activation back to the system, and page faults take a third of a step.
    "GLIBC_TUNABLES": "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=17179869184:glibc.malloc.hugetlb=1",
}
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


@dataclass(frozen=True)
class Gear:
    bfloat16: bool = False
    channels_last: bool = False
    compiled: bool = False
    cuda_graph: bool = False

    def __str__(self) -> str:
        features = {"channels-last": self.channels_last, "compiled": self.compiled, "CUDA graph": self.cuda_graph}
        used = [name for name, is_used in features.items() if is_used] or ["eager"]
        return f"PyTorch {'bfloat16' if self.bfloat16 else 'float32'}, {', '.join(used)}"


@dataclass(frozen=True)
class Peer:
    """HiTAN's twin and what it trains on. A rival overrides `build`."""

    batch: int
    frames: int = Architecture.frames
    rule: str = "adam"

    def build(self, device: str, size: int) -> tuple[torch.nn.Module, Callable[[], torch.Tensor]]:
        """The network, and its loss on a batch. Unlike our step, it pays for no sampling or augmentation."""
        clips = torch.rand(self.batch, self.frames, size, size, device=device)
        sizes, labels = torch.rand(self.batch, 2, device=device), torch.arange(self.batch, device=device) % 4
        network = twin.HiTAN(labels=4, groups=2).to(device)
        return network, lambda: twin.joint_loss(network(clips, sizes), labels, labels // 2)


def take_steps(gear: Gear, device: str, size: int, steps: int, peer: Peer) -> None:
    step = _build(gear, device, size, peer)
    for _ in range(steps):
        step()
    if device == "cuda":
        torch.cuda.synchronize()


@functools.cache
def _build(gear: Gear, device: str, size: int, peer: Peer) -> Callable[[], object]:
    torch.manual_seed(0)
    torch.set_flush_denormal(True)
    torch.backends.cudnn.benchmark = True
    network, plain_loss = peer.build(device, size)
    for weights in network.parameters():
        if gear.channels_last and weights.ndim in _CHANNELS_LAST:
            weights.data = weights.data.to(memory_format=_CHANNELS_LAST[weights.ndim])
    optimiser = (
        torch.optim.Adam(network.parameters(), 1e-3, fused=True, capturable=gear.cuda_graph)
        if peer.rule == "adam"
        else torch.optim.SGD(network.parameters(), 1e-3, momentum=0.9, fused=True)
    )

    def loss() -> torch.Tensor:
        with torch.autocast(device, torch.bfloat16, enabled=gear.bfloat16, cache_enabled=not gear.cuda_graph):
            return plain_loss()

    torch.compiler.config.recompile_limit = 64  # every gear and size is another version of the same function
    forward = torch.compile(loss, dynamic=False) if gear.compiled else loss

    def step() -> None:
        optimiser.zero_grad()
        forward().backward()
        optimiser.step()

    return _captured(step) if gear.cuda_graph else step


def _captured(step: Callable[[], None]) -> Callable[[], object]:
    """The whole step, optimiser included, as one CUDA graph. Capture needs a warm-up on a side stream."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            step()
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return lambda step=step: graph.replay()  # type: ignore[misc]  # the step owns the tensors that the graph uses
