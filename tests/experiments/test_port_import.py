import re
from pathlib import Path

import numpy as np
import pytest
import torch

from data_pipeline.errors import InputError
from data_pipeline.labels import canonical
from experiments.porting.map_file import EXAMPLE, read_map
from experiments.storage.training_record import BOLUS_RANGES
from experiments.stored_model import open_model
from hitan_jax.porting import twin
from hitan_jax.porting.agreement import made_up_cases
from tests.experiments.made_up import cohort_of
from tests.experiments.porting_helpers import FRAMES, KEY_FRAMES, SIZE, refusal, run
from tests.hitan_jax.porting.colleagues import WIDTH, FusedNet, SequentialNet, as_if_trained

CLIPS, SIZES = made_up_cases(8, FRAMES, SIZE)
SETTINGS = f"[architecture]\nframes = {FRAMES}\nselected_frames = 3\n[preprocessing]\nsize = {SIZE}\n"


def trained(kind):
    torch.manual_seed(0)
    return as_if_trained(kind(), CLIPS, SIZES)


def answers(network, clips=CLIPS, sizes=SIZES):
    return [logits.softmax(1).numpy() for logits in network(torch.from_numpy(clips), torch.from_numpy(sizes))]


def command(folder, saved, text, reference=None):
    torch.save(saved, folder / "theirs.pth")
    words = ["import", folder / "theirs.pth", "--out", folder / "model"]
    if text:
        (folder / "map.toml").write_text(text + SETTINGS)
        words += ["--map", folder / "map.toml"]
    if reference:
        np.savez(folder / "reference.npz", clips=CLIPS, sizes=SIZES, probabilities=answers(reference)[0])
        words += ["--reference", folder / "reference.npz"]
    return words


@pytest.mark.parametrize(("kind", "positive"), [(SequentialNet, "malignant"), (FusedNet, "biopsy")])
def test_a_colleagues_model_gives_their_probabilities_under_their_names(tmp_path, capsys, kind, positive):
    network = trained(kind).half()
    saved = {"epoch": 3, "state_dict": torch.nn.DataParallel(network).state_dict()}
    run(*command(tmp_path, saved, kind.MAP, reference=network.float()))
    assert "repeats the probabilities" in capsys.readouterr().out

    model, stated = open_model(tmp_path / "model"), read_map(tmp_path / "map.toml")
    cohort, hierarchy = cohort_of(8, size=SIZE, key_frames=KEY_FRAMES), model.description.hierarchy
    scores = model.load(model.fold(0)).score(cohort, np.arange(8))
    labels, groups = answers(network, cohort.clips.array[:, [0, 3, 5, 8, 10]], cohort.sizes)
    assert np.ptp(labels, axis=0).min() > 1e-3
    for ours, names, theirs, their_names in [
        (scores.labels, hierarchy.labels, labels, stated.labels),
        (scores.coarse, hierarchy.groups, groups, stated.groups),
    ]:
        order = [names.index(canonical(name)) for name in their_names]
        assert order != sorted(order)
        np.testing.assert_allclose(ours[:, order], theirs, rtol=0, atol=1e-5)
    assert model.description.positive == positive


@pytest.mark.parametrize("name", re.findall(r"(\w+) =", SequentialNet.MAP.partition("[conventions]")[2]))
def test_an_unstated_convention_is_announced_and_the_reference_catches_it(tmp_path, capsys, name):
    network, text = trained(SequentialNet), re.sub(rf"{name} =.*", "", SequentialNet.MAP)
    said = refusal(capsys, *command(tmp_path, network.state_dict(), text, reference=network))
    assert f"  {name} = " in said and "differs from the probabilities" in said


def test_the_twins_own_state_dict_needs_only_labels(tmp_path, capsys):
    state = twin.HiTAN(2, 2, width=WIDTH, use_size=False).state_dict()
    said = refusal(capsys, *command(tmp_path, state, None))
    assert "--map" in said and "problems" not in said
    run(*command(tmp_path, state, 'labels = ["no", "yes"]\ngroups = ["no", "yes"]\nwhole_views = true\n'))
    said = capsys.readouterr().err
    assert "Not checked" in said and "gamma = 1.2" in said and "size = " not in said
    assert "needs_bolus = true" in said and 'key_frame_rule = "histogram"' in said
    assert open_model(tmp_path / "model").fold(0).training_record.content_ranges == BOLUS_RANGES
    description = open_model(tmp_path / "model").description
    assert description.preprocessing.key_frame_rule == "histogram"
    assert (description.size_unit, description.architecture.width, description.preprocessing.size) == (None, 16, SIZE)


def test_every_misfit_is_listed_at_once(tmp_path, capsys):
    state = trained(SequentialNet).state_dict()
    del state["features.4.running_var"], state["fine.phi.bias"]
    state |= {"temperature": torch.ones(1), "embed.0.bias": torch.ones(7), "fc4.weight": torch.ones(5, WIDTH)}
    state |= {"lgta.F.weight": state["guide.weight"], "fc2.bias": torch.ones(2, dtype=torch.int8)}
    state["features.0.bias"][0], state["features.1.running_var"][0] = torch.nan, -1
    said = refusal(capsys, *command(tmp_path, state, SequentialNet.MAP.replace("[names]", '[names]\ntypo = "gru"')))
    expected = [
        "missing: backbone.conv2.norm.running_var [8]",
        "missing: lgta.attend.V.linear.bias [16] (if the layer has none",
        "extra: temperature [1]",
        "misshapen: embed.0.bias [7], mapped to descriptor.bias; it should be [16]",
        "misshapen: fc4.weight [5, 16], mapped to label_head.weight; it should be [4, 16]",
        "given twice: lgta.F.weight",
        "int8",
        "NaN",
        "negative variance",
        "the map names typo",
    ]
    assert [line for line in expected if line not in said] == []
    assert f"theirs.pth has {len(expected)} problems" in said


