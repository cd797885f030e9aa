import pickle
import warnings
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import ConvergenceWarning

from fasthuber import FastHuberRegressor
from tests import judge
from tests.estimators.test_optimum import words

N = 2200
X = np.random.default_rng(0).standard_normal((N, 3))
y = X @ [1.0, -2.0, 3.0] + 0.5 * np.random.default_rng(1).standard_normal(N)
dense_and_csr = pytest.mark.parametrize("layout", ["C", "csr_int32"], indirect=True)


def chunks(n, size):
    """The first 2,000 rows are all kept and refitted, which would test `fit`. So most of those
    come at once, between small chunks.
    """
    edges = [k for k in range(0, n, size) if size >= 50 or not 40 < k < 1980]
    return [slice(*pair) for pair in pairwise([*edges, n])]


def stream(X, y, size, weights=None, model=None, decay=1.0, **options):
    model = model or FastHuberRegressor(**options)
    for part in chunks(len(y), size):
        model.partial_fit(X[part], y[part], None if weights is None else weights[part], decay=decay)
    assert model._memory["weight"] > 0, "every row is still in the reserve"
    return model


def near_the_batch_fit(model, X, y, weights=None, excess=2e-3, off=0.1):
    batch = FastHuberRegressor(**model.get_params()).fit(X, y, weights)
    assert judge.excess(model, X, y, weights, batch.delta_) < excess
    assert_allclose(model.delta_, batch.delta_, rtol=off)
    assert_allclose(model.scale_, batch.scale_, rtol=off)


@dense_and_csr
@pytest.mark.parametrize("size", [1, 50, 500])
def test_a_chunk_is_not_a_batch(layout, size):
    near_the_batch_fit(stream(layout(X), y, size), X, y)


@pytest.mark.parametrize(("size", "delta"), [(1, None), (1, 1.0), (7, None), (7, 1.0)])
@pytest.mark.parametrize(
    ("row", "value"), [(0, 1e3), (2, 1e9), (1, 1e15), (1999, 1e9), (2100, 1e15)]
)
def test_a_gross_outlier_at_any_time(size, delta, row, value):
    spoilt = np.where(np.arange(N) == row, value, y)
    model = stream(X, spoilt, size, delta=delta)
    assert_allclose(model.coef_, [1, -2, 3], atol=0.1)
    assert_allclose(model.scale_, 0.5, rtol=0.25)


@pytest.mark.parametrize(
    "options",
    [
        {"alpha": 0.05},
        {"alpha": 0.05, "l1_ratio": 1.0},
        {"positive": True},
        {"fit_intercept": False},
        {"delta": 0.4},
    ],
    ids=str,
)
def test_options_and_weights(options, compiled):
    weights = np.arange(N) % 4.0 + (np.arange(N) % 40 > 0)
    weights[::40] = 0
    near_the_batch_fit(stream(X, y, 100, weights, **options), X, y, weights)


@dense_and_csr
def test_raw_units_and_late_columns(layout):
    i = np.arange(N, dtype=float)
    raw = np.c_[X * [1e-6, 1, 1e6], 1.6e12 + 1000 * i, 7 + (i >= 2050), (i > 2100) * X[:, 0] ** 2]
    targets = 1e4 * (y + i / 100 + 30 * raw[:, 4] - 5 * raw[:, 5])
    near_the_batch_fit(stream(layout(raw), targets, 50), raw, targets, excess=5e-3)


@pytest.mark.parametrize("size", [1, 100])
def test_tied_ratings(size):
    stars = np.clip(np.round(y / 3 + 4.7), 1, 5)
    order = np.r_[np.flatnonzero(stars == 5)[:8], np.arange(N)]
    near_the_batch_fit(stream(X[order], stars[order], size, alpha=0.01), X, stars, None, 0.05, 0.2)


def test_exact_data():
    model = stream(X, X @ [1.0, -2, 3] + 4, 20)
    assert_allclose(np.append(model.coef_, model.intercept_), [1, -2, 3, 4], atol=1e-9)


def test_wide_sparse_data(compiled):
    wide, targets = words(6000, 1500)
    model = FastHuberRegressor(alpha=1e-3)
    for _ in range(5):
        stream(wide, targets, 1000, model=model)
    batch = FastHuberRegressor(alpha=1e-3).fit(wide, targets)
    move = model.predict(wide) - batch.predict(wide)
    r, delta = batch.predict(wide) - targets, batch.delta_
    penalty = 1e-3 / 2 * (model.coef_ @ model.coef_ - batch.coef_ @ batch.coef_)
    gap = judge.rises(r, move, delta).mean() + penalty
    assert gap < 3e-2 * np.mean(np.clip(r, -delta, delta) ** 2) / 2
    assert_allclose(model.delta_, delta, rtol=0.05)
    assert len(pickle.dumps(model)) < 200 * wide.shape[1]


