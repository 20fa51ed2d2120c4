import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from data_pipeline.errors import InputError
from experiments.splits.folds import make_splits
from experiments.splits.own import read_splits
from tests.experiments.made_up import TWO_LABELS, cases_of, cohort_of

CASES = cohort_of().cases


def named(splits, cases=CASES):
    return [split.named(cases) for split in splits]


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.integers(2, 5), st.lists(st.tuples(st.integers(0, 3), st.integers(0, 25)), max_size=60), st.integers(0, 99))
def test_folds_never_leak_and_always_train_on_every_label(folds, extra, seed):
    enough = [(label, label * folds + patient) for label in range(4) for patient in range(folds)]
    labels, patients = np.array(enough + extra).T
    try:
        splits = make_splits(cases_of(labels, patients), folds, 1, seed)
    except InputError:
        assert folds == 2  # one patient of each label is then left to both train and validate on
        return
    assert sorted(np.concatenate([split.test for split in splits])) == list(range(len(labels)))
    for split in splits:
        parts = [split.train, split.validation, split.test]
        assert all(len(part) for part in parts)
        assert sorted(np.concatenate(parts)) == list(range(len(labels)))
        assert sum(len(set(patients[part])) for part in parts) == len(set(patients))
        assert set(labels[split.train]) == {0, 1, 2, 3}


def test_the_papers_cohort_is_stratified_and_split_four_to_one():
    counts = np.array([101, 74, 84, 77])
    labels = np.random.default_rng(0).permutation(np.repeat(np.arange(4), counts))
    for split in make_splits(cases_of(labels, np.arange(336) % 325), 5, 1, 0):
        assert np.abs(np.bincount(labels[split.test]) - counts / 5).max() <= 1
        assert np.abs(np.bincount(labels[split.validation]) - counts * 0.8 / 5).max() <= 1.5


def test_splits_depend_on_the_seed_and_the_repeat_but_not_on_how_patients_are_spelled():
    renamed = replace(CASES, patients=tuple(str(1000 - int(patient.split()[-1])) for patient in CASES.patients))
    splits = named(make_splits(CASES, 5, 2, 0))
    assert named(make_splits(renamed, 5, 2, 0)) == splits
    assert named(make_splits(CASES, 5, 1, 0)) == splits[:5] != splits[5:]
    assert named(make_splits(CASES, 5, 1, 1)) not in (splits[:5], splits[5:])


def test_a_label_with_many_cases_but_few_patients_is_refused():
    cases = cases_of([0] * 10 + [1] * 10, [*range(10), *[10, 11] * 5], TWO_LABELS)
    with pytest.raises(InputError, match="malignant has 2"):
        make_splits(cases, 5, 1, 0)


def write(tmp_path, folds, encoding="utf-8"):
    path = tmp_path / "splits.json"
    path.write_text(json.dumps(folds), encoding=encoding)
    return path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_splits_file_gives_back_the_splits_in_whatever_order_it_lists_cases(tmp_path, encoding):
    folds = named(make_splits(CASES, 3, 2, 0))
    backwards = [{part: names[::-1] for part, names in fold.items()} for fold in folds]
    assert named(read_splits(write(tmp_path, backwards, encoding), CASES, 2)) == folds


def split_a_patient(folds):
    for fold in folds:
        for part in fold.values():
            if "case0-0" in part:
                part.remove("case0-0")
        fold["validation" if "case0-1" in fold["train"] else "train"].append("case0-0")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (split_a_patient, "the patient of case0-[01] is in both"),
        (lambda folds: folds[1]["train"].append(folds[1]["test"][0]), "fold 1: the patient of .* both train and test"),
        (lambda folds: folds[0]["test"].append("nobody"), "lacks: nobody"),
        (lambda folds: folds[0]["test"].append(folds[0]["test"][0]), "more than once"),
        (lambda folds: folds[2].pop("validation"), 'fold 2: "validation" must be a list'),
        (lambda folds: folds.append(folds[0]), "--repeats"),
        (lambda folds: folds[0].update(train=folds[0]["train"][:1]), "train has no case of"),
        (lambda folds: folds.clear(), "must be a list with one"),
        (lambda folds: folds.append(7), "fold 3"),
    ],
)
def test_a_bad_splits_file_is_refused(tmp_path, spoil, message):
    folds = named(make_splits(CASES, 3, 1, 0))
    spoil(folds)
    with pytest.raises(InputError, match=message):
        read_splits(write(tmp_path, folds), CASES, 1)


def test_one_cine_on_both_sides_is_refused_even_under_two_patients(tmp_path):
    splits = make_splits(CASES, 3, 1, 0)
    contents = list(CASES.contents)
    contents[splits[0].test[0]] = contents[splits[0].train[0]]
    with pytest.raises(InputError, match="the cine of"):
        read_splits(write(tmp_path, named(splits)), replace(CASES, contents=tuple(contents)), 1)
