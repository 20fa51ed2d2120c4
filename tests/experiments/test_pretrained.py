"""`hitan-pretrained` and `probe`: their weights, the cache of features, and what is fitted in a fold."""

import hashlib
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from data_pipeline.cohort import ArrayClips
from data_pipeline.errors import InputError
from data_pipeline.npz import save_cohort
from experiments.methods.hitan import HITAN
from experiments.methods.network import load_weights
from experiments.methods.pretrained.features import FeatureCache, all_features
from experiments.methods.pretrained.weights import FILE, admit_weights, open_encoder, weights_file
from experiments.stored_model import open_model
from hitan_jax.inference import Classifier
from hitan_jax.networks.encoders import Encoder
from hitan_jax.settings import Architecture
from tests.experiments.commands import here, refusal, stopped_at_a_checkpoint
from tests.experiments.made_up import FOUR_TYPES, cohort_of, read_csv

pytestmark = pytest.mark.usefixtures("no_score_pictures")

SMALL = Architecture(encoder="resnet18", encoder_size=32, frames=3, selected_frames=2)
FLAGS = "--encoder", "resnet18", "--encoder-size", 32, "--frames", 3, "--selected-frames", 2, "--folds", 3, "--fold", 0


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pretrained")
    cohort = replace(cohort_of(60, key_frames=5), cache=folder / "cache")
    save_cohort(cohort, folder / "cohort.npz")
    for model in "hitan-pretrained", "probe":
        here("cv", folder / "cohort.npz", "--model", model, "--out", folder / model, "--cache", cohort.cache, *FLAGS)
    (split, *_) = json.loads((folder / "probe/splits.json").read_text())
    return folder, cohort, {part: [cohort.cases.names.index(name) for name in split[part]] for part in split}


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    return weights_file(SMALL, tmp_path_factory.mktemp("cache"))


def probabilities(folder):
    rows = read_csv(folder / "predictions.csv")
    return np.array([[row[f"p_{label}"] for label in FOUR_TYPES.labels] for row in rows], float)


def folder_with(tensors, folder):
    folder.mkdir()
    save_file(tensors, folder / FILE)
    return folder


def test_the_probe_is_scikit_learns_and_hitan_blends_it_in_by_half(study, published):
    folder, cohort, split = study
    frames = cohort.clips.array[:, [0, 2, 4]].reshape(-1, 16, 16)
    features = open_encoder(SMALL, published)(frames).reshape(60, 3, -1)
    seen, test, means = split["train"] + split["validation"], split["test"], features.mean(axis=1, dtype=float)
    reference = make_pipeline(StandardScaler(), LogisticRegression(C=0.01)).fit(means[seen], cohort.cases.labels[seen])
    np.testing.assert_allclose(probabilities(folder / "probe"), reference.predict_proba(means[test]), atol=1e-4)

    model = open_model(folder / "hitan-pretrained")
    architecture = model.description.architecture
    weights = load_weights(model.fold(0).folder, architecture, FOUR_TYPES)
    np.testing.assert_allclose(weights["batch_stats"]["backbone"]["mean"], means[split["train"]].mean(0), atol=1e-5)
    weights["batch_stats"]["probe"]["share"] = np.zeros(1, np.float32)
    alone = Classifier(HITAN.task(architecture, FOUR_TYPES), weights).verdict(features[test], cohort.sizes[test])
    blend = softmax((alone.label_logits + reference.decision_function(means[test])) / 2, axis=1)
    np.testing.assert_allclose(probabilities(folder / "hitan-pretrained"), blend, atol=1e-4)
    assert np.mean(alone.label_logits.argmax(axis=1) == cohort.cases.labels[test]) > 0.5


@pytest.mark.parametrize("model", ["hitan-pretrained", "probe"])
def test_predict_repeats_the_test_scores_from_an_empty_cache_and_the_run_names_its_weights(model, study, tmp_path):
    folder, _, split = study
    here("predict", folder / model, folder / "cohort.npz", "--out", tmp_path / "out", "--cache", tmp_path / "cache")
    np.testing.assert_allclose(probabilities(tmp_path / "out")[split["test"]], probabilities(folder / model), atol=1e-5)
    record = json.loads((folder / model / "config.json").read_text())["model"]["encoder_weights"]
    assert (record["repository"], record["licence"]) == ("timm/resnet18.a1_in1k", "Apache-2.0")


def test_a_stopped_run_ends_as_an_undisturbed_one(study, tmp_path):
    folder, cohort, _ = study
    command = "cv", folder / "cohort.npz", "--model", "hitan-pretrained", "--out", tmp_path, "--cache", cohort.cache
    stopped_at_a_checkpoint(*command, *FLAGS)
    here(*command, *FLAGS)
    np.testing.assert_array_equal(probabilities(tmp_path), probabilities(folder / "hitan-pretrained"))


