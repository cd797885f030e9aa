import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal

from fasthuber import FastHuberRegressor, fit_many
from tests.reference import basic

rng = np.random.default_rng(0)
X = rng.normal(size=(2400, 3)) * [1, 1e4, 1e-3] + [0, 1e7, 0]
groups = rng.integers(20, size=2400)
y = (X @ [1, 1e-4, 500] + rng.standard_t(3, 2400)) * (1 + groups)


@pytest.mark.bounds
@pytest.mark.parametrize("weights", [None, np.arange(2400) % 3], ids=["plain", "weighted"])
@pytest.mark.parametrize(
    "options", [{}, {"delta": 20.0}, {"alpha": 0.1}, {"fit_intercept": False}], ids=str
)
def test_each_group_gets_its_own_fit(weights, options):
    counts = {"weight_type": "frequency"}
    fits = fit_many(X, y, groups=groups, sample_weight=weights, tol=1e-12, **counts, **options)
    assert fits.labels.tolist() == list(range(20)) and fits.converged.all()
    for k in range(20):
        data = (X[groups == k], y[groups == k])
        own = None if weights is None else weights[groups == k]
        model = FastHuberRegressor(tol=1e-12, **options).fit(*data, own)
        fitted = data[0] @ fits.coefs[k] + fits.intercepts[k]
        assert_allclose(fitted, model.predict(data[0]), atol=1e-4 * model.scale_)
        assert_allclose(fits.scales[k], model.scale_, rtol=1e-4)
        assert fits.n_rows[k] == (len(fitted) if own is None else np.count_nonzero(own))
        errors = np.nan if model.alpha else model.summary(*data, sample_weight=own, **counts).bse
        assert_allclose(fits.bse[k], errors, rtol=1e-3)


@pytest.mark.filterwarnings("ignore:Over half")
@pytest.mark.parametrize("kind", ["constant y", "exact", "mostly exact", "constant X", "collinear"])
@pytest.mark.filterwarnings("ignore:Of 20 fits, 1 have")
def test_degenerate_groups_get_what_fit_gives(kind):
    data, targets, odd = X.copy(), y.copy(), groups == 4
    exact = data[odd] @ [1, 1e-4, 500]
    if kind in ("constant X", "collinear"):
        data[odd, 2] = 7.0 if kind == "constant X" else 2 * data[odd, 0]
    else:
        mostly = exact + (np.arange(odd.sum()) % 9 == 0)
        targets[odd] = {"constant y": 3.0, "exact": exact, "mostly exact": mostly}[kind]
    fits = fit_many(data, targets, groups=groups)
    model = FastHuberRegressor().fit(data[odd], targets[odd])
    assert fits.converged.all()
    assert_allclose(fits.scales[4], model.scale_, rtol=2e-3)
    fitted = data[odd] @ fits.coefs[4] + fits.intercepts[4]
    assert_allclose(fitted, model.predict(data[odd]), atol=1e-2 * model.scale_ + 1e-6)


def test_one_warning_counts_the_small_groups():
    labels = np.where(np.arange(2400) < 6, np.array(["b", "a"])[np.arange(2400) % 2], "c")
    with pytest.warns(UserWarning, match="Of 3 fits, 2 have no more rows.*'a'") as caught:
        fits = fit_many(X, y, groups=labels)
    assert len(caught) == 1 and fits.converged.tolist() == [False, False, True]
    assert np.isnan(fits.coefs[:2]).all() and np.isfinite(fits.coefs[2]).all()
    assert fit_many(X, y, groups=labels, alpha=1e3, delta=1.0).converged.all()


def test_many_targets_and_their_table(capsys):
    targets = pd.DataFrame({"007": y, "b": -1000 * y})
    frame = fit_many(pd.DataFrame(X, columns=["u", "v", "scale"]), targets, verbose=True).to_frame()
    assert frame.index.tolist() == ["007", "b"] and frame.columns.is_unique
    assert_allclose(frame.u, FastHuberRegressor().fit(X, y).coef_[0] * np.array([1, -1000]), 2e-3)
    assert "2/2" in capsys.readouterr().err


def test_any_thread_count_gives_the_same_bits():
    tall = np.tile(X, (50, 1)), np.tile(y, 50)
    one, three = (fit_many(*tall, groups=np.arange(120_000) % 997, n_jobs=k) for k in (1, 3))
    assert_array_equal(one.to_frame(), three.to_frame())


def test_refusals_name_a_way():
    with pytest.raises(TypeError, match="toarray"):
        fit_many(sp.csr_array(X), y, groups=groups)
    with pytest.raises(ValueError, match="for each column"):
        fit_many(X, np.c_[y, y], groups=groups)
    with pytest.raises(ValueError, match="missing at row 1"):
        fit_many(X, y, groups=["a", None] * 1200)


def test_a_constant_column_is_left_out():
    X, y = basic()
    for value in 0.0, 7.0:
        with pytest.warns(UserWarning, match="1 have a coefficient that their rows can't"):
            errors = fit_many(np.c_[X, np.full(len(y), value)], y).bse[0]
        assert np.isnan(errors).tolist() == [False, False, False, False, True]


def test_a_scale_of_zero_is_counted():
    X, y = basic()
    with pytest.warns(UserWarning, match="1 have a scale of 0.*first is 1"):
        fit_many(X, np.c_[y, X[:, 0] + y * (np.arange(500) % 9 == 0)])


def test_gaps_are_dropped_for_each_fit_alone():
    X, y = basic()
    X[7, 1], late = np.nan, np.where(np.arange(500) < 100, np.nan, y)
    with pytest.raises(ValueError, match=r'row 7.*missing="drop"'):
        fit_many(X, y)
    fits = fit_many(X, np.c_[y, late], missing="drop", tol=1e-10)
    assert fits.n_rows.tolist() == [499, 400]
    assert_allclose(fits.coefs[1], FastHuberRegressor().fit(X[100:], y[100:]).coef_, atol=1e-4)
    with pytest.warns(UserWarning, match="1 have no more rows"):
        fits = fit_many(X, late, groups=np.arange(500) // 100, missing="drop")
    assert fits.n_rows.tolist() == [0, 100, 100, 100, 100]
