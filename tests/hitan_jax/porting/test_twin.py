import numpy as np
import pytest
import torch

from experiments.benchmarks.inference import compare, with_norms_folded
from hitan_jax.porting import twin
from hitan_jax.porting.agreement import made_up_cases
from hitan_jax.training.sampling import frame_indices
from tests.hitan_jax.porting.colleagues import as_if_trained

CLIPS, SIZES = made_up_cases(3, 20, 16)


def scorer(size_unit="mm", **architecture):
    settings = {
        "hierarchy": {"labels": "abc", "groups": "xy", "parents": [1, 0, 1]},
        "architecture": architecture,
        "preprocessing": {"size": 16, "key_frames": 20},
        "size_unit": size_unit,
    }
    torch.manual_seed(0)
    network = as_if_trained(twin.HiTAN(3, 2, **architecture), CLIPS / np.float32(255), SIZES)
    return twin.Scorer(settings, network.state_dict())


@pytest.mark.parametrize(("key_frames", "frames"), [(48, 20), (4, 3), (3, 20), (7, 1)])
def test_it_samples_our_frames(key_frames, frames):
    assert twin.frame_indices(key_frames, frames) == frame_indices(np.zeros(1, int), key_frames, frames)[0].tolist()


@pytest.mark.parametrize("settings", [{"use_size": False}, {"size_unit": None}])
def test_sizes_count_only_where_the_model_has_them(settings):
    score, clips = scorer(**settings), torch.from_numpy(CLIPS)
    for parameter in score.network.size.parameters() if score.network.size else []:
        parameter.fill_(1)
    assert torch.equal(score(clips).labels, score(clips, torch.from_numpy(SIZES)).labels)


def test_the_benchmarks_peers_must_do_the_same_work():
    plain, inputs = scorer(), (torch.from_numpy(CLIPS), torch.from_numpy(SIZES))
    torch.testing.assert_close(with_norms_folded(plain)(*inputs), plain(*inputs), rtol=0, atol=1e-5)
    with pytest.raises(AssertionError, match="careless"):
        compare("", lambda *_: np.zeros(2), {"careless": lambda *_: np.full(2, 1e-3)}, CLIPS, SIZES, quick=True)
