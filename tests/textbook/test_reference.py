"""Every kernel against NumPy."""

import itertools

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal

import fasthuber

from .. import reference
from .replay import SAMPLINGS, SCHEDULES, assert_close, check_sgd, path, point

pytestmark = [pytest.mark.bounds, pytest.mark.filterwarnings("ignore:The run ended above")]
dense_and_csr = pytest.mark.parametrize("layout", ["C", "csr_int32"], indirect=True)

X, y, weights = reference.problem()
w0 = np.linspace(-1, 1, X.shape[1])
table = fasthuber.AliasTable(np.linspace(1, 3, len(y)))
loss = {"delta": 1.5, "alpha": 0.1, "sample_weight": weights}


@pytest.mark.parametrize("settings", [{}, loss], ids=["plain", "full"])
@pytest.mark.parametrize("w", [w0, 0 * w0], ids=["w0", "origin"])
def test_objective_and_gradient(layout, settings, w):
    value = fasthuber.objective(layout(X), y, w, 0.7, **settings)
    assert_close(value, reference.objective(X, y, w, 0.7, **settings))
    both = fasthuber.gradient(layout(X), y, w, 0.7, **settings)
    assert_close(np.append(*both), np.append(*reference.gradient(X, y, w, 0.7, **settings)))


def test_lipschitz(layout):
    for settings in ({}, {"fit_intercept": True, "sample_weight": weights}):
        expected = reference.lipschitz(X, **settings)
        assert_allclose(fasthuber.lipschitz(layout(X), **settings), expected, rtol=1e-14)


@pytest.mark.parametrize("sampling", [*SAMPLINGS, table], ids=[*SAMPLINGS, "table"])
def test_sgd_on_every_layout(layout, sampling):
    check_sgd(layout, X, y, sampling=sampling)
    full = {"fit_intercept": True, "average": True, "batch_size": 7, "w0": w0}
    result = check_sgd(layout, X, y, sampling=sampling, **full, **loss)
    assert_close(result.objective, reference.objective(X, y, result.coef, result.intercept, **loss))


@dense_and_csr
@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("sampling", [*SAMPLINGS, table], ids=[*SAMPLINGS, "table"])
def test_sgd_with_every_mix_of_options(layout, sampling, schedule):
    choices = {
        "batch_size": [1, 7, 60],
        "average": [False, True],
        "fit_intercept": [False, True],
        "sample_weight": [None, weights],
        "alpha": [0.0, 0.3],
    }
    held = layout(X)
    for values in itertools.product(*choices.values()):
        settings = dict(zip(choices, values, strict=True))
        check_sgd(lambda _: held, X, y, sampling=sampling, schedule=schedule, epochs=2, **settings)


@dense_and_csr
@pytest.mark.parametrize("average", [False, True])
@pytest.mark.parametrize("schedule", ["constant", "linear"])
@pytest.mark.parametrize("shrink", [0.5, 0.999, 1.0, 1.5])
def test_strong_penalty(layout, shrink, schedule, average):
    """Each step multiplies w by `1 − shrink`, so a running product would underflow, or be 0."""
    settings = {"alpha": 1024.0, "step": shrink / 1024, "schedule": schedule, "average": average}
    check_sgd(layout, X, y, epochs=20, w0=w0, **settings)


@dense_and_csr
@pytest.mark.parametrize("average", [False, True])
def test_lazy_updates_equal_eager_ones_at_each_record(layout, average):
    settings = {"alpha": 2.0, "average": average, "epochs": 3, "random_state": 1, "w0": w0}
    seen = []
    fasthuber.sgd(layout(X), y, record_every=0.25, callback=lambda _, w: seen.append(w), **settings)
    assert_close(seen, [w0, *path(X, y, **settings)[14::15, :-1]])


@dense_and_csr
@pytest.mark.parametrize("sampling", ["importance", "shuffle"])
def test_epochs_of_several_blocks(layout, sampling):
    X, y, _ = reference.problem(40_001, 3)
    settings = {"alpha": 0.5, "average": True, "fit_intercept": True, "batch_size": 13}
    check_sgd(layout, X, y, sampling=sampling, epochs=2, **settings)


@pytest.mark.parametrize("d", [2, 3, 4, 7, 8, 9, 15, 16, 17, 31, 32, 33, 65, 300])
@pytest.mark.parametrize("layout", ["C", "strided", "float32", "csr_int32"], indirect=True)
def test_widths_around_the_vector_lengths(layout, d):
    X, y, _ = reference.problem(20, d)
    check_sgd(layout, X, y, alpha=0.1)
    check_sgd(layout, X, y, alpha=0.1, average=True, batch_size=3)


@pytest.mark.parametrize("shape", [(1, 1), (1, 5), (5, 1)])
def test_one_row_or_one_column(layout, shape):
    X = np.arange(1.0, 1 + np.prod(shape)).reshape(shape)
    check_sgd(layout, X, np.ones(len(X)), fit_intercept=True, alpha=0.1)


@pytest.fixture(scope="module")
def large():
    return reference.problem(30_001, 80)


@pytest.mark.parametrize("layout", ["C", "fortran", "csr_int32"], indirect=True)
def test_passes_of_several_blocks_with_any_thread_count(layout, large):
    X, y, weights = (np.concatenate([a, a]) for a in large)
    held = layout(X)
    settings = {"epochs": 2, "step": "line_search", "fit_intercept": True, "sample_weight": weights}
    one = fasthuber.gradient_descent(held, y, **settings)
    assert_close(point(one), reference.gradient_descent(X, y, **settings)[0])
    for n_jobs in (2, 3, -1, None):
        many = fasthuber.gradient_descent(held, y, n_jobs=n_jobs, **settings)
        assert_array_equal(point(many), point(one))
        assert many.objective == one.objective


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_gradient_descent(layout, schedule):
    for settings in ({}, {"fit_intercept": True, "w0": w0, "step": 0.05, **loss}):
        result = fasthuber.gradient_descent(layout(X), y, epochs=9, schedule=schedule, **settings)
        expected = reference.gradient_descent(X, y, epochs=9, schedule=schedule, **settings)[0]
        assert_close(point(result), expected)
        assert (result.n_steps, result.n_accesses) == (9, 9 * len(y))


def test_line_search(layout):
    settings = {"epochs": 12, "step": "line_search", "fit_intercept": True, **loss}
    result = fasthuber.gradient_descent(layout(X), y, **settings)
    expected, step, trials = reference.gradient_descent(X, y, **settings)
    assert_close(point(result), expected)
    assert_close(result.step, step)
    assert trials > 12
    assert result.n_accesses == (12 + trials) * len(y)


def test_fortran_order_in_a_file(tmp_path):
    """Such a file is read in place, by kernels of its own."""
    np.save(tmp_path / "X.npy", np.asfortranarray(X))
    mapped = np.load(tmp_path / "X.npy", mmap_mode="r")
    check_sgd(lambda _: mapped, X, y, average=True, batch_size=2, **loss)


@pytest.mark.parametrize("settings", [{}, {"average": True, "batch_size": 7}], ids=str)
def test_rows_so_wide_that_their_coefficients_are_prefetched(settings):
    wide = sp.hstack([sp.csr_array((len(y), 300_000)), sp.csr_array(X)], format="csr")
    settings = {"alpha": 0.1, "random_state": 0, **settings}
    result = fasthuber.sgd(wide, y, **settings)
    assert_close(result.coef, np.append(np.zeros(300_000), fasthuber.sgd(X, y, **settings).coef))
