"""The fit against optima that this package didn't compute."""

import warnings

import numpy as np
import pytest
import scipy.sparse as sp
import statsmodels.api as sm
from numpy.testing import assert_allclose

from fasthuber import AliasTable, FastHuberRegressor
from tests import judge
from tests.marks import slow
from tests.reference import basic, problem


def check(seed, as_csr=False, **more):
    """What a fit reports is true. Returns whether it converged."""
    X, y, weights, options = judge.random_problem(seed)
    model = FastHuberRegressor(**options | more)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model.fit(sp.csr_array(X) if as_csr else X, y, weights)
    kinds = [warning.category.__name__ for warning in caught]
    assert ("ConvergenceWarning" in kinds) == (not model.converged_), seed
    assert "RuntimeWarning" not in kinds, seed
    if model.converged_:
        assert model.excess_ <= model.tol, seed
        assert judge.excess(model, X, y, weights) <= model.tol, seed
        if model.scale_ and model.delta is None:
            scale = judge.scale(y - model.predict(X), weights)
            rounding = 1e-15 * np.median(abs(X) @ np.abs(model.coef_))  # of those residuals
            assert_allclose(
                model.delta_, 1.345 * scale, model.tol**0.5, rounding, err_msg=str(seed)
            )
    return model.converged_


@pytest.mark.parametrize("first", range(0, 150, 50))
def test_auto_converges_on_random_problems(first):
    assert all(check(seed) for seed in range(first, first + 50))


@pytest.mark.parametrize(
    "options",
    [{"l1_ratio": 1.0}, {"l1_ratio": 0.5, "positive": True}, {"positive": True}, {"tol": 1e-2}],
    ids=str,
)
@pytest.mark.parametrize("seeds", [range(200, 214), slow(range(214, 240))], ids=str)
def test_auto_converges_with_any_penalty(options, seeds):
    """As the manual says, a lasso with no more rows than columns may near an exact fit and warn."""
    for seed in seeds:
        n, d = judge.random_problem(seed)[0].shape
        assert check(seed, **options) or (n <= d and options.get("l1_ratio") == 1), seed


@pytest.mark.parametrize(
    "options",
    [
        {"solver": "saga"},
        {"solver": "saga", "l1_ratio": 0.7},
        {"solver": "sdca", "alpha": 0.01},
        {"solver": "sgd", "tol": 1e-2},
    ],
    ids=str,
)
@pytest.mark.parametrize("seeds", [range(200, 214), slow(range(214, 240))], ids=str)
def test_convergence_is_never_claimed_falsely(options, seeds):
    """As the manual says, a named per-row solver may run out of epochs on correlated columns."""
    assert any([check(seed, max_iter=150, **options) for seed in seeds])


@pytest.mark.parametrize("options", [{}, {"l1_ratio": 0.5}, {"solver": "newton"}], ids=str)
@pytest.mark.parametrize("seeds", [range(300, 310), slow(range(310, 330))], ids=str)
def test_without_a_gram_matrix(options, seeds, compiled, no_gram_matrix):
    assert [seed for seed in seeds if not check(seed, True, **options)] == []


@pytest.mark.parametrize("seed", [316, 1060])
def test_the_threshold_recovers_from_a_leap_that_went_far_too_low(seed):
    """These fits nearly interpolate. Below the right threshold, their residuals become huge."""
    assert check(seed, max_iter=100)


