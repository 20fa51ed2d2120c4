import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.special import softmax
from sklearn.impute import SimpleImputer
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.multiclass import OneVsRestClassifier
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC

from experiments.methods.classical.calibration import calibrate
from experiments.methods.classical.classifier import fit_classifier, inner_splits
from experiments.methods.classical.easy_mkl import MKL_SETTINGS, EasyMkl, nearest_points
from experiments.methods.classical.scaling import Scaler
from experiments.methods.classical.svm import SVM_SETTINGS, LinearSvm

VIEWS = np.array([0, 0, 0, 1, 1, 2])
LEARNERS = pytest.mark.parametrize(("machine", "settings"), [(LinearSvm, SVM_SETTINGS), (EasyMkl, MKL_SETTINGS[::3])])


def clusters(labels, seed=0, apart=2.0):
    """Only the first view tells the labels apart."""
    return np.random.default_rng(seed).normal(size=(len(labels), 6)) + apart * np.eye(3, 6)[labels]


def scipys_nearest_points(kernel, members, ridge):
    signs = np.where(members, 1.0, -1.0)
    form = (1 - ridge) * kernel * np.outer(signs, signs) + ridge * np.eye(len(signs))
    sums = {"type": "eq", "fun": lambda g: [g[members].sum() - 1, g[~members].sum() - 1]}
    start, bounds = np.full(len(signs), 0.1), [(0, None)] * len(signs)
    best = minimize(
        lambda g: g @ form @ g, start, jac=lambda g: 2 * form @ g, bounds=bounds, constraints=sums, tol=1e-14
    )
    return signs * best.x


@pytest.mark.parametrize("ridge", [0.05, 0.5, 1.0])
@pytest.mark.parametrize("positives", [1, 9, 23])
def test_easy_mkls_optimum_equals_scipys(ridge, positives):
    members = np.random.default_rng(positives).permutation(24) < positives
    kernel = 3 * rbf_kernel(clusters(members.astype(int)), gamma=0.1)
    expected = scipys_nearest_points(kernel, members, ridge)
    np.testing.assert_allclose(nearest_points(kernel, members, ridge), expected, atol=1e-5)


def test_easy_mkl_follows_its_equations_and_favours_the_view_that_tells():
    labels = np.arange(30) % 3
    features, new = clusters(labels, apart=4), clusters(labels, seed=1)
    (fitted,) = EasyMkl.fit(features, VIEWS, labels, [{"gamma": 0.3, "lambda": 0.3}])

    def kernels(rows):
        own = [view == VIEWS for view in range(3)]
        return np.array([rbf_kernel(rows[:, each], features[:, each], 0.3 / each.sum()) for each in own])

    for label in range(3):
        members = labels == label
        signed = scipys_nearest_points(kernels(features).sum(axis=0), members, 0.3)
        weights = np.array([signed @ kernel @ signed for kernel in kernels(features)])
        weights /= weights.sum()
        np.testing.assert_allclose(fitted.kernel_weights[label], weights, atol=1e-5)
        assert weights[0] > 0.8
        kernel, across = (np.tensordot(weights, kernels(rows), 1) for rows in (features, new))
        signed = scipys_nearest_points(kernel, members, 0.3)
        ends = [abs(signed[side]) @ (kernel @ signed)[side] for side in (~members, members)]
        expected = (across @ signed - np.mean(ends)) / np.sqrt(np.mean((kernel @ signed - np.mean(ends)) ** 2))
        np.testing.assert_allclose(fitted.margins(new)[:, label], expected, atol=1e-4)


@pytest.mark.parametrize("count", [2, 3])
def test_the_svm_and_its_scaler_equal_scikit_learns(count):
    labels = np.minimum(np.arange(40) % 4, count - 1)
    features, new = (clusters(labels, seed) * np.arange(1, 7) + 50 for seed in (0, 1))
    new[::3, 1] = np.nan
    scaler, theirs = Scaler.fit(features), StandardScaler().fit(features)
    (fitted,) = LinearSvm.fit(scaler(features), VIEWS, labels, [{"C": 3.0}])
    svm = OneVsRestClassifier(LinearSVC(C=3.0, tol=1e-10, class_weight="balanced")).fit(
        theirs.transform(features), labels
    )
    expected = svm.decision_function(theirs.transform(SimpleImputer().fit(features).transform(new)))
    expected = np.stack([-expected, expected], axis=1) if count == 2 else expected
    np.testing.assert_allclose(fitted.margins(scaler(new)), expected, atol=1e-6)


