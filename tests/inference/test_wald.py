"""Covariances, contrasts and joint tests, against statsmodels."""

import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

from fasthuber import FastHuberRegressor

rng = np.random.default_rng(0)
X = pd.DataFrame(rng.normal(size=(900, 2)), columns=["a", "b"]).assign(
    kind=rng.choice(list("pqr"), 900)
)
y, GROUPS = X.a - 2 * X.b + rng.normal(size=900), np.arange(900) % 45
MODEL = FastHuberRegressor(delta=np.inf).fit(X, y)


@pytest.mark.parametrize(("groups", "near"), [(None, 1e-6), (GROUPS, 0.02)])
def test_equal_statsmodels(groups, near):
    how = {"cov_type": "cluster", "cov_kwds": {"groups": groups}, "use_t": True}
    design = sm.add_constant(pd.get_dummies(X, drop_first=True, dtype=float))
    peer = sm.OLS(y, design).fit(**{"cov_type": "HC2"} if groups is None else how)
    found = pickle.loads(pickle.dumps(MODEL.summary(X, y, groups=groups)))
    assert found.names == ["intercept", "a", "b", "kind[q]", "kind[r]"] and found.nobs == 900
    assert (found.n_clusters, found.df_resid) == (((), np.inf) if groups is None else ((45,), 44))
    # Rows get statsmodels' own HC2. Clusters get the jackknife, which is near its estimate.
    units = np.outer(peer.bse, peer.bse)
    assert_allclose(found.cov_params() / units, peer.cov_params() / units, atol=near)
    contrast, expected = found.contrast({"a": 2, "b": 1}), peer.t_test([0, 2, 1, 0, 0])
    assert contrast.names == ["2*a + b"]
    assert_allclose(contrast.params, expected.effect, 1e-5)
    assert_allclose(contrast.bse, expected.sd[0], near)
    pvalue = peer.wald_test(np.eye(5)[3:], scalar=True).pvalue
    for test in found.wald_test(["kind"]), found.contrast(np.eye(5)[3:]).wald_test():
        assert test.df == 2 and test.pvalue == pytest.approx(pvalue, abs=0.001 + near)
    assert found.wald_test().df == 4
    absorbed = MODEL.summary(X, y, groups=groups, absorb=["kind"])
    assert_allclose(absorbed.bse, found.bse[1:3], rtol=1e-6 + near / 4)


@pytest.mark.filterwarnings("ignore:Fewer than", "ignore:The data can't determine")
def test_refusals_say_which():
    found, twice = MODEL.summary(X, y), X.assign(c=X.a)
    for call, message in [
        (lambda: found.wald_test(["colour"]), "'colour' is not among"),
        (lambda: found.contrast([1, 2]), r"shape \(5,\)"),
        (lambda: found.contrast({"a": 0}), "not 0"),
        (lambda: found.contrast(np.ones((2, 5))).wald_test(), "rank 1"),
        (lambda: MODEL.summary(X, y, groups=GROUPS % 3).wald_test(), "rank 2"),
        (lambda: FastHuberRegressor().fit(twice, y).summary(twice, y).wald_test(), "'c' has no"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_weights_are_not_taken_for_names():
    found = MODEL.summary(X, y)
    with pytest.raises(TypeError, match="give weights to contrast"):
        found.wald_test({"a": 1, "b": -1})
    with pytest.raises(TypeError, match="2-D array"):
        found.contrast([{"a": 1}, {"b": 1}])
