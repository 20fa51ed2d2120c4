"""TSN and TSM: their networks, the shift, the flow, and how they sample a clip."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import ndimage

from hitan_jax.model.backbone import Arithmetic
from hitan_jax.model.weights import blank_weights
from hitan_jax.networks.resnet import from_publisher, temporal_shift
from hitan_jax.networks.segments import LARGEST_FLOW, STREAMS, TSMTask, TSNTask, snippets
from hitan_jax.settings import Architecture
from hitan_jax.training.sampling import TURNS, Block, draw
from tests.hitan_jax.helpers import assert_close

TASKS = {"tsn": TSNTask, "tsm": TSMTask}


def task_of(name, segments=3, width=64):
    return TASKS[name].build(Architecture(frames=segments, selected_frames=1, width=width), 3, 2)


def random_bits(count):
    return np.random.default_rng(0).integers(0, 2**32, (count, 3), np.uint32)


def in_our_terms(tensors):
    """From the twin's state, or from its gradients."""
    arrays = {name: tensor.detach().numpy().astype("f") for name, tensor in tensors.items()}
    streams = {
        stream: from_publisher({k.split(".", 2)[2]: v for k, v in arrays.items() if k.startswith(f"backbone.{stream}")})
        for stream in STREAMS
    }
    tree = {kind: {"backbone": {s: each[kind] for s, each in streams.items() if each}} for kind in streams["frame"]}
    tree["params"]["size"] = {"kernel": arrays["size.weight"].T}
    tree["params"]["label_head"] = {"kernel": arrays["label_head.weight"].T, "bias": arrays["label_head.bias"]}
    return tree