@pytest.mark.parametrize("alpha", [1e-2, 1e-5, 1e-12])
@pytest.mark.parametrize("kind", ["words", "nested one-hots", "raw columns"])
def test_tall_sparse_data_with_a_ridge(kind, alpha, compiled, no_gram_matrix):
    (X, y), rng = words(62_000, 60), np.random.default_rng(0)
    if kind == "nested one-hots":
        codes = (40 * rng.random(len(y)) ** 3).astype(int)
        X, y = sp.csr_array(np.c_[np.eye(40)[codes], np.eye(5)[codes // 8]]), y + codes
    X = X[:, :-2] if kind == "words" else X
    model = FastHuberRegressor(alpha=alpha).fit(X, y)
    best = FastHuberRegressor(alpha=alpha, delta=model.delta_, tol=1e-12).fit(X.toarray(), y)
    r, w = best.predict(X) - y, best.coef_
    gap = judge.rises(r, model.predict(X) - best.predict(X), model.delta_).mean()
    gap += alpha / 2 * (model.coef_ - w) @ (model.coef_ + w)
    assert gap <= 1e-6 * np.mean(np.clip(r, -model.delta_, model.delta_) ** 2) / 2
    assert_allclose(model.scale_, judge.scale(y - model.predict(X)), rtol=1e-3)


def test_the_judge_sees_a_wrong_fit():
    X, y = basic()
    for options in ({}, {"alpha": 0.1, "l1_ratio": 0.5}):
        model = FastHuberRegressor(**options).fit(X, y)
        model.coef_[0] += 1e-3
        assert 2e-6 < judge.excess(model, X, y) < 1e-5


def test_stack_loss():
    data = sm.datasets.stackloss.load_pandas()
    model = FastHuberRegressor().fit(data.exog, data.endog)
    assert_allclose(model.intercept_, -41.0265, atol=5e-5)
    assert_allclose(model.coef_, [0.8294, 0.9261, -0.1278], atol=5e-5)
    assert_allclose(model.scale_, 2.441, atol=5e-4)


@pytest.mark.parametrize("n", [30, 501, 40_000])
def test_equals_statsmodels(n):
    rng = np.random.default_rng(n)
    X = rng.normal(size=(n, 4)) * [1, 10, 100, 0.1] + 5
    y = X @ [1, 0.2, -0.01, 4] + rng.standard_t(2, n)
    peer = sm.RLM(y, sm.add_constant(X)).fit(tol=1e-12, conv="coefs", maxiter=500)
    model = FastHuberRegressor().fit(X, y)
    assert_allclose(model.predict(X), peer.fittedvalues, atol=1e-3)
    assert_allclose(model.scale_, peer.scale, rtol=1e-3)


@pytest.mark.parametrize("solver", ["newton", "saga"])
def test_every_layout(layout, solver):
    X, y, weights = problem()
    model = FastHuberRegressor(alpha=0.01, solver=solver).fit(layout(X), y, weights)
    assert judge.excess(model, X, y, weights) <= 1e-6
    assert_allclose(model.predict(layout(X)), X @ model.coef_ + model.intercept_)


@pytest.mark.parametrize("sampling", ["uniform", "shuffle", "cyclic", AliasTable(range(1, 501))])
@pytest.mark.parametrize(("solver", "batch"), [("auto", 1), ("saga", 16), ("sdca", 1)])
@pytest.mark.bounds
def test_every_sampling(sampling, solver, batch):
    X, y = basic()
    options = {"solver": solver, "sampling": sampling, "batch_size": batch, "max_iter": 5000}
    model = FastHuberRegressor(alpha=0.1, **options).fit(X, y)
    assert model.solver_ == solver.replace("auto", "saga")
    assert judge.excess(model, X, y) <= 1e-6


def words(n=4000, d=3000, seed=0):
    """Counts of words, beside a year and a price."""
    rng = np.random.default_rng(seed)
    columns = (d ** rng.random(12 * n)).astype(int) - 1
    X = sp.csr_array((np.ones(12 * n), columns, np.arange(0, 12 * n + 1, 12)), shape=(n, d))
    raw = np.c_[rng.integers(1990, 2025, n), rng.lognormal(8, 1, n)]
    y = X @ rng.normal(size=d) + raw @ [0.1, 1e-4] + rng.standard_t(2, n)
    return sp.hstack([X, raw], format="csr"), y


@pytest.mark.parametrize(
    "options",
    [
        {"alpha": 1e-3},
        {"alpha": 1e-3, "solver": "newton"},
        {"alpha": 1e-3, "positive": True},
        {"alpha": 2e-3, "l1_ratio": 1.0},
        {"alpha": 2e-3, "l1_ratio": 0.5, "solver": "saga"},
    ],
    ids=str,
)
@pytest.mark.bounds
def test_optimality_conditions_on_wide_sparse_data(options, compiled):
    X, y = words()
    model = FastHuberRegressor(tol=1e-12, **options).fit(X, y)
    psi, w = np.clip(y - model.predict(X), -model.delta_, model.delta_), model.coef_
    l1 = model.alpha * model.l1_ratio
    force = X.T @ (psi - psi.mean()) / len(y) - (model.alpha - l1) * w
    margin = 2e-6 * np.sqrt(np.maximum(X.power(2).mean(axis=0), 1.0))
    assert abs(psi.mean()) < 2e-6
    assert (np.abs(force - l1 * np.sign(w)) < margin)[w != 0].all()
    assert ((force if model.positive else np.abs(force)) < l1 + margin)[w == 0].all()
    assert w.min() >= 0 or not model.positive


@pytest.mark.parametrize("solver", ["auto", "saga"])
@pytest.mark.parametrize("layout", ["C", "csr_int32"], indirect=True)
@pytest.mark.parametrize(("l1_ratio", "positive"), [(1.0, False), (0.5, False), (1.0, True)])
def test_equals_skglm(layout, solver, l1_ratio, positive, compiled):
    from skglm import GeneralizedLinearEstimator, datafits, penalties, solvers

    X, y, _ = problem(200, 20)
    penalty = penalties.L1_plus_L2(0.1, l1_ratio, positive)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cd = solvers.AndersonCD(tol=1e-10, fit_intercept=True)
        peer = GeneralizedLinearEstimator(datafits.Huber(1.0), penalty, cd).fit(X, y)
    options = {"l1_ratio": l1_ratio, "positive": positive, "solver": solver, "tol": 1e-12}
    model = FastHuberRegressor(delta=1.0, alpha=0.1, **options).fit(layout(X), y)
    assert_allclose(model.coef_, peer.coef_, atol=1e-5)
    assert ((model.coef_ == 0) == (peer.coef_ == 0)).all() and (peer.coef_ == 0).any()


def test_solver_choice_follows_the_data(compiled):
    assert FastHuberRegressor().fit(*basic()).solver_ == "newton"
    X, y = words()
    assert FastHuberRegressor(alpha=1e-3).fit(X[:, :-2], y).solver_ == (
        "sdca" if compiled else "newton"
    )
    assert FastHuberRegressor(batch_size=8).fit(*basic()).solver_ == "saga"


@pytest.mark.parametrize("solver", ["newton", "sdca", "saga"])
@pytest.mark.parametrize("delta", [None, 3e-4])
def test_outliers_among_tied_targets_do_not_set_the_unit_of_the_excess(solver, delta):
    X, y = np.random.default_rng(0).normal(size=(300, 3)), np.zeros(300)
    y[:2] = 1e8
    model = FastHuberRegressor(alpha=0.1, delta=delta, solver=solver)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", category=UserWarning)
        model.fit(X, y)
    assert model.converged_
    assert judge.excess(model, X, y) <= model.tol


@pytest.mark.bounds
@pytest.mark.parametrize("solver", ["saga", "sdca"])
def test_rows_so_wide_that_their_coefficients_are_prefetched(solver):
    X, y = basic()
    arrays = np.full(300_000, 1e-6), np.arange(300_000), np.arange(501) * 600
    wide = sp.hstack([sp.csr_array(arrays), sp.csr_array(X)], format="csr")
    model = FastHuberRegressor(alpha=0.1, solver=solver).fit(wide, y)
    assert_allclose(model.coef_[:300_000], 0, atol=1e-4)
    assert_allclose(model.coef_[300_000:], FastHuberRegressor(alpha=0.1).fit(X, y).coef_, atol=3e-3)
