import numpy as np
import pandas as pd
import pytest

from fasthuber import FastHuberRegressor, LeverageWarning


@pytest.mark.filterwarnings("ignore:Fewer than 10 rows")
@pytest.mark.parametrize(("n", "bad"), [(300, 1), (5000, 10), (100_000, 20)])
@pytest.mark.filterwarnings("ignore:Fewer than 5")
def test_a_slip_of_units_warns(layout, n, bad):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, 3)) + 3
    y = X.sum(axis=1) + rng.normal(size=n)
    X[7 : 7 + bad, 1] *= 1000
    message = rf"{bad} of {n} rows \(7\b.* column (1|'x1')\..*FastMMRegressor"
    with pytest.warns(LeverageWarning, match=message):
        model = FastHuberRegressor().fit(layout(X), y)
    with pytest.warns(LeverageWarning, match=message):
        model.summary(layout(X), y)


@pytest.mark.parametrize("n", [200, 50_000])
def test_skewed_columns_and_rare_dummies_are_quiet(n):
    for seed in range(10):
        rng = np.random.default_rng(seed)
        X = pd.DataFrame(
            {"income": rng.lognormal(10, 1.5, n), "wait": rng.exponential(size=n) ** 2}
        )
        X["rare"], X["claim"] = np.arange(n) < 3, rng.lognormal(8, 2, n) * (rng.random(n) < 0.02)
        assert FastHuberRegressor().fit(X, rng.normal(size=n)).converged_  # warnings are errors


def test_rows_of_no_weight_are_quiet():
    X = np.r_[[[1e9]], np.random.default_rng(0).normal(size=(999, 1))]
    assert FastHuberRegressor().fit(X, np.sin(np.arange(1000)), np.arange(1000) > 0).converged_


@pytest.mark.parametrize("options", [{}, {"solver": "saga", "tol": 0.1}, {"positive": True}])
def test_a_missing_year_written_as_0_is_found_by_every_solver(options):
    rng = np.random.default_rng(0)
    year = rng.integers(1995, 2005, 500).astype(float)
    y = 0.1 * year + rng.normal(size=500)
    year[7] = 0.0
    with pytest.warns(LeverageWarning, match=r"1 of 500 rows \(7\)"):
        FastHuberRegressor(**options).fit(year[:, None], y)
