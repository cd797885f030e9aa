import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold, ShuffleSplit, TimeSeriesSplit

from fasthuber import FastHuberRegressor, FastHuberRegressorCV, huber_path
from fasthuber._solvers.newton import Newton
from tests import judge
from tests.estimators.test_optimum import words
from tests.reference import huber

dense_and_csr = pytest.mark.parametrize("layout", ["C", "csr_int32"], indirect=True)
rng = np.random.default_rng(0)
X = rng.normal(size=(150, 40))
y = X[:, :4] @ [2.0, -2, 1, 1] + 2 * rng.standard_t(3, 150)
weights = rng.integers(0, 4, 150).astype(float)


@dense_and_csr
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"l1_ratio": 1.0},
        {"l1_ratio": 0.5, "positive": True, "delta": 2.0},
        {"fit_intercept": False},
        {"solver": "sdca"},
        {"solver": "saga", "l1_ratio": 1.0},
    ],
    ids=str,
)
def test_each_fit_of_a_path_is_optimal(layout, options):
    path = huber_path(layout(X), y, alphas=6, sample_weight=weights, **options)
    assert path.converged.all() and (np.diff(path.alphas) < 0).all()
    for k, alpha in enumerate(path.alphas):
        model = FastHuberRegressor(alpha=alpha, **options)
        model.coef_, model.intercept_ = path.coefs[k], path.intercepts[k]
        assert judge.excess(model, X, y, weights, path.deltas[k]) <= 1e-6
        scale = judge.scale(y - X @ path.coefs[k] - path.intercepts[k], weights)
        assert_allclose(path.deltas[k], model.delta or 1.345 * scale, rtol=1e-3)


@pytest.mark.parametrize("l1_ratio", [0.0, 1.0])
def test_the_grid_spans_the_fits_in_any_units(l1_ratio):
    path, free = huber_path(X, y, l1_ratio=l1_ratio), FastHuberRegressor().fit(X, y).coef_
    assert np.abs(path.coefs[0]).max() <= 0.01 * (1 - l1_ratio) and path.coefs[1].any()
    assert_allclose(path.coefs[-1], free, atol=0.05)
    scaled = huber_path(X * 1e3, y * 1e-2 + 50, l1_ratio=l1_ratio)
    assert_allclose(scaled.coefs * 1e5, path.coefs, atol=0.01)


def test_given_alphas_and_failures():
    assert_array_equal(huber_path(X, y, alphas=[0.1, 0, 1]).alphas, [1, 0.1, 0])
    with pytest.warns(ConvergenceWarning, match="of the alphas"):
        assert not huber_path(X, y, max_iter=1).converged.all()
    for alphas in (0, [-1.0], [], 0.5):
        with pytest.raises((ValueError, TypeError), match="alphas"):
            huber_path(X, y, alphas=alphas)


@dense_and_csr
@pytest.mark.parametrize(
    "cv", [KFold(3), GroupKFold(3), TimeSeriesSplit(2), ShuffleSplit(2, random_state=0)], ids=str
)
def test_losses_equal_those_of_separate_fits(layout, cv):
    alphas, groups = [3.0, 0.3, 0.03], np.arange(150) % 7 if isinstance(cv, GroupKFold) else None
    model = FastHuberRegressorCV(alphas=alphas, cv=cv, tol=1e-12)
    model.fit(layout(X), y, weights, groups)
    trains, tests = zip(*cv.split(X, y, groups), strict=True)
    residuals = [
        [
            FastHuberRegressor(alpha=alpha, tol=1e-12).fit(X[a], y[a], weights[a]).predict(X[b])
            - y[b]
            for a, b in zip(trains, tests, strict=True)
        ]
        for alpha in alphas
    ]
    pooled = weights[np.concatenate(tests)]
    delta = 1.345 * min(judge.scale(np.concatenate(row), pooled) for row in residuals)
    losses = [
        [np.average(huber(r, delta), weights=weights[b]) for r, b in zip(row, tests, strict=True)]
        for row in residuals
    ]
    assert_allclose(model.loss_path_, losses, rtol=1e-4)
    assert model.alpha_ == alphas[np.argmin(np.mean(losses, axis=1))]
    assert judge.excess(model.best_estimator_, X, y, weights) <= 1e-12
    assert_array_equal(model.predict(X), model.best_estimator_.predict(X))