def test_goes_on_from_fit(make):
    model = stream(X[250:], y[250:], 50, model=make().fit(X[:250], y[:250]))
    assert not {"converged_", "excess_", "history_"} & set(vars(model))
    near_the_batch_fit(model, X, y, excess=5e-3, off=0.2)
    noisy = y + 5 * np.random.default_rng(0).normal(size=N)
    model = make().fit(X, y).partial_fit(X, noisy)
    assert_allclose(model.scale_, judge.scale(np.r_[y, noisy] - np.tile(model.predict(X), 2)), 0.1)
    assert_allclose(model.partial_fit(X, noisy, decay=0.01).scale_, 5, rtol=0.2)


@pytest.mark.parametrize("count", [1, 40])
def test_outliers_after_fit_are_outliers(count):
    model = FastHuberRegressor().fit(X, y).partial_fit(X[:count], 1e15 * y[:count])
    assert_allclose(model.coef_, [1, -2, 3], atol=0.1)
    assert model.scale_ < 0.7


@pytest.mark.parametrize("size", [1, 10])
@pytest.mark.parametrize("seed", [0, 1, 2])
def test_a_tenth_of_gross_outliers_in_tiny_chunks(size, seed):
    spoilt = np.where(np.random.default_rng(seed).random(N) < 0.1, 1e9, y)
    model = stream(X, np.append(1e9, spoilt[1:]), size)
    assert_allclose(model.coef_, [1, -2, 3], atol=0.15)


@pytest.mark.parametrize(("size", "outliers"), [(20, 0), (100, 0.05)])
@pytest.mark.filterwarnings("ignore:This stream is still far")  # it is, at six rows a column
def test_small_chunks_of_wide_data_without_a_penalty(size, outliers):
    rng = np.random.default_rng(0)
    wide = sp.random_array((6000, 1025), density=0.01, format="csr", random_state=rng)
    truth = wide @ rng.normal(size=1025) + 3
    targets = np.where(rng.random(6000) < outliers, 1e9, truth + 0.3 * rng.normal(size=6000))
    assert np.std(stream(wide, targets, size).predict(wide) - truth) < truth.std() / 4


def test_a_lost_scale_is_reported():
    with pytest.warns(UserWarning, match="Over half"):
        FastHuberRegressor().partial_fit(X, X[:, 0] + y * (np.arange(N) % 9 == 0))


def test_decay():
    weights = 0.98 ** np.repeat(np.arange(21, -1, -1), 100)
    expected = FastHuberRegressor(delta=1.0).fit(X, y, weights).coef_
    assert_allclose(stream(X, y, 100, decay=0.98, delta=1.0).coef_, expected, atol=2e-3)
    changed = stream(X, -y, 50, model=stream(X, y, 50), decay=0.5)
    assert_allclose(changed.coef_, [-1, 2, -3], atol=0.15)
    fresh = stream(X, y, 50).partial_fit(X, 9 - y, decay=0.0)
    assert judge.excess(fresh, X, 9 - y) < 1e-6
    with pytest.raises(ValueError, match="decay"):
        fresh.partial_fit(X, y, decay=1.5)


@pytest.mark.parametrize("data", [(X, y), words(N, 1500)], ids=["narrow", "wide"])
def test_resumes_from_a_pickle_bit_for_bit(data):
    X, y = data
    half = pickle.loads(pickle.dumps(stream(X[:2100], y[:2100], 100, alpha=0.01)))
    resumed, whole = stream(X[2100:], y[2100:], 100, model=half), stream(X, y, 100, alpha=0.01)
    assert_array_equal(resumed.coef_, whole.coef_)
    assert (resumed.intercept_, resumed.delta_) == (whole.intercept_, whole.delta_)


def test_zero_weights_change_nothing():
    for model in FastHuberRegressor(), stream(X, y, 100), FastHuberRegressor().fit(X, y):
        before = pickle.dumps(model)
        assert pickle.dumps(model.partial_fit(X, -y, np.zeros(N), decay=0.5)) == before


def test_state_is_bounded():
    rng, sizes, model = np.random.default_rng(0), [], FastHuberRegressor()
    for _ in range(40):
        model.partial_fit(np.tile(X, (5, 1)), np.tile(y, 5) + rng.normal(size=5 * N))
        sizes.append(len(pickle.dumps(model)))
    assert sizes[-1] < 1.5 * sizes[3] < 100_000


