"""What each variant and rival can learn, what it needs of a cohort, and how it is ported."""

import shutil
from dataclasses import asdict, replace

import numpy as np
import onnxruntime
import pytest
import torch

from data_pipeline.cohort import ArrayClips
from data_pipeline.npz import save_cohort
from experiments.methods.interface import FoldTask
from experiments.predictor import Predictor
from experiments.registry import METHODS
from experiments.settings.experiment import Experiment
from experiments.settings.flat import with_settings
from experiments.storage.choice import Choice, write_choice
from experiments.stored_model import new_model, open_model
from hitan_jax.porting import twin
from tests.experiments.commands import here, refusal
from tests.experiments.made_up import TWO_LABELS, cases_of, cohort_of
from tests.experiments.porting_helpers import DESCRIPTION, KEY_FRAMES, SIZE, store_model, weights_in
from tests.hitan_jax.helpers import assert_identical

CASES, FRAMES = 80, 6
LABELS = np.arange(CASES) % 2


def paired(clips, bmode=None):
    """Each patient has one case of either label."""
    return replace(
        cohort_of(CASES, TWO_LABELS, size=8, key_frames=FRAMES),
        cases=cases_of(LABELS, np.arange(CASES) // 2, TWO_LABELS),
        clips=ArrayClips(clips),
        sizes=np.ones((CASES, 2), np.float32),
        arrivals=np.zeros(CASES, np.float32),
        bmode=None if bmode is None else ArrayClips(bmode),
    )


def twice(random):
    """Noisy clips that brighten, each of them two times."""
    greys = random.uniform(40, 90, (CASES // 2, 1, 1, 1)) + 20 * np.arange(FRAMES)[None, :, None, None]
    return (greys + random.normal(0, 15, (CASES // 2, FRAMES, 8, 8))).clip(0, 255).astype(np.uint8).repeat(2, axis=0)


def forwards_and_backwards():
    clips = twice(np.random.default_rng(0))
    clips[1::2] = clips[1::2, ::-1]
    return paired(clips)


def told_by_bmode():
    random = np.random.default_rng(1)
    clips, bmode = twice(random), random.integers(40, 120, (CASES, FRAMES, 8, 8), np.uint8)
    bmode[1::2, :, 3:5, 3:5] = 230
    return paired(clips, bmode)


def accuracy(cohort, folder, name):
    """On half the patients, after training on the others as `cv` would."""
    settings = {**METHODS[name].defaults, "frames": FRAMES, "selected_frames": 3, "width": 16, "epochs": 40}
    experiment = with_settings(Experiment(name), settings)
    train, validation, test = np.split(np.arange(CASES), [30, 40])
    fold = FoldTask(0, 0, train, validation, folder / name)
    fold.folder.mkdir()
    ((_, model),) = METHODS[name].family.build(experiment, None).fit(cohort, [fold])
    return np.mean(model.score(cohort, test).labels.argmax(axis=1) == LABELS[test])


@pytest.mark.parametrize(("name", "make"), [("hitan-time", forwards_and_backwards), ("hitan-dual", told_by_bmode)])
def test_a_variant_learns_what_hitan_cannot_see(tmp_path, name, make):
    assert accuracy(make(), tmp_path, name) > 0.95
    assert accuracy(make(), tmp_path, "hitan") == 0.5


@pytest.mark.parametrize("name", ["tcn", "cnn-lstm"])
def test_a_rival_learns_the_order_of_frames(tmp_path, name):
    assert accuracy(forwards_and_backwards(), tmp_path, name) > 0.95


def test_what_a_cohort_lacks_is_named(tmp_path, capsys):
    cohort = forwards_and_backwards()
    untimed = np.where(np.arange(CASES)[:, None] == 7, np.nan, cohort.times)
    for model, changes, message in [
        ("hitan-time", {"times": untimed}, "there is none for case-7. Give `fps`"),
        ("hitan-time", {"arrivals": None}, "hitan prepare --npz"),
        ("hitan-dual", {}, "needs a B-mode view"),
    ]:
        save_cohort(replace(cohort, **changes), tmp_path / "cohort.npz")
        assert message in refusal(capsys, "cv", tmp_path / "cohort.npz", "--out", tmp_path / "run", "--model", model)
        assert not (tmp_path / "run").exists()


def test_without_a_bolus_time_counts_from_the_first_key_frame(capsys):
    cohort = forwards_and_backwards()
    cohort = replace(cohort, times=cohort.times + 10, arrivals=np.where(np.arange(CASES) == 1, np.nan, 12))
    times = METHODS["hitan-time"].family.examples(cohort, variant(use_time=True).architecture).times
    np.testing.assert_array_equal(times[:2], [np.arange(FRAMES) - 2, np.arange(FRAMES)])
    assert "No contrast is seen to arrive in case-1." in capsys.readouterr().err


def variant(**settings):
    return replace(DESCRIPTION, architecture=replace(DESCRIPTION.architecture, **settings))


def test_a_head_on_an_encoder_is_exported_and_comes_back(tmp_path):
    """An export is written only if it gives our probabilities."""
    settings = {"second_level": "none", "encoder": "resnet18", "use_time": True, "use_bmode": True}
    model = store_model(tmp_path / "model", variant(**settings))
    here("port", "export", model, "--to", "torch", "--out", tmp_path / "x")
    here("port", "import", tmp_path / "x", "--out", tmp_path / "back")
    assert_identical(weights_in(tmp_path / "back"), weights_in(model))
    assert open_model(tmp_path / "back").description == variant(**settings)


def test_a_fold_of_auto_exports_what_it_picked(tmp_path):
    picked = replace(variant(second_level="global-global", use_bmode=True), method="hitan-dual")
    source = store_model(tmp_path / "source", picked)
    with new_model(tmp_path / "auto", replace(DESCRIPTION, method="auto")) as fold:
        shutil.copytree(source / "fold_0", fold / picked.method)
        write_choice(fold, Choice(picked.method, asdict(picked.architecture), SIZE, {}, {}))
    here("port", "export", tmp_path / "auto", "--to", "torch", "--out", tmp_path / "x")
    here("port", "import", tmp_path / "x", "--out", tmp_path / "back")
    assert open_model(tmp_path / "back").description == picked
    assert_identical(weights_in(tmp_path / "back"), weights_in(source))


def test_onnx_takes_both_views_and_times_from_an_npz(tmp_path):
    description = variant(second_level="local-local", use_time=True, use_bmode=True, use_size=False)
    model, cohort = (
        store_model(tmp_path / "model", description),
        cohort_of(3, DESCRIPTION.hierarchy, 0, SIZE, KEY_FRAMES),
    )
    extras = {"arrivals": np.float32([2.5, np.nan, 0]), "bmode": ArrayClips(255 - cohort.clips.array)}
    save_cohort(replace(cohort, preprocessing=DESCRIPTION.preprocessing, **extras), tmp_path / "cohort.npz")
    here("port", "export", model, "--to", "onnx", "--out", tmp_path / "x")
    with np.load(tmp_path / "cohort.npz") as arrays:
        inputs = {"clips": np.stack([arrays["clips"], arrays["bmode"]], axis=-1), "times": arrays["elapsed"]}
    (labels,) = onnxruntime.InferenceSession(tmp_path / "x").run(["labels"], inputs)
    rows = Predictor(model).predict(tmp_path / "cohort.npz").rows()
    expected = [[float(row[f"p_{name}"]) for name in DESCRIPTION.hierarchy.labels] for row in rows]
    np.testing.assert_allclose(labels, expected, rtol=0, atol=1e-5)


def test_the_twin_will_not_guess_times():
    record = variant(use_time=True).to_record()
    scorer = twin.Scorer(record, twin.HiTAN(4, 2, **record["architecture"]).state_dict())
    with pytest.raises(ValueError, match="times must be"):
        scorer(torch.zeros(1, KEY_FRAMES, SIZE, SIZE, dtype=torch.uint8), torch.zeros(1, 2))


def test_a_foreign_ablation_is_imported_under_its_name(tmp_path, capsys):
    torch.save(twin.HiTAN(2, 2, width=16, use_size=False, second_level="none").state_dict(), tmp_path / "theirs.pt")
    words = "port", "import", tmp_path / "theirs.pt", "--map", tmp_path / "map.toml", "--out", tmp_path / "model"
    heads = 'labels = ["a", "b"]\ngroups = ["a", "b"]\n[architecture]\n'
    (tmp_path / "map.toml").write_text(heads + "use_time = true")
    assert "our own variants" in refusal(capsys, *words)
    (tmp_path / "map.toml").write_text(heads + 'second_level = "none"')
    here(*words)
    assert open_model(tmp_path / "model").description.method == "nl-tan"