def test_each_frame_is_encoded_once_and_again_only_if_its_file_is_damaged(tmp_path, monkeypatch):
    counts, encode = [], Encoder.__call__
    monkeypatch.setattr(Encoder, "__call__", lambda self, frames: counts.append(len(frames)) or encode(self, frames))
    frames = np.random.default_rng(0).integers(0, 256, (6, 16, 16), np.uint8)
    first = FeatureCache(SMALL, tmp_path).features(frames[[0, 1, 1, 2, 3]])
    damaged = next((tmp_path / "features").glob("*/*"))
    damaged.write_bytes(damaged.read_bytes()[:-4] + b"junk")
    cache = FeatureCache(SMALL, tmp_path)
    np.testing.assert_allclose(cache.features(frames)[[0, 1, 1, 2, 3]], first, atol=1e-5)
    cache.features(frames[::-1])
    assert counts == [4, 3]
    changes = {}, {"encoder_size": 33}, {"encoder": "dinov2-small"}, {"encoder_sha256": "0" * 64}
    assert len({FeatureCache(replace(SMALL, **change), tmp_path).key for change in changes}) == 4


def test_the_bmode_view_is_encoded_too_and_times_follow_the_frames(study):
    _, cohort, _ = study
    dual = replace(cohort, bmode=ArrayClips(cohort.clips.array[::-1]), arrivals=np.ones(60, np.float32))
    examples = HITAN.examples(dual, replace(SMALL, use_bmode=True, use_time=True))
    single = all_features(HITAN.examples(cohort, SMALL))
    np.testing.assert_array_equal(all_features(examples), np.stack([single, single[::-1]], axis=-1))
    assert examples.times[7].tolist() == [-1, 1, 3]


def test_a_model_keeps_to_the_weights_that_it_was_trained_with(study, published, tmp_path, capsys):
    folder, _, _ = study
    tensors = load_file(published)
    own = folder_with(tensors | {"bn1.bias": tensors["bn1.bias"] + 0.5}, tmp_path / "own")
    sha256 = hashlib.sha256((own / FILE).read_bytes()).hexdigest()
    train = (
        "cv",
        folder / "cohort.npz",
        "--model",
        "probe",
        "--out",
        tmp_path / "run",
        "--cache",
        folder / "cache",
        *FLAGS,
    )
    here(*train, "--encoder-weights", own)
    config = (tmp_path / "run/config.json").read_text()
    unknown = dict.fromkeys(["repository", "revision", "licence"])
    assert json.loads(config)["model"]["encoder_weights"] == {"sha256": sha256, **unknown} and str(own) not in config
    assert abs(probabilities(tmp_path / "run") - probabilities(folder / "probe")).max() > 0.01
    assert "encoder" in refusal(capsys, *train)

    predict = "predict", tmp_path / "run", folder / "cohort.npz", "--out", tmp_path / "out", "--cache", tmp_path / "new"
    assert sha256 in refusal(capsys, *predict)
    assert "other weights" in refusal(capsys, *predict, "--encoder-weights", published.parent)
    here(*predict, "--encoder-weights", shutil.move(own, tmp_path / "moved"))
    np.testing.assert_allclose(
        probabilities(tmp_path / "out")[study[2]["test"]], probabilities(tmp_path / "run"), atol=1e-5
    )


@pytest.mark.parametrize("fault", ["no file", "truncated", "deeper", "renamed", "reshaped", "another encoder"])
def test_wrong_weights_are_refused_with_what_to_download(fault, published, tmp_path):
    tensors = load_file(published)
    if fault == "deeper":
        tensors["layer1.2.conv1.weight"] = tensors["layer1.1.conv1.weight"].copy()
    if fault == "renamed":
        tensors["stem.weight"] = tensors.pop("conv1.weight")
    if fault == "reshaped":
        tensors["conv1.weight"] = tensors["conv1.weight"][:, :1].copy()
    folder = folder_with(tensors, tmp_path / "weights")
    if fault == "no file":
        (folder / FILE).rename(folder / "pytorch_model.bin")
    if fault == "truncated":
        (folder / FILE).write_bytes((folder / FILE).read_bytes()[:-100])
    architecture = replace(SMALL, encoder="dinov2-small") if fault == "another encoder" else SMALL
    with pytest.raises(InputError, match=r"Download https://huggingface.co/\S+/model.safetensors into a folder"):
        admit_weights(architecture, folder, tmp_path / "cache")
    assert not list(tmp_path.glob("cache/*/*.safetensors"))


def test_without_the_hub_the_message_says_what_to_download(study, tmp_path, monkeypatch, capsys):
    def unreachable(*arguments, **options):
        cause = ConnectionError("proxy http://user:secret@proxy.invalid/file?signature=secret\nrefused")
        raise FileNotFoundError("Not in the local cache.") from cause

    monkeypatch.setattr("huggingface_hub.hf_hub_download", unreachable)
    command = "cv", study[0] / "cohort.npz", "--out", tmp_path / "run", "--cache", tmp_path / "cache"
    message = refusal(capsys, *command, "--model", "hitan-pretrained")
    assert "facebook/dinov2-small" in message and "--encoder-weights" in message
    assert "FileNotFoundError: Not in the local cache; caused by ConnectionError: proxy http://proxy.invalid" in message
    assert "refused" in message and "secret" not in message
    assert not (tmp_path / "run").exists()