def test_columns_must_match():
    frame = pd.DataFrame(X, columns=list("abc"))
    model = stream(frame, y, 100)
    assert model.feature_names_in_.tolist() == list("abc")
    with pytest.raises(ValueError, match="same order"):
        model.partial_fit(frame[list("cab")], y)
    with pytest.raises(ValueError, match="2 features"):
        stream(X, y, 100).partial_fit(sp.csr_array(X[:, :2]), y)


def test_collinear_one_hots_stay_small():
    rng = np.random.default_rng(0)
    hot = np.hstack([np.eye(k)[rng.integers(k, size=300_000)] for k in (2, 3, 70)])
    model = stream(hot, (rng.random(len(hot)) < 0.3 + 0.3 * hot[:, 0]) * 1.0, 10_000)
    assert np.abs(model.coef_).max() < 0.5
    assert_allclose(model.coef_[0] - model.coef_[1], 0.3, atol=0.02)


@pytest.mark.parametrize("share", [0.02, 0.1, 0.25])
@pytest.mark.parametrize(("d", "size"), [(2, 30), (2, 3000), (30, 100), (150, 200)])
def test_sentinels_across_contamination_width_and_chunk_size(share, d, size):
    rng = np.random.default_rng([d, size, int(100 * share)])
    n = max(6000, 80 * d)
    wide = rng.normal(size=(n, d))
    targets = np.where(rng.random(n) < share, 9999, wide.sum(axis=1) + rng.normal(size=n))
    batch = FastHuberRegressor().fit(wide, targets)
    assert (
        np.std(stream(wide, targets, size).predict(wide) - batch.predict(wide)) < batch.scale_ / 10
    )


@pytest.mark.parametrize("kind", ["one-hots", "categories"])
def test_sentinels_in_rare_levels(kind):
    rng = np.random.default_rng(0)
    codes = (120 ** rng.random(20_000)).astype(int) - 1
    table = pd.DataFrame({"level": pd.Categorical(codes, range(125))})
    table = table if kind == "categories" else np.eye(125)[codes]
    targets = np.where(rng.random(20_000) < 0.05, 9999, np.sin(codes) + rng.normal(size=20_000))
    streamed, batch = stream(table, targets, 500), FastHuberRegressor().fit(table, targets)
    assert np.abs(streamed.predict(table) - batch.predict(table)).max() < 0.3


def test_a_real_shift_is_followed_and_reported_once():
    tall, level = np.tile(X, (10, 1)), np.repeat([0.0, 100.0], [4000, 18_000])
    with pytest.warns(UserWarning, match="count for less.*exact fit from disk") as caught:
        model = stream(tall, np.tile(y, 10) + level, 500)
    assert model.intercept_ == pytest.approx(100, abs=0.7) and len(caught) == 1
    stream(tall, np.tile(y, 10) + level, 500, decay=0.99)  # That asks to follow a shift.


@pytest.mark.parametrize("solver", ["saga", "sdca", "sgd"])
def test_any_solver_leaves_a_whole_summary(solver):
    rng = np.random.default_rng(0)
    tall = rng.normal(size=(5000, 12)) + 2 * rng.normal(size=(5000, 1))
    targets = tall.sum(axis=1) + rng.standard_t(3, 5000)
    model = FastHuberRegressor(alpha=1e-2, solver=solver, tol=1e-2 if solver == "sgd" else 1e-6)
    model.fit(tall[:4000], targets[:4000]).partial_fit(tall[4000:], targets[4000:])
    assert judge.excess(model, tall, targets) < 1e-4


def test_a_wide_stream_far_from_its_optimum_warns():
    with pytest.warns(ConvergenceWarning, match="far from its optimum"):
        stream(*words(3000, 20_000), 300, alpha=1e-5)


def test_the_reserve_is_bounded():
    rng = np.random.default_rng(0)
    wide = rng.normal(size=(5000, 1000))
    model = FastHuberRegressor(delta=1.0).partial_fit(wide, wide[:, 0] + rng.normal(size=5000))
    assert 30e6 < len(pickle.dumps(vars(model))) < 32e6 + 8.2e6
    assert len(pickle.dumps(model)) < 8.2e6


@pytest.mark.parametrize("options", [{}, {"alpha": 1e-3}, {"fit_intercept": False}], ids=str)
def test_levels_that_arrive_late(options):
    rng, model, parts = np.random.default_rng(0), FastHuberRegressor(**options), []
    for levels in "mn", "mn", "amn", "amnz", "nz":
        table = pd.DataFrame({"c": rng.choice(list(levels), 2500), "x": rng.normal(size=2500)})
        parts.append((table, table.x + table.c.map(ord) % 7 + rng.standard_t(3, 2500)))
        model = pickle.loads(pickle.dumps(model.partial_fit(*parts[-1])))
    whole = FastHuberRegressor(**options).fit(*map(pd.concat, zip(*parts, strict=True)))
    assert model.coef_names_.tolist() == whole.coef_names_.tolist()
    assert_allclose(model.coef_, whole.coef_, atol=0.01)


