import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import statsmodels.api as sm
from numpy.testing import assert_allclose

from fasthuber import FastHuberRegressor
from tests.reference import basic

X, y = basic()
dense_and_csr = pytest.mark.parametrize("layout", ["C", "csr_int32"], indirect=True)


def summary(X=X, y=y, sample_weight=None, model=None, **options):
    model = FastHuberRegressor(tol=1e-12, **model or {}).fit(X, y, sample_weight)
    return model.summary(X, y, sample_weight=sample_weight, **options)


def test_stack_loss():
    data = sm.datasets.stackloss.load_pandas()
    found = summary(data.exog, data.endog, cov="classic")
    assert_allclose(found.bse, [9.792, 0.1110, 0.3029, 0.1286], rtol=4e-4)
    assert list(found.to_frame().index) == ["intercept", *data.exog]
    assert str(found).splitlines()[3].split()[:3] == ["AIRFLOW", "0.8294", "0.111"]


@dense_and_csr
@pytest.mark.parametrize("intercept", [True, False])
def test_classic_equals_statsmodels(layout, intercept):
    raw = np.c_[X + np.array([0, 5, -2]), np.arange(500) % 3 == 0]
    design = sm.add_constant(raw) if intercept else raw
    peer = sm.RLM(y, design).fit(tol=1e-12, conv="coefs")
    found = summary(layout(raw), y, model={"fit_intercept": intercept}, cov="classic")
    assert_allclose(found.params, peer.params, atol=1e-6)
    assert_allclose(found.bse, peer.bse, rtol=1e-5)
    assert_allclose(found.pvalues, peer.pvalues, atol=1e-5)
    assert_allclose(found.conf_int(level=0.9), peer.conf_int(0.1), atol=1e-5)
    assert_allclose(
        found.fitted_interval(layout(raw[:5])), peer.t_test(design[:5]).conf_int(), 1e-4
    )


@dense_and_csr
@pytest.mark.filterwarnings("ignore:Fewer than 5")
@pytest.mark.parametrize("n_groups", [None, 3, 40_000])
def test_sandwich_equals_least_squares_errors_at_a_huge_threshold(layout, n_groups):
    rng = np.random.default_rng(0)
    tall = rng.normal(size=(150_000, 3)) + 2  # several batches, with groups across their ends
    targets = tall[:, 0] * rng.normal(size=len(tall))
    groups = n_groups and rng.integers(n_groups, size=len(tall))
    how = {"cov_type": "cluster", "cov_kwds": {"groups": groups}, "use_t": True}
    peer = sm.OLS(targets, sm.add_constant(tall)).fit(**how if n_groups else {"cov_type": "HC1"})
    found = summary(layout(tall), targets, model={"delta": 1e3}, groups=groups)
    assert_allclose(found.bse, peer.bse, rtol=0.03 if n_groups == 3 else 1e-4)
    assert_allclose(found.conf_int(), peer.conf_int(), atol=1e-3 if n_groups == 3 else 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("clustered", [False, True])
def test_coverage(clustered):
    rng, groups, covered = np.random.default_rng(0), np.arange(600) // 10, []
    for _ in range(500):
        x, noise = rng.normal(size=600), rng.standard_t(3, 600)
        if clustered:
            x, noise = x + rng.normal(size=60)[groups], noise + 1.5 * rng.normal(size=60)[groups]
        targets = 1 + 2 * x + (noise if clustered else noise * np.abs(x))
        model = FastHuberRegressor().fit(x[:, None], targets)
        right = model.summary(x[:, None], targets, groups=groups if clustered else None)
        naive = model.summary(x[:, None], targets, cov="classic")
        covered.append([np.prod(found.conf_int()[1] - 2) < 0 for found in (right, naive)])
    right, naive = np.mean(covered, axis=0)
    print(f"coverage: sandwich {right:.3f}, classic {naive:.3f}")
    assert 0.925 <= right <= 0.975 and naive < 0.85  # 2.5 standard errors about 0.95


@pytest.mark.parametrize("how", ["classic", "sandwich", "groups"])
def test_weights_are_repeated_rows(how):
    counts, labels = np.arange(500) % 4, np.array([f"g{k % 30}" for k in range(500)], object)

    def errors(rows, weights):
        options = {"groups": labels[rows]} if how == "groups" else {"cov": how}
        return summary(X[rows], y[rows], weights, weight_type="frequency", **options).bse

    assert_allclose(errors(slice(None), counts), errors(np.repeat(range(500), counts), None), 1e-5)


@dense_and_csr
def test_timestamps(layout):
    shifted = X * [1e3, 1, 1] + [1.6e12, 0, 0]
    found = FastHuberRegressor().fit(layout(shifted), y).summary(layout(shifted), y)
    plain = summary()
    assert_allclose(found.bse[1:] * [1e3, 1, 1], plain.bse[1:], rtol=1e-3)
    assert_allclose(found.fitted_interval(shifted), plain.fitted_interval(X), atol=1e-3)


def test_names_stay_text():
    found = summary(feature_names=["007", "a\nb", "1e3"])
    assert list(found.to_frame().index) == ["intercept", "007", "a\nb", "1e3"]
    assert len(str(found).splitlines()) == 6


@pytest.mark.filterwarnings("ignore:The fit has 5004 parameters")
def test_where_it_does_not_apply():
    wide = sp.eye_array(5001, format="csr")[np.arange(25_005) % 5001]
    for arguments, message in [
        ({"model": {"alpha": 0.1}}, "penalised"),
        ({"model": {"positive": True}}, "constrained"),
        ({"y": X[:, 0]}, "scale_ is 0"),
        ({"X": wide, "y": np.resize(y, 25_005)}, "at most 5000 columns"),
        ({"sample_weight": np.full(500, 1 / 500), "weight_type": "frequency"}, "must exceed p = 4"),
        ({"groups": np.zeros(500)}, "at least 2 groups"),
        ({"groups": pd.Series([None, *"ab" * 249, "c"])}, "missing at row 0"),
        ({"groups": ["a", np.nan] * 250}, "missing at row 1"),
        ({"groups": np.arange(500), "cov": "classic"}, "groups needs"),
        ({"feature_names": ["a"]}, "1 names"),
    ]:
        with pytest.raises(ValueError, match=message):
            summary(**arguments)


@pytest.mark.parametrize("cov", ["sandwich", "classic"])
@pytest.mark.parametrize(
    "column", [2 * X[:, 1] + 1, np.zeros(500), np.full(500, 7.0), X.sum(axis=1)]
)
def test_a_redundant_column_is_left_out(cov, column):
    table = pd.DataFrame(np.c_[X, column], columns=list("abcd"))
    with pytest.warns(UserWarning, match="can't determine 'd', so their estimates and errors"):
        found = summary(table, cov=cov)
    plain = summary(cov=cov)
    assert_allclose(found.params, [*plain.params, np.nan], atol=1e-5)
    assert_allclose(found.bse, [*plain.bse, np.nan], rtol=1e-5)
    assert_allclose(found.fitted_interval(table), plain.fitted_interval(X), atol=1e-5)


def test_a_threshold_that_leaves_few_inliers():
    with pytest.warns(UserWarning, match="Fewer than 5 degrees"):
        low, high = summary(model={"delta": 1e-3}).conf_int()[1:].T
    assert (low < [1, -2, 3]).all() and (high > [1, -2, 3]).all()
