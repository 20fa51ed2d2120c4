"""C3D, R(2+1)D and the reconstructed DWFN."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import ndimage

from hitan_jax.model.backbone import Arithmetic
from hitan_jax.model.weights import blank_weights
from hitan_jax.networks import dwfn
from hitan_jax.networks.c3d import C3DTask
from hitan_jax.networks.dwfn import DWFNTask
from hitan_jax.networks.r2plus1d import CHANNELS, STEM, Factored, R2Plus1DTask, middle_channels
from hitan_jax.settings import Architecture
from hitan_jax.training.sampling import Block
from tests.hitan_jax.helpers import assert_close, random_weights

TASKS = {"c3d": C3DTask, "r2plus1d": R2Plus1DTask, "dwfn": DWFNTask}
PYTORCH_NAMES = {"kernel": "weight", "scale": "weight", "bias": "bias", "mean": "running_mean", "var": "running_var"}


def task_of(name, **settings):
    return TASKS[name].build(Architecture(**{"selected_frames": 1, "use_bmode": name == "dwfn", **settings}), 3, 2)


def case_shape(name, architecture, size):
    return (size, size, len(dwfn.plane_kinds(architecture))) if name == "dwfn" else (architecture.frames, size, size)


def in_pytorchs_terms(tree):
    return {
        ".".join([*(part.key for part in path[1:-1]), PYTORCH_NAMES[path[-1].key]]): (
            np.moveaxis(np.asarray(leaf), [-1, -2], [0, 1]) if leaf.ndim > 1 else np.asarray(leaf)
        )
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


@pytest.mark.parametrize(("name", "frames", "size"), [("c3d", 5, 34), ("r2plus1d", 6, 35), ("dwfn", 5, 18)])
def test_outputs_gradients_and_statistics_equal_the_twins(name, frames, size):
    torch = pytest.importorskip("torch")
    from hitan_jax.porting.peers import volumes

    # A rare draw puts a value so near a kink of ReLU or pooling that rounding decides its gradient.
    model, random = task_of(name, frames=frames).computed_with(Arithmetic("kernels")).model, np.random.default_rng(1)
    weights, valid = random_weights(model), np.array([True, True, False, True, True])
    clips, sizes = random.random((5, *case_shape(name, model.architecture, size)), "f"), random.random((5, 2), "f")
    pull = random.standard_normal((4, 3), "f")

    def objective(params):
        logits, changed = model.apply(
            {**weights, "params": params}, clips, sizes, train=True, valid=valid, mutable=True
        )
        return (logits[valid] * pull).sum(), (logits[valid], changed["batch_stats"])

    gradients, (logits, statistics) = jax.jit(jax.grad(objective, has_aux=True))(weights["params"])

    twin = getattr(volumes, type(model).__name__)(3).double()
    twin.load_state_dict(twin.state_dict() | {k: torch.tensor(v) for k, v in in_pytorchs_terms(weights).items()})
    twin.dropout = torch.nn.Identity()
    pictures = torch.tensor(clips[valid]).double()
    inputs = [pictures]
    if name == "dwfn":
        inputs = [pictures[..., :-1].unflatten(3, (frames, 4)).permute(0, 4, 3, 1, 2), pictures[:, None, ..., -1]]
    expected = twin(*inputs, torch.tensor(sizes[valid]).double())
    expected.backward(torch.tensor(pull).double())
    assert_close(logits, expected.detach().numpy(), 1e-4)
    theirs = {key: value.grad.numpy() for key, value in twin.named_parameters()}
    assert_close(in_pytorchs_terms({"params": gradients}), theirs, 1e-4)
    theirs = {key: value.numpy() for key, value in twin.named_buffers() if "running" in key}
    assert_close(in_pytorchs_terms({"batch_stats": statistics}), theirs, 1e-4)


@pytest.mark.parametrize("name", TASKS)
@pytest.mark.parametrize(("frames", "size"), [(4, 16), (33, 101)])
def test_one_set_of_weights_takes_any_size(name, frames, size):
    model = task_of(name, frames=frames).computed_with(Arithmetic("kernels")).model
    clips = jax.ShapeDtypeStruct((2, *case_shape(name, model.architecture, size)), "f")
    assert jax.eval_shape(model.apply, blank_weights(model), clips, np.zeros((2, 2), "f")).shape == (2, 3)


@pytest.mark.parametrize("name", ["c3d", "r2plus1d"])
def test_the_backbone_runs_alone_on_the_models_weights(name):
    task = task_of(name)
    weights = {kind: tree["backbone"] for kind, tree in blank_weights(task.model).items()}
    clips, valid = jax.ShapeDtypeStruct((2, 20, 64, 64), "f"), np.ones(2, bool)
    maps = jax.eval_shape(lambda clips: task.backbone().apply(weights, clips, valid, False), clips)
    assert maps.shape == {"c3d": (2, 1, 4, 4, 256), "r2plus1d": (2, 2, 2, 2, 256)}[name]


def test_a_factored_layer_has_nearly_the_weights_of_a_full_one():
    for inputs, outputs in zip((STEM, *CHANNELS), CHANNELS, strict=False):
        share = middle_channels(inputs, outputs) * (9 * inputs + 3 * outputs) / (27 * inputs * outputs)
        assert 0.88 < share <= 1


def test_without_its_relu_a_factored_layer_is_one_3d_convolution():
    random, layer, valid = np.random.default_rng(0), Factored(16, Arithmetic()), np.ones(1, bool)
    maps = random.random((1, 5, 7, 6, 8), "f")
    middle = middle_channels(8, 16)
    spatial, temporal = random.random((1, 3, 3, 8, middle), "f"), random.standard_normal((3, 1, 1, middle, 16), "f")
    ones, zeros = np.ones(middle, "f"), np.zeros(middle, "f")
    weights = {  # all that reaches the ReLU is positive, and the BatchNorm does nothing
        "params": {
            "spatial": {"kernel": spatial},
            "temporal": {"kernel": temporal},
            "norm": {"scale": ones, "bias": zeros},
        },
        "batch_stats": {"norm": {"mean": zeros, "var": ones - 1e-5}},
    }
    full = np.einsum("hwim,tmo->thwio", spatial[0], temporal[:, 0, 0], dtype=float)
    padded = np.pad(maps[0], [(1, 1)] * 3 + [(0, 0)])
    patches = np.lib.stride_tricks.sliding_window_view(padded, (3, 3, 3), axis=(0, 1, 2))[::2, ::2, ::2]
    actual = jax.jit(lambda maps: layer.apply(weights, maps, valid, False))(maps)
    assert_close(actual[0], np.einsum("abcithw,thwio->abco", patches, full))


def test_the_ablations_drop_their_weights():
    full, no_bmode, no_watershed = (
        blank_weights(task_of("dwfn", **settings).model)["params"]
        for settings in ({}, {"use_bmode": False}, {"use_watershed": False})
    )
    assert set(full) - set(no_bmode) == {"bmode_backbone"}
    assert [each["backbone"]["conv1"]["kernel"].shape[-2] for each in (full, no_watershed)] == [4, 1]


def test_a_warp_equals_scipys_and_zooms_the_flow_and_blurs_no_runoff_map():
    random, kinds = np.random.default_rng(0), np.arange(5)
    planes = random.random((2, 20, 20, 5), "f")
    zoom, shift = np.array([[1.05, -1.05], [0.95, 0.95]], "f"), np.array([[0.049, -0.021], [-0.031, 0.043]], "f")
    warped = jax.jit(lambda *each: dwfn.warp(planes, kinds, *each))(zoom, shift)
    for case, kind in np.ndindex(2, 5):
        offset = 9.5 - (9.5 + 20 * shift[case]) / zoom[case]
        way = {"order": 0 if kind == dwfn.RUNOFF else 1, "mode": "grid-constant"}
        moved = ndimage.affine_transform(planes[case, ..., kind], 1 / zoom[case], offset, **way)
        factor = {dwfn.DOWNWARD: zoom[case, 0], dwfn.RIGHTWARD: zoom[case, 1]}.get(kind, 1)
        assert_close(warped[case, ..., kind], factor * moved)


def test_augmentation_keeps_to_the_supplements_ranges_and_mirrors_the_flow_with_the_picture():
    task, size = task_of("dwfn", frames=1), 64
    planes = np.zeros((1, 5, size, size), np.uint8)
    planes[0, dwfn.CONTRAST, 28:36, 28:36] = planes[0, dwfn.BMODE, 28:36, 44:52] = 255  # at the centre; on the right
    planes[0, [dwfn.RIGHTWARD, dwfn.DOWNWARD]] = dwfn.NO_FLOW + 51
    rows, bits = jnp.zeros(200, int), np.random.default_rng(0).integers(0, 2**32, (200, 3), np.uint32)
    batch = jax.jit(lambda bits: task.batch(Block(np.moveaxis(planes, 1, -1)), rows, bits).clips.transpose(0, 3, 1, 2))
    plain, drawn = np.asarray(batch(None)), np.asarray(batch(bits))
    assert_close(plain[0, :, 32, 32], np.array([1, 0, 0.2, 0.2, 0]))

    centres, marks = (np.array([*map(ndimage.center_of_mass, drawn[:, k])]) for k in (dwfn.CONTRAST, dwfn.BMODE))
    shifts, zooms = (centres - 31.5) / size, (marks - centres)[:, 1] / 16
    assert shifts.max(axis=0).min() > 0.045 and shifts.min(axis=0).max() < -0.045 and abs(shifts).max() < 0.051
    assert 0.945 < abs(zooms).min() < 0.96 and 1.04 < abs(zooms).max() < 1.055
    assert 0.4 < np.mean(zooms < 0) < 0.6
    np.testing.assert_allclose(drawn[:, dwfn.RIGHTWARD, 32, 32], 0.2 * zooms, rtol=0.01)
    np.testing.assert_allclose(drawn[:, dwfn.DOWNWARD, 32, 32], 0.2 * abs(zooms), rtol=0.01)