def measure_kink_distance(twin, *inputs):
    """Returns how close any ReLU's input is to 0, or any pooling window's two largest positive values to each other."""
    import torch
    from torch.nn import functional

    distances = []

    class Recorder(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__.startswith("relu"):
                distances.append(args[0].abs().min().item())
            if "max_pool" in function.__name__:
                windows = functional.unfold(args[0].flatten(0, 1)[:, None], 3, padding=1, stride=2)
                first, second = windows.topk(2, dim=1).values.unbind(1)
                distances.append((first - second)[first > 0].min().item())
            return function(*args, **(kwargs or {}))

    with torch.no_grad(), Recorder():
        copy.deepcopy(twin)(*inputs)
    return min(distances)


@pytest.mark.parametrize("name", TASKS)
def test_outputs_gradients_and_statistics_equal_the_twins(name):
    torch = pytest.importorskip("torch")
    from hitan_jax.porting.peers.segments import SegmentNetwork

    torch.manual_seed(0)
    twin, random = SegmentNetwork(name, 3, labels=3, width=64, dropout=0).double(), np.random.default_rng(0)
    for norm in (each for each in twin.modules() if isinstance(each, torch.nn.BatchNorm2d)):
        norm.weight.data = torch.tensor(random.choice([-0.6, 0.5, 1], norm.num_features))
        torch.nn.init.normal_(norm.bias, std=0.2)
    model, weights = task_of(name).computed_with(Arithmetic("kernels")).model, in_our_terms(twin.state_dict())
    clips, sizes = random.random((4, 3, 35, 35, sum(twin.channels)), "f"), random.random((4, 2), "f")
    valid, pull = np.array([True, False, True, True]), random.standard_normal((3, 3), "f")

    def get_twin_inputs(clips):
        return torch.tensor(clips[valid]).double().movedim(-1, 2), torch.tensor(sizes[valid]).double()

    # The gradient jumps at a kink, and the processor decides on which side of one float32 rounds.
    while measure_kink_distance(twin, *get_twin_inputs(clips)) < 1e-5:
        clips = random.random(clips.shape, "f")

    def objective(params, clips):
        variables = {**weights, "params": params}
        logits, changed = model.apply(variables, clips, sizes, train=True, valid=valid, mutable=["batch_stats"])
        return (logits[valid] * pull).sum(), (logits[valid], changed["batch_stats"])

    ours = clips if name == "tsn" else clips[..., 0]
    gradients, (logits, statistics) = jax.jit(jax.grad(objective, has_aux=True))(weights["params"], ours)
    expected = twin(*get_twin_inputs(clips))
    expected.backward(torch.tensor(pull).double())
    assert_close(logits, expected.detach().numpy(), 1e-4)
    assert_close(statistics, in_our_terms(twin.state_dict())["batch_stats"], 1e-4)
    assert_close(gradients, in_our_terms({key: each.grad for key, each in twin.named_parameters()})["params"], 2e-4)


@pytest.mark.parametrize("channels", [8, 20, 64])
def test_the_shift_is_a_fixed_convolution_over_each_clips_own_time(channels):
    clips = np.random.default_rng(0).random((2, 4, 3, 2, channels), "f")
    taps = [[0, 0, 1]] * (channels // 8) + [[1, 0, 0]] * (channels // 8)
    taps += [[0, 1, 0]] * (channels - len(taps))
    expected = [ndimage.correlate1d(clips[..., c], taps[c], axis=1, mode="constant") for c in range(channels)]
    shifted = jax.jit(temporal_shift, static_argnums=1)(clips.reshape(8, 3, 2, channels), 4)
    np.testing.assert_array_equal(shifted.reshape(clips.shape), np.stack(expected, axis=-1))


@pytest.mark.parametrize(("name", "channels"), [("tsn", (4,)), ("tsm", ())])
def test_at_full_size_the_backbone_is_resnet_18_and_runs_alone(name, channels):
    task = task_of(name, segments=4, width=512)
    weights = {kind: tree["backbone"] for kind, tree in blank_weights(task.model).items()}
    clips = jax.ShapeDtypeStruct((2, 4, 224, 224, *channels), "f")
    maps = jax.eval_shape(lambda clips: task.backbone().apply(weights, clips, np.ones(2, bool), False), clips)
    assert maps.shape == (2, 4, 7, 7, 512 * len(weights["params"]))
    published, classifier, two_colours = 11_689_512, 513 * 1000, 2 * 64 * 7 * 7
    assert (
        sum(leaf.size for leaf in jax.tree.leaves(weights["params"]["frame"])) == published - classifier - two_colours
    )


@pytest.mark.parametrize(("key_frames", "middles"), [(49, [6, 18, 30, 42]), (3, [0, 0, 1, 1]), (1, [0, 0, 0, 0])])
def test_each_segment_gives_its_middle_in_testing_and_any_frame_in_training(key_frames, middles):
    block, rows = Block(np.arange(key_frames, dtype=np.uint8).reshape(1, -1, 1, 1)), np.zeros(300, int)
    both = jax.jit(lambda bits: [snippets(block, rows, each, 4, 2)[:, :, 0, 0] * 255 for each in (None, bits)])
    tested, trained = np.round(both(random_bits(300)))
    assert tested[0, :, 0].tolist() == middles
    assert (trained[..., 1] - trained[..., 0] == min(1, key_frames - 1)).all()
    if key_frames == 49:
        assert [set(trained[:, s, 0]) for s in range(4)] == [set(range(12 * s, 12 * s + 12)) for s in range(4)]


def test_the_flow_finds_a_known_motion_and_turns_with_the_picture():
    size, motion, count = 72, np.array([2, -3]), 24
    texture = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(size, size)), 3, mode="wrap")
    first = (255 * (texture - texture.min()) / np.ptp(texture)).astype(np.uint8)
    block, bits = Block(np.stack([first, np.roll(first, motion, (0, 1))])[None]), random_bits(count)
    clips = np.asarray(jax.jit(lambda bits: task_of("tsn", 1).batch(block, jnp.zeros(count, int), bits).clips)(bits))

    arrow = np.zeros((9, 9))
    arrow[tuple(4 + motion)] = 1
    turns = np.asarray(draw(bits, 0).turn)
    assert set(turns) == set(range(len(TURNS)))
    for (frame,), turn in zip(clips, turns, strict=True):
        before, after = (TURNS[turn](each) / 255 for each in block.clips[0])
        assert_close(frame[..., :2], np.stack([before, after - before], axis=-1))
        error = frame[12:-12, 12:-12, 2:] * LARGEST_FLOW * size - (np.argwhere(TURNS[turn](arrow))[0] - 4)
        assert np.abs(error).mean() < 0.1