def test_a_feature_that_never_varied_is_ignored_and_a_wild_value_is_bounded():
    scaler = Scaler.fit(np.array([[0.1, np.nan, 1], [0.1, np.nan, np.nan], [0.1, np.nan, 3]]))
    np.testing.assert_allclose(scaler(np.array([[9, 9, 2.5], [np.nan, 0, 1e9]])), [[0, 0, 0.5], [0, 0, 5]])


def test_calibration_recovers_the_true_probabilities():
    random = np.random.default_rng(0)
    margins = random.normal(size=(60_000, 3))
    truth = softmax(2.5 * margins - np.roll(margins, 1, axis=1) + np.array([[1, 0, -1]]), axis=1)
    labels = random.multinomial(1, truth).argmax(axis=1)
    calibration, _ = calibrate(margins, labels, np.bincount(labels) / len(labels))
    np.testing.assert_allclose(np.exp(calibration.log_probabilities(margins)), truth, atol=0.05)


def test_the_svm_finds_labels_that_lie_between_others():
    labels, random = np.arange(200) % 4, np.random.default_rng(0)
    features = labels[:, None] + random.normal(0, 0.15, (200, 1))
    classifier, _ = fit_classifier(LinearSvm, SVM_SETTINGS, features, VIEWS[:1], labels, np.arange(200), random)
    assert classifier.probabilities(np.arange(4.0)[:, None]).argmax(axis=1).tolist() == [0, 1, 2, 3]


def test_inner_splits_keep_patients_apart_and_every_label_in_training():
    random = np.random.default_rng(0)
    held_out = 0
    for count in random.integers(3, 30, 40):
        labels = np.array([0, 1, 2, *random.choice(3, count - 3, p=[0.8, 0.17, 0.03])])
        patients = random.integers(count, size=count)
        for train, test in inner_splits(labels, patients, random):
            assert set(labels[train]) == {0, 1, 2}
            assert not set(patients[train]) & set(patients[test])
            held_out += len(test) / count
    assert held_out > 25


@LEARNERS
@pytest.mark.parametrize("labels", [[0, 1], [0, 1, 2], [0, 0, 1, 1], [0] * 9 + [1] * 8 + [2]])
def test_tiny_cohorts_and_rare_labels_are_learned(machine, settings, labels):
    labels, random = np.array(labels), np.random.default_rng(0)
    features = np.repeat(10.0 * np.eye(3)[labels], 2, axis=1) + clusters(labels, apart=0)
    classifier, _ = fit_classifier(machine, settings, features, VIEWS, labels, np.arange(len(labels)), random)
    probabilities = classifier.probabilities(features)
    np.testing.assert_allclose(probabilities.sum(axis=1), 1)
    np.testing.assert_array_equal(labels[probabilities.argmax(axis=0)], np.unique(labels))


@LEARNERS
def test_features_that_say_nothing_give_the_labels_frequencies(machine, settings):
    labels, random = np.arange(40) % 4 // 3, np.random.default_rng(0)
    features = np.full((40, 6), np.nan)
    classifier, _ = fit_classifier(machine, settings, features, VIEWS, labels, np.arange(40), random)
    np.testing.assert_allclose(classifier.probabilities(features[:1]), [[0.75, 0.25]], atol=1e-3)


def test_a_patients_twin_case_does_not_make_noise_look_certain():
    random = np.random.default_rng(0)
    patients = np.arange(80) // 2
    labels, features = patients % 2, random.normal(size=(40, 6))[patients]
    classifier, _ = fit_classifier(EasyMkl, MKL_SETTINGS[::4], features, VIEWS, labels, patients, random)
    assert classifier.probabilities(features).max() < 0.8
