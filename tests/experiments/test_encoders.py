"""The frozen encoders with their publishers' weights, which are downloaded."""

import numpy as np
import pytest

from experiments.methods.pretrained.weights import open_encoder, weights_file
from hitan_jax.settings import Architecture


def pictures(count, size):
    rows, columns = np.ogrid[:size, :size]
    waves = [np.sin(rows * (n + 1) / 9) * np.cos(columns * rows / (300 + 100 * n)) for n in range(count)]
    return (127.5 + 127 * np.array(waves)).astype(np.uint8)


@pytest.mark.parametrize("name", ["dinov2-small", "resnet18"])
@pytest.mark.parametrize(("clip_size", "size"), [(224, 224), (40, 75)])
def test_features_equal_pytorchs(name, clip_size, size, tmp_path):
    torch = pytest.importorskip("torch")
    pytest.importorskip("transformers")
    from hitan_jax.porting.peers import encoders

    architecture, frames = Architecture(encoder=name, encoder_size=size), pictures(2, clip_size)
    path = weights_file(architecture, tmp_path)
    ours = open_encoder(architecture, path)(frames)
    expected = encoders.features(name, encoders.open_model(name, path), torch.from_numpy(frames), size).numpy()
    np.testing.assert_allclose(ours, expected, rtol=0, atol=1e-3)
    assert abs(expected[0] - expected[1]).max() > 0.5


def test_resnet_gives_what_timm_gave(tmp_path):
    """The largest features from timm 1.0.32, which needs a torchvision that the CPU build of PyTorch cannot import."""
    recorded = {486: 1.5097, 288: 1.3598, 69: 1.1983, 473: 1.1701, 441: 1.121, 166: 1.0917}
    architecture = Architecture(encoder="resnet18", encoder_size=75)
    features = open_encoder(architecture, weights_file(architecture, tmp_path))(pictures(1, 40))[0]
    assert {place: features[place] for place in np.argsort(-features)[:6]} == pytest.approx(recorded, abs=1e-4)
