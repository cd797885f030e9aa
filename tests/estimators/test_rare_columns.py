"""Tall data with columns that few rows use is fitted as well, and as soon, as any other."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from sklearn.metrics import mean_pinball_loss

from fasthuber import FastHuberRegressor, FastQuantileRegressor
from tests import judge

ROWS, LEVELS = 50_000, 20  # This is too large for the solver of small data.


def tall(kind):
    """Return a column of numbers, one of codes, y and the weights. The last level is unusual."""
    rng = np.random.default_rng(0)
    x, codes = rng.normal(size=ROWS), rng.integers(LEVELS, size=ROWS)
    y, weights = x + codes / 3 + rng.standard_t(3, ROWS), np.ones(ROWS)
    if kind == "no weight":
        codes[:500], weights[:500] = LEVELS, 0.0
    elif kind == "one row":
        codes[0] = LEVELS
    else:
        codes[:2], y[:2] = LEVELS, [-30.0, 30.0]
    return x, codes, y, weights


@pytest.mark.parametrize("options", [{}, {"alpha": 1e-6}, {"alpha": 1e-4, "l1_ratio": 1.0}])
@pytest.mark.parametrize("holding", ["dense", "csr", "table"])
@pytest.mark.parametrize("kind", ["no weight", "one row", "only outliers"])
def test_the_fit_is_proved_in_a_few_steps(kind, holding, options):
    x, codes, y, weights = tall(kind)
    one_hots = np.column_stack([x, np.eye(LEVELS + 1)[codes]])
    table = pd.DataFrame({"x": x, "level": pd.Categorical(codes)})
    X = {"dense": one_hots, "csr": sp.csr_array(one_hots), "table": table}[holding]
    model = FastHuberRegressor(**options).fit(X, y, weights)
    assert model.converged_ and model.n_iter_ <= 8
    # A table's level without weight has no coefficient.
    assert judge.excess(model, one_hots[:, : len(model.coef_)], y, weights) <= 1e-6


@pytest.mark.parametrize("quantile", [0.5, 0.9])
@pytest.mark.parametrize("holding", ["dense", "table"])
def test_a_quantile_fit_wastes_no_round_on_rare_levels(holding, quantile):
    """The levels' sizes fall by a power law, so a sample has a row or none of many of them."""
    rng = np.random.default_rng(0)
    codes = np.minimum(rng.zipf(2.5, 100_000), 40) - 1
    y = 3 * rng.normal(size=40)[codes] + rng.standard_t(3, len(codes))
    table = pd.DataFrame({"level": pd.Categorical(codes)})
    X = table if holding == "table" else np.eye(40)[codes]
    # With one factor, the optimum is each level's own quantile.
    best = pd.Series(y).groupby(codes).transform(np.quantile, quantile, method="inverted_cdf")
    for seed in range(2):
        model = FastQuantileRegressor(quantile=quantile, random_state=seed).fit(X, y)
        assert model.converged_ and model.n_iter_ < 40
        loss = mean_pinball_loss(y, model.predict(X), alpha=quantile)
        assert loss <= mean_pinball_loss(y, best, alpha=quantile) + 2 * model.tol