@pytest.mark.filterwarnings("ignore:This stream is still far")
def test_late_levels_can_make_a_stream_wide():
    rng, model = np.random.default_rng(0), FastHuberRegressor(categorical_features=[0])
    for levels in 300, 300, 1200, 1200, 1200:
        table = np.c_[rng.integers(levels, size=12_000), rng.normal(size=12_000)]
        truth = table[:, 1] + 3 * np.sin(table[:, 0])
        model.partial_fit(table, truth + rng.normal(size=12_000))
    assert len(model.coef_) == 1201 and np.std(model.predict(table) - truth) < 0.3


@pytest.mark.parametrize("levels", [5, 1100])
def test_a_level_of_one_row_outlives_later_chunks(levels):
    table = pd.DataFrame(
        {"x": np.tile(X[:, 0], 5), "c": pd.Categorical(np.r_[-1, np.arange(1, 5 * N) % levels])}
    )
    targets = np.r_[50, (table.x + np.random.default_rng(0).normal(size=5 * N))[1:]]
    model = FastHuberRegressor().fit(table, targets)
    for start in 1, 400:
        model.partial_fit(table[start : start + 300], targets[start : start + 300])
    assert model.predict(table[:1]) == pytest.approx(50, abs=0.2)


def shops(kind, n=15_000):
    """Two numbers that go with each other and with the effects of 1,100 shops."""
    rng = np.random.default_rng(0)
    shop = rng.integers(1100, size=n)
    factors, effect = {"shop": pd.Categorical(shop)}, rng.normal(size=1100)[shop]
    if kind == "two factors":
        town = np.where(rng.random(n) < 0.8, shop // 8, rng.integers(138, size=n))
        factors["town"], effect = pd.Categorical(town), effect + rng.normal(size=138)[town]
    u = effect + rng.normal(size=n)
    table = pd.DataFrame({"u": u, "v": u + 0.3 * rng.normal(size=n), **factors})
    targets = 2 * u - table["v"].to_numpy() + 2 * effect + rng.standard_t(4, n)
    return table, np.where((kind == "sentinels") & (rng.random(n) < 0.05), 9999, targets)


@pytest.mark.filterwarnings("ignore:This stream is still far")
@pytest.mark.parametrize("after_fit", [False, True])
@pytest.mark.parametrize("kind", ["one factor", "two factors", "sentinels"])
def test_slopes_beside_many_levels_in_one_pass(kind, after_fit):
    table, targets = shops(kind)
    whole, model = FastHuberRegressor().fit(table, targets), FastHuberRegressor()
    start = 7500 * after_fit
    if after_fit:
        model = pickle.loads(pickle.dumps(model.fit(table[:start], targets[:start])))
    stream(table[start:], targets[start:], 2500, model=model)
    assert (np.abs(model.coef_ - whole.coef_)[:2] < whole.summary(table, targets).bse).all()


def test_too_many_pairs_of_levels_are_dropped(monkeypatch):
    monkeypatch.setattr("fasthuber._models.memory._MOST_PAIRS", 100)
    table, targets = shops("two factors")
    model = stream(table, targets, 7500)
    assert len(pickle.dumps(vars(model))) < 200 * len(model.coef_)
    assert_allclose(model.coef_[:2], [2, -1], atol=0.1)


@pytest.mark.parametrize(("rows_between_pickles", "warns"), [(1000, True), (12_000, False)])
def test_a_table_that_is_reopened_too_often_says_so(rows_between_pickles, warns):
    rng, n = np.random.default_rng(0), 16_000
    level, effects = rng.integers(1500, size=n), rng.normal(size=1500)
    table = pd.DataFrame({"x": rng.normal(size=n) + effects[level], "f": pd.Categorical(level)})
    targets = table.x.to_numpy() + 2 * effects[level] + rng.normal(size=n)
    model = FastHuberRegressor()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for stop in range(1000, n + 1, 1000):
            model.partial_fit(table[stop - 1000 : stop], targets[stop - 1000 : stop])
            if stop % rows_between_pickles == 0:
                model = pickle.loads(pickle.dumps(model))
    assert any("reopened" in str(warning.message) for warning in caught) == warns
    assert warns or model.coef_[0] == pytest.approx(1, abs=0.03)