@pytest.mark.parametrize("l1_ratio", [0.0, 1.0])
def test_gross_outliers_do_not_move_the_choice(l1_ratio):
    mild, gross = (
        FastHuberRegressorCV(l1_ratio=l1_ratio).fit(X, np.where(np.arange(150) % 31, y, size))
        for size in (1e3, 1e18)
    )
    assert_allclose(gross.alpha_, mild.alpha_, rtol=1e-3)
    assert mild.alphas_[-1] < mild.alpha_ < mild.alphas_[0]


def test_wide_sparse_data_and_threads():
    wide, targets = words(1500)
    one, two = (FastHuberRegressorCV(alphas=8, cv=3, n_jobs=k) for k in (1, 2))
    assert_array_equal(*(model.fit(wide[:, :-2], targets).loss_path_ for model in (one, two)))
    assert one.alphas_[-1] < one.alpha_ < one.alphas_[0]


def test_scoring_equals_a_grid_search():
    frame, options = pd.DataFrame(X).add_prefix("x"), {"scoring": "neg_mean_absolute_error"}
    model = FastHuberRegressorCV(alphas=4, tol=1e-12, **options).fit(frame, y)
    search = GridSearchCV(FastHuberRegressor(tol=1e-12), {"alpha": model.alphas_}, **options)
    search.fit(frame, y)
    assert_allclose(model.loss_path_.mean(axis=1), -search.cv_results_["mean_test_score"], 1e-5)
    assert_allclose(model.predict(frame), search.predict(frame))
    assert model.best_estimator_.feature_names_in_[0] == "x0"


@pytest.mark.parametrize(
    ("units", "factor", "l1_ratio"),
    [
        ([1, 1, 1, 1], 1e3, 0.5),
        ([1, 1, 1, 1], 1, 1e-4),
        ([1e4, 1e4, 1, 1e12], 1, 0),
        ([1e4, 1e4, 1, 1e4], 1, 1),
        (1e60, 1, 0),
        (1e-80, 1, 0),
    ],
    ids=str,
)
def test_the_grid_ends_where_the_penalty_hardly_acts(units, factor, l1_ratio):
    raw = X[:, :4] * units
    path = huber_path(raw, y * factor, l1_ratio=l1_ratio)
    free = FastHuberRegressor().fit(raw, y * factor)
    assert_allclose(path.coefs[-1], free.coef_, rtol=0.03)


def test_scorers_that_take_no_weights_or_use_the_scale():
    def flagged(model, X, y):
        return -np.mean(np.abs(model.standardized_residuals(X, y)) > 3)

    with pytest.warns(UserWarning, match="takes no sample_weight"):
        model = FastHuberRegressorCV(alphas=3, scoring=flagged).fit(X, y, weights)
    assert 0 < model.loss_path_.mean() < 0.5


def test_a_lost_scale_is_reported():
    with pytest.warns(UserWarning, match="Over half"):
        huber_path(X[:, :2], X[:, 0] + y * (np.arange(150) % 9 == 0), alphas=[0.0])


@pytest.mark.parametrize("l1_ratio", [0.0, 1.0])
def test_a_path_on_tall_data_keeps_to_one_pass_a_step(l1_ratio, monkeypatch):
    rng, starts, start = np.random.default_rng(0), [], Newton.start

    def watched(solver, *args):
        starts.append(solver.problem.shape.n)
        return start(solver, *args)

    monkeypatch.setattr(Newton, "start", watched)
    tall = rng.normal(size=(100_000, 6))
    targets = tall.sum(axis=1) + rng.standard_t(3, len(tall))
    alphas = np.geomspace(0.1, 0.01, 6)
    path = huber_path(tall, targets, alphas=alphas, l1_ratio=l1_ratio)
    assert path.converged.all() and len(tall) not in starts
    for k, alpha in enumerate(alphas):
        model = FastHuberRegressor(alpha=alpha, l1_ratio=l1_ratio)
        model.coef_, model.intercept_ = path.coefs[k], path.intercepts[k]
        assert judge.excess(model, tall, targets, None, path.deltas[k]) <= 1e-6
