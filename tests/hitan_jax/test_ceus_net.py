"""CEUS-Net against its PyTorch twin, and its patches and tiles against the views that they are cut from."""

import jax
import numpy as np
import pytest
import torch

from hitan_jax.model.backbone import Arithmetic
from hitan_jax.networks.ceus_net import FRAMES, CeusNet
from hitan_jax.networks.detection import PATCH, DetectionTask, Segmenter
from hitan_jax.porting.peers import ceus_net as twin
from hitan_jax.training.sampling import PADDING, Batch, Block
from tests.hitan_jax.helpers import assert_close, random_weights


def random_views(*shape):
    return np.random.default_rng(0).integers(-128, 128, (*shape, FRAMES), np.int8)


def test_the_segmenter_equals_pytorch():
    weights, tiles = random_weights(CeusNet()), random_views(4, PATCH, PATCH) // 32
    with torch.no_grad():
        expected = twin.from_flax(weights).double().eval()(torch.from_numpy(tiles).double()).sigmoid().numpy()
    assert np.ptp(expected) > 0.01
    np.testing.assert_allclose(Segmenter(weights, PATCH).on_tiles(tiles), expected, atol=1e-5)


def test_training_equals_pytorch_and_ignores_padding():
    weights = jax.tree.map(np.float64, random_weights(CeusNet()))
    views, valid = random_views(3, 32, 64), np.array([True, True, False])
    masks = views[..., 0] > 64
    task, batch = DetectionTask(CeusNet(Arithmetic(precision="float64"))), Batch(views, None, masks, None, valid)

    def loss(params):
        mode = {"train": True, "valid": valid, "mutable": ["batch_stats"]}
        logits, changed = task.forward({**weights, "params": params}, batch, 0, **mode)
        return task.judge(logits, batch, 0)[0][:2].mean(), changed

    with jax.enable_x64():
        (ours, changed), gradients = jax.device_get(jax.jit(jax.value_and_grad(loss, has_aux=True))(weights["params"]))

    network = twin.from_flax(weights).double()
    theirs = twin.loss(network(torch.from_numpy(views[:2]).double()), torch.from_numpy(masks[:2]).double())
    theirs.backward()
    expected = {name: each.grad for name, each in network.named_parameters()} | dict(network.named_buffers())
    actual = twin.state_dict({"params": gradients, **changed})
    assert ours == pytest.approx(theirs.item(), rel=1e-9)
    assert_close({n: each.numpy() for n, each in actual.items()}, {n: expected[n].numpy() for n in actual}, 1e-6)


def test_patches_keep_frames_and_mask_together_and_stay_within_their_view():
    """The first two channels hold each pixel's own place."""
    extents, views = np.array([[100, 60], [200, 250]], "f"), np.full((2, 200, 250, FRAMES + 1), 1, np.int8)
    down, across = np.indices((200, 250))
    views[..., 0], views[..., 1] = down // 2, across // 2
    views[..., FRAMES] = (down // 2 - 30) ** 2 + (across // 2 - 20) ** 2 < 50
    rows = np.array([0, 1] * 20 + [PADDING])
    bits = np.random.default_rng(0).integers(0, 2**32, (len(rows), 3), np.uint32)
    sample = jax.jit(DetectionTask().batch)
    batch = jax.device_get(sample(Block(views, extents), rows, bits))

    seen, places = batch.clips[..., 2] == 1, batch.clips[..., :2].astype(int)
    assert batch.valid.tolist() == [True] * 40 + [False]
    assert not batch.clips[~seen].any()
    np.testing.assert_array_equal(batch.labels, seen & (((places - [30, 20]) ** 2).sum(axis=-1) < 50))
    assert places[rows == 0].max(axis=(0, 1, 2)).tolist() == [49, 29]
    assert places[rows == 1].max(axis=(0, 1, 2)).tolist() == [99, 124]
    assert set(np.sign(places[rows == 1, 64, 80, 1] - places[rows == 1, 64, 48, 1])) == {-1, 1}  # mirrored or not

    unaugmented = jax.device_get(sample(Block(views, extents), np.array([1]), None))
    assert unaugmented.labels.sum() == views[1, ..., FRAMES].sum()


@pytest.mark.parametrize("shape", [(1, 1), (120, 112), (256, 257), (400, 360), (90, 700)])
def test_tiles_are_averaged_back_into_place(shape):
    segmenter, views = Segmenter({}, 1024), [random_views(*shape), random_views(*shape[::-1]) // 2]
    segmenter.on_tiles = lambda tiles: tiles[..., 3].astype("f")
    for found, view in zip(segmenter(views), views, strict=True):
        np.testing.assert_array_equal(found, view[..., 3])


def test_tiles_overlap_by_half():
    segmenter = Segmenter({}, 1024)
    segmenter.on_tiles = lambda tiles: np.broadcast_to(np.arange(4, dtype="f")[:, None, None], tiles.shape[:3])
    assert segmenter([random_views(10, 512)])[0][0, ::128].tolist() == [0, 0.5, 1.5, 2]