@pytest.mark.parametrize(
    ("kind", "old", "new", "message"),
    [
        (FusedNet, 'bare_matrices = "x @ W"', "", "ambiguous: U_z [16, 16]"),
        (FusedNet, 'size_unit = "mm"', "", "needs size_unit"),
        (SequentialNet, '"gru.Ur"], ["gru.Wz"', '"gru.Wz"], ["gru.Ur"', "cannot share a row"),
        (SequentialNet, 'without_bias = ["lgta.F"]', "", "missing: lgta.F.bias"),
        (SequentialNet, '["lgta.F"]', '["lgta.F", "descriptor"]', "without_bias lists descriptor"),
        (SequentialNet, 'ignore = ["decoder"]', "", "extra: decoder.weight"),
    ],
)
def test_nothing_is_guessed_or_left_out(tmp_path, capsys, kind, old, new, message):
    assert message in refusal(capsys, *command(tmp_path, kind().state_dict(), kind.MAP.replace(old, new)))


@pytest.mark.parametrize("cell", [torch.nn.GRUCell, torch.nn.GRU])
def test_a_stock_gru_is_explained(tmp_path, capsys, cell):
    state = SequentialNet(lambda: cell(WIDTH, WIDTH)).state_dict()
    assert "another function than the paper's Eq. 9-12" in refusal(capsys, *command(tmp_path, state, None))


def test_stock_names_pass_only_when_vouched_for(tmp_path, capsys):
    network = trained(FusedNet)
    state = network.state_dict()
    state["weight_hh"] = torch.cat([state.pop(f"U_{gate}") for gate in "rzh"], 1)
    state |= {name: state[name].T for name in ("weight_hh", "W", "F")}
    fused = 'weight_hh = ["gru.Ur.weight", "gru.Uz.weight", "gru.Uo.weight"]'
    text = re.sub('"U_.*', fused, FusedNet.MAP).replace("x @ W", "x @ W.T")
    assert "stock GRUCell" in refusal(capsys, *command(tmp_path, state, text))
    run(*command(tmp_path, state, text + "paper_gru = true\n", reference=network))
    assert "repeats the probabilities" in capsys.readouterr().out


def test_a_reference_of_the_wrong_form_is_explained(tmp_path, capsys):
    words = [*command(tmp_path, FusedNet().state_dict(), FusedNet.MAP), "--reference", tmp_path / "reference.npz"]
    np.savez(words[-1], clips=CLIPS / 255, probabilities=np.ones((8, 2)))
    assert "reference.npz has 3 problems" in refusal(capsys, *words)
    words[-1].write_text("text")
    assert "reference.npz cannot be read" in refusal(capsys, *words)


TWO = 'labels = ["a", "b"]\ngroups = ["a", "b"]\n'


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("labels = [", "not TOML"),
        ('labels = ["a", "b"]', "needs `labels` and `groups`"),
        ('labels = ["goitre", "Nodular goiter"]\ngroups = ["benign"]', "distinct"),
        ('labels = ["a", "b", "c"]\ngroups = ["x", "y"]', "`parents`"),
        ("labels = [0, 1]", "labels must be list[str]"),
        (TWO + 'positive = "c"', "one of two groups"),
        (TWO + "[preprocessing]\ngama = 1.0", "try gamma"),
        (TWO + "[preprocessing]\nsize = 4", "from 8"),
        (TWO + '[preprocessing]\nkey_frame_rule = "evenly"', '"histogram", "even"'),
        (TWO + '[conventions]\nscaled_attention = "no"', "must be bool"),
        (TWO + "[conventions]\npyramid_levels = [1, 2, 3]", "in some order"),
        (TWO + '[names]\n"a{1,2}" = "b{1,2,3}"', "same number"),
        (TWO + '[names]\n"a{1,2}" = "b{1,2}"\na1 = "c"', "mapped twice"),
        (TWO + "[names]\na = 1", "[names] a must be"),
    ],
)
def test_a_mistake_in_the_map_is_named(tmp_path, text, message):
    (tmp_path / "map.toml").write_text(text)
    with pytest.raises(InputError, match=rf"map\.toml.*{re.escape(message)}"):
        read_map(tmp_path / "map.toml")


def test_the_examples_are_valid_and_the_manuals_imports_a_model(tmp_path, capsys):
    (tmp_path / "example.toml").write_text(EXAMPLE)
    assert read_map(tmp_path / "example.toml").hierarchy().groups == ("benign", "malignant")
    manual = (Path(__file__).parents[2] / "docs/porting.md").read_text("utf-8")
    text, network = re.search(r"```toml\n(.*?)\[preprocessing\]", manual, re.DOTALL)[1], trained(SequentialNet)
    run(*command(tmp_path, network.state_dict(), text, reference=network))
    assert "repeats the probabilities" in capsys.readouterr().out
