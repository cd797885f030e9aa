"""An independent optimum, from NumPy and SciPy alone, and random problems to try it on."""

import numpy as np
import scipy.sparse as sp
from scipy.optimize import minimize

MAD_TO_SD = 0.6744897501960817


def dense(X):
    return X.toarray().astype(float) if sp.issparse(X) else np.asarray(X, float)


def scale(r, weights=None):
    """By repeating rows, so weights must be integers."""
    sizes = np.abs(r if weights is None else np.repeat(r, weights.astype(int)))
    return np.median(sizes) / MAD_TO_SD


def rises(r, move, delta):
    """The change of each row's loss, with none lost to a huge residual."""
    old, new = np.clip(r, -delta, delta), np.clip(r + move, -delta, delta)
    inside = (np.abs(r) <= delta) & (np.abs(r + move) <= delta)
    crossing = new * (r + move - new / 2) - old * (r - old / 2)
    return np.where(old == new, old * move, np.where(inside, move * (r + move / 2), crossing))


def excess(model, X, y, weights=None, delta=None):
    """The model's excess at its own threshold. Columns are centred and scaled for the search."""
    X, delta, w = dense(X), delta or model.delta_, model.coef_
    s = np.full(len(y), 1 / len(y)) if weights is None else weights / weights.sum()
    l2, l1 = model.alpha * (1 - model.l1_ratio), model.alpha * model.l1_ratio
    r = (X.astype(np.longdouble) @ w + model.intercept_ - y).astype(float)
    A = X - X[np.argmax(s)] * model.fit_intercept
    A = A - (s @ A) * model.fit_intercept
    size = np.sqrt(s @ A**2 + l2)
    size[size == 0] = 1.0
    A = np.c_[A / size, np.full(len(y), float(model.fit_intercept))]
    ridge, u0 = np.append(l2 / size**2, 0.0), np.append(w * size, 0.0)

    def smooth(u):
        """The change of all but the L1 term, and its gradient."""
        move = A @ u
        gradient = A.T @ (s * np.clip(r + move, -delta, delta)) + ridge * (u0 + u)
        return s @ rises(r, move, delta) + (ridge * u) @ (u0 + u / 2), gradient

    if l1 or model.positive:
        u, change = _with_bounds(smooth, u0, l1 / size, model.positive, min(delta, r.std() or 1))
    else:
        u, change = _by_newton(smooth, A, s, r, delta, ridge)
    terms = np.abs(X) @ np.abs(w) + abs(model.intercept_)
    floor = 1e-8 * np.median(np.abs(y - np.median(y))) + 1e-12 * np.median(terms) + 1e-100
    return -change / (max(s @ np.clip(r + A @ u, -delta, delta) ** 2, floor**2) / 2)


def _by_newton(smooth, A, s, r, delta, ridge):
    u, value = np.zeros(A.shape[1]), 0.0
    for _ in range(15):
        for slack in (1e-2, 1e-5, 1.0):
            sizes = np.maximum(np.abs(r + A @ u), delta)
            curvatures = s * np.where(sizes > delta, slack * delta / sizes, 1.0)
            hessian = A.T @ (A * curvatures[:, None]) + np.diag(ridge)
            step = np.linalg.lstsq(hessian, smooth(u)[1], rcond=1e-13)[0]
            trials = [u - step * 0.25**k for k in range(8)] + [u]
            u = min(trials, key=lambda trial: smooth(trial)[0])
        before, value = value, smooth(u)[0]
        if before - value <= 1e-9 * -value:  # No kind of step gains anything any more.
            break
    return u, value


def _with_bounds(smooth, u0, l1, positive, unit):
    """L-BFGS-B on the changes of the coefficients' positive and negative parts."""
    d = len(l1)

    def joined(v):
        return unit * np.append(v[:d] - v[d:-1], v[-1])

    def objective(v):
        value, g = smooth(joined(v))
        value += unit * l1 @ (v[:d] + v[d:-1])
        return value / unit**2, np.r_[g[:-1] + l1, l1 - g[:-1], g[-1]] / unit

    bounds = [(-max(value, 0) / unit, None) for value in u0[:-1]]
    bounds += [(min(value, 0) / unit, 0 if positive else None) for value in u0[:-1]]
    found = minimize(
        objective,
        np.zeros(2 * d + 1),
        jac=True,
        method="L-BFGS-B",
        bounds=[*bounds, (None, None)],
        options={"ftol": 0, "gtol": 0, "maxiter": 500},
    )
    return joined(found.x), min(objective(found.x)[0], 0.0) * unit**2


def random_problem(seed):
    """`X, y, weights` and options, over the shapes, units and tails that data comes in."""
    rng = np.random.default_rng(seed)

    def pick(*values):
        return values[rng.integers(len(values))]

    n, d = pick(20, 60, 300, 1500), pick(1, 3, 8, 25, 70, 160)
    X = rng.normal(size=(n, d)) + pick(0, 0, 1, 30) * rng.normal(size=(n, 1))
    kind = pick("dense", "dense", "sparse", "one-hot")
    if kind == "sparse":
        X *= rng.random((n, d)) < np.minimum(2 / np.arange(1, d + 1), 0.6)
    elif kind == "one-hot":
        X = sum(np.eye(d)[k + 2 * rng.integers((d + 1 - k) // 2, size=n)] for k in range(min(d, 2)))
    X = X * rng.lognormal(0, pick(0, 0, 1), (n, 1))
    signal = X @ (rng.normal(size=d) * (rng.random(d) < 0.6))
    y = signal + pick(0.01, 1, 5) * rng.standard_t(pick(1, 2, 30), n) + pick(0, 100)
    X *= 10.0 ** (pick(0, 0, 3) * rng.uniform(-1, 1, d))
    if pick(True, False, False):
        X[:, 0] = rng.integers(1990, 2025, n)
    y = pick(y, y, np.sort(y), np.round(y), np.maximum(y - np.quantile(y, 0.4), 0))
    y[: pick(0, 0, 2)] = 1e12
    unit = pick(1.0, 1.0, 1e-4, 1e5)
    weights = pick(None, None, rng.integers(0, 4, n) + (np.arange(n) < 3) * pick(1.0, 9.0))
    options = {
        "alpha": pick(0.0, 1e-6, 1e-3, 1e-1) if n > 3 * d else pick(1e-2, 1.0),
        "delta": pick(None, None, 0.1 * unit, 3 * unit),
        "fit_intercept": pick(True, True, True, False),
        "tol": pick(1e-6, 1e-6, 1e-3, 1e-9),
    }
    return X if kind == "dense" else sp.csr_array(X), y * unit, weights, options
