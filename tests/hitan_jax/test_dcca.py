import re

import jax
import numpy as np
import pytest
from scipy.linalg import subspace_angles
from sklearn.cross_decomposition import CCA

from hitan_jax.model.weights import blank_weights
from hitan_jax.networks.dcca import DccaTask, DeepCca, canonical, moments, plain_correlations
from hitan_jax.settings import Execution, Recipe
from hitan_jax.training.feed import Examples
from hitan_jax.training.trainer import Fold, FoldState, Trainer, Training

CASES = 60


@jax.jit
def analyse(views, valid, ridge):
    def total(views):
        found = canonical(moments(views, valid), ridge)
        return found.correlations.sum(), found

    gradient, found = jax.grad(total, has_aux=True)(views)
    variates = found.variates(views)
    return found.correlations[0], variates[:, 0], plain_correlations(moments(variates, valid))[0], gradient


def related_views(seed):
    """So large that the floor under the variances counts for nothing."""
    random = np.random.default_rng(seed)
    shared = random.normal(size=(CASES, 1, 1, 4)) * [3, 1.5, 0.7, 0] + random.normal(size=(CASES, 1, 2, 4))
    mixing = np.eye(4) + 0.25 * random.normal(size=(2, 4, 4))
    return 10 * np.einsum("bpsi,sio->bpso", shared, mixing) + 5


def closed_form(views):
    """Canonical correlations are the cosines of the angles between the centred views' spans."""
    centred = views[:, 0] - views[:, 0].mean(axis=0)
    return np.cos(subspace_angles(centred[:, 0], centred[:, 1]))[::-1]


@pytest.mark.parametrize("seed", range(3))
def test_canonical_correlations_and_their_gradient_equal_the_closed_form_and_ignore_padding(seed):
    views, valid = related_views(seed), np.arange(CASES) < 50
    correlations, variates, pearson, gradient = analyse(views, valid, 0.0)
    np.testing.assert_allclose(correlations, closed_form(views[valid]), atol=1e-4)
    np.testing.assert_allclose(pearson, correlations, atol=1e-4)

    theirs = CCA(4, tol=1e-12, max_iter=5000).fit(views[valid, 0, 0], views[valid, 0, 1]).transform(views[:, 0, 0])
    np.testing.assert_allclose(np.abs(np.corrcoef(theirs.T, variates[:, 0].T).diagonal(4)), 1, atol=1e-4)

    nudge = 1e-4 * np.random.default_rng(seed).normal(size=views.shape)
    change = closed_form((views + nudge)[valid]).sum() - closed_form((views - nudge)[valid]).sum()
    assert np.sum(gradient * nudge) == pytest.approx(change / 2, rel=1e-2)


@pytest.mark.parametrize("cases", [0, 1, 2, CASES])
def test_too_few_or_equal_cases_give_finite_numbers(cases):
    views = related_views(0) / 50 if cases < CASES else np.full((CASES, 1, 2, 4), 0.7)
    assert all(np.isfinite(part).all() for part in analyse(views, np.arange(CASES) < cases, 0.1))


def test_there_are_six_mlps_of_the_supplements_widths():
    layers = blank_weights(DeepCca())["params"]["mlps"].values()
    assert [layer["kernel"].shape for layer in layers] == [(6, 66, 52), (6, 52, 48), (6, 48, 32), (6, 32, 24)]


def test_no_decomposition_is_batched_since_those_can_deadlock_a_cpu():
    gradient = jax.jit(jax.grad(lambda sums: canonical(sums).correlations.sum()))
    program = gradient.trace(np.zeros((3, 9, 9), np.float32)).lower(lowering_platforms=("cpu",)).as_text()
    operands = re.findall(r"custom_call @lapack_.* : \(tensor<(\w+)>", program)
    assert set(operands) == {"4x4xf32"}


def test_its_products_are_in_full_float32_under_a_gpus_default_precision():
    task, fold = DccaTask(DeepCca()), Fold(0, 0, np.arange(4), np.arange(4))
    examples = Examples.unlabelled(np.zeros((4, 3, 66), "f"))
    trainer = Trainer(task, Recipe(1), Execution(precision="bfloat16"), examples, [fold])
    call = Training(trainer, [fold], [FoldState.start(blank_weights(task.model), 1, task.optimiser)]).calls(1)["train"]
    products = re.findall("dot_general.*", call.program.lower(*call.arguments).as_text())
    assert products and all("HIGHEST" in line for line in products)
