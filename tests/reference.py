"""The methods in plain NumPy, written from their definitions, and small problems to run them on.

Nothing here imports the package. Stochastic methods take their row order as an argument.
"""

import numpy as np


def problem(n=60, d=11, seed=0):
    """`X, y, weights` with outliers, zeros, an empty row and an empty column.

    Float32 holds X exactly, so every layout holds the same numbers.
    """
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, d)) * rng.uniform(0.3, 2, (n, 1)) * (rng.random((n, d)) < 0.6)
    X = X.astype(np.float32).astype(np.float64)
    X[3], X[:, 1] = 0.0, 0.0
    y = X @ rng.normal(size=d) + 1 + 0.3 * rng.normal(size=n)
    y[::7] += 20
    return X, y, rng.integers(0, 4, n).astype(np.float64)


def basic():
    """500 rows of 3 standard normal columns, coefficients (1, -2, 3) and noise of sd 0.5."""
    rng = np.random.default_rng(1)
    X = rng.normal(size=(500, 3))
    return X, X @ [1.0, -2.0, 3.0] + 0.5 * rng.normal(size=500)


def huber(r, delta):
    size = np.abs(r)
    return np.where(size <= delta, r**2 / 2, delta * (size - delta / 2))


def relative(weights, n):
    return np.ones(n) if weights is None else n * weights / weights.sum()


def objective(X, y, w, b=0.0, *, delta=1.0, alpha=0.0, sample_weight=None):
    return np.average(huber(X @ w + b - y, delta), weights=sample_weight) + alpha / 2 * w @ w


def gradient(X, y, w, b=0.0, *, delta=1.0, alpha=0.0, sample_weight=None):
    forces = relative(sample_weight, len(y)) * np.clip(X @ w + b - y, -delta, delta)
    return X.T @ forces / len(y) + alpha * w, forces.mean()


def lipschitz(X, *, fit_intercept=False, sample_weight=None):
    return relative(sample_weight, len(X)) * ((X**2).sum(axis=1) + fit_intercept)


def step_at(step, schedule, k, total):
    return {
        "constant": step,
        "inverse": step / (k + 1),
        "inverse_sqrt": step / np.sqrt(k + 1),
        "linear": step * (1 - k / total),
    }[schedule]


def sgd(
    X,
    y,
    orders,
    chances,
    *,
    delta=1.0,
    alpha=0.0,
    fit_intercept=False,
    sample_weight=None,
    batch_size=1,
    step=None,
    schedule="linear",
    average=False,
    w0=None,
):
    """The result after each step, one a row, with the intercept last.

    `orders` holds the rows of each epoch, and `chances` the probability of each row.
    """
    n, d = X.shape
    shares = relative(sample_weight, n)
    constants = lipschitz(X, fit_intercept=fit_intercept, sample_weight=sample_weight)
    step = step or 1 / (constants.mean() + alpha)
    batches = [rows[k : k + batch_size] for rows in orders for k in range(0, n, batch_size)]
    w, b, path = np.zeros(d) if w0 is None else w0, 0.0, []
    for k, rows in enumerate(batches):
        eta = step_at(step, schedule, k, len(batches))
        psi = np.clip(X[rows] @ w + b - y[rows], -delta, delta)
        forces = shares[rows] * psi / (n * chances[rows])
        w = (1 - eta * alpha) * w - eta * X[rows].T @ forces / len(rows)
        b = b - eta * forces.mean() * fit_intercept
        path.append(np.append(w, b))
    if average:
        return np.cumsum(path, axis=0) / np.arange(1, len(path) + 1)[:, None]
    return np.array(path)


def gradient_descent(
    X, y, *, epochs, fit_intercept=False, step=None, schedule="constant", w0=None, **loss
):
    """The last point with the intercept last, the last step, and the count of trial steps."""
    constants = lipschitz(X, fit_intercept=fit_intercept, sample_weight=loss.get("sample_weight"))
    eta = safe = 1 / (constants.mean() + loss.get("alpha", 0.0))
    theta, trials = np.append(np.zeros(X.shape[1]) if w0 is None else w0, 0.0), 0

    def f(point):
        return objective(X, y, point[:-1], point[-1], **loss)

    for k in range(epochs):
        slope = np.append(*gradient(X, y, theta[:-1], theta[-1], **loss))
        slope[-1] *= fit_intercept
        if step == "line_search":
            eta, trials = 2 * eta, trials + 1
            while f(theta - eta * slope) > f(theta) - eta * slope @ slope / 2:
                eta, trials = eta / 2, trials + 1
        else:
            eta = step_at(step or safe, schedule, k, epochs)
        theta = theta - eta * slope
    return theta, eta, trials
