"""Each compiled kernel equals its NumPy definition, for every layout and loss."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from fasthuber._kernels import compiled, reference
from fasthuber._kernels.arrays import frozen
from fasthuber._kernels.loss import Bisquare, Huber
from fasthuber._kernels.operands import Line, SweepQuery, ranks_of
from fasthuber._kernels.small import SmallOptions
from tests.solvers.test_interfaces import DESIGNS, TRUTH, WEIGHTS, N, Y

pytestmark = pytest.mark.bounds
rng = np.random.default_rng(3)
S, CENTRE = frozen(WEIGHTS / WEIGHTS.sum()), np.where(np.isin(range(12), [0, 5]), 0.7, 0.0)
R, Q = rng.standard_t(2, (2, N))
LINE, BASIS = Line(R, Q, rng.random(N)), rng.normal(size=(13, 17))
LOSSES = [Huber(-1.0, 1.0), Huber(-0.2, 1.7), Bisquare(2.0)]


def border(kernels, X):
    if not X.is_sparse:
        return 0.0  # Only a design that has factors serves it.
    gram, cross = kernels.border(X, CENTRE, S, np.array([0, 5, 7, 9]), np.array([1, 2, 3, 8, 10]))
    return np.triu(gram), cross


def table_gram(kernels, X):
    """The tables are full, mostly zeros, and a strided part of one that is mostly zeros."""
    full = X.toarray().astype(float)
    sparse = full * (np.arange(full.size).reshape(full.shape) % 7 == 0)
    return tuple(np.triu(kernels.table_gram(table)) for table in (full, sparse, sparse[5:, :-1]))


def mark_and_renumber(kernels, _):
    indices, marks = frozen(np.uint32([31, 0, 3, 69])), np.arange(70) == 1
    kernels.mark_columns(indices, marks)
    kernels.renumber(indices, ranks_of(np.array([0, 3, 31, 69]), 70), new := np.empty(4, np.uint32))
    return marks, new


def sweep(kernels, X):
    loss, was_core = LOSSES[0], (np.arange(N) % 3 == 0).astype(np.uint8)

    def read(*window):
        query = SweepQuery(np.append(TRUTH[:-1], 0.0), 0.3, loss, loss.scaled(0.9), *window, True)
        return kernels.sweep(X, Y, S, CENTRE, was_core, query)

    sums, core = read(0.5, 2.0)
    median = sums.abs_residuals.median(lambda *window: read(*window)[0].abs_residuals, 0.0)
    return np.triu(sums.gram_change), *sums[1:4], median, sums.extents, core


def fit_small(kernels, X):
    columns = np.vstack([X.toarray().T[[0, 4, 5, 6]], np.ones(N)])
    fit = kernels.fit_small(
        columns, Y, S, SmallOptions(3.0, 2.0, 0.01, 1e-20, 1e-11, 40), np.zeros(5)
    )
    assert fit.proved
    return fit.theta, fit.delta, fit.residuals, np.triu(fit.gram)


def distribution(kernels, loss):
    def zoom(*window):
        return kernels.distribution(R, S, *window) + kernels.distribution(Q + 1, S, *window)

    return zoom(5.0, 6.0).median(zoom, 0.0)


OF_ROWS = {
    "matvec": lambda k, X: k.matvec(X, TRUTH[:-1], 0.5),
    "rmatvec": lambda k, X: k.rmatvec(X, Y),
    "normal_matvec": lambda k, X: k.normal_matvec(X, S, TRUTH),
    "weighted_gram": lambda k, X: np.triu(k.weighted_gram(X, CENTRE, S)),
    "border": border,
    "table_gram": table_gram,
    "gram_diagonal": lambda k, X: k.gram_diagonal(X, CENTRE, S),
    "squared_norms": lambda k, X: (k.squared_norms(X), k.squared_norms(X, CENTRE, abs(TRUTH))),
    "presence": lambda k, X: k.presence(X, S) if X.is_sparse else 0.0,
    "mark_columns": mark_and_renumber,
    "renumber": mark_and_renumber,
    "sweep": sweep,
    "fit_small": fit_small,
}
OF_RESIDUALS = {
    "total_loss": lambda k, loss: k.total_loss(loss, S, R),
    "total_difference": lambda k, loss: k.total_difference(loss, S, R, Q),
    "evaluate": lambda k, loss: (*k.evaluate(loss, S, R, None), *k.evaluate(loss, S, R, Q)),
    "follow": lambda k, loss: k.follow(loss, S, LINE, 0.7),
    "reweigh": lambda k, loss: k.reweigh(loss, loss.scaled(1.3), S, LINE, 0.7),
    "smoothing_bias": lambda k, loss: k.smoothing_bias(loss, S, LINE, 0.7) if loss.convex else 0.0,
    "distribution": distribution,
}
CASES = [
    *(
        pytest.param(OF_ROWS[name], DESIGNS[kind](), id=f"{name}-{kind}")
        for name in OF_ROWS
        for kind in DESIGNS
    ),
    *(
        pytest.param(OF_RESIDUALS[name], loss, id=f"{name}-{loss}")
        for name in OF_RESIDUALS
        for loss in LOSSES
    ),
]


@pytest.mark.parametrize(("operation", "operand"), CASES)
def test_a_kernel_equals_its_definition(operation, operand):
    results = [operation(kernels, operand) for kernels in (compiled, reference)]
    results = [parts if isinstance(parts, tuple) else (parts,) for parts in results]
    for actual, expected in zip(*results, strict=True):
        assert_allclose(actual, expected, rtol=1e-9, atol=1e-10)


def test_every_operation_has_a_case():
    assert {*OF_ROWS, *OF_RESIDUALS} == set(dir(reference)) & set(compiled.__all__)


@pytest.mark.parametrize("kernels", [reference, compiled], ids=["numpy", "numba"])
@pytest.mark.parametrize("size", [1.0, 1e9])
def test_a_huge_outlying_row_costs_the_inliers_gram_matrix_no_digits(kernels, size):
    columns = np.vstack([R, Q, np.ones(N)])
    columns[0, np.abs(Y).argmax()] = size
    delta = float(np.median(np.abs(Y)))
    fit = kernels.fit_small(columns, Y, S, SmallOptions(delta, 0.0, 0.0, 0.0, 0.0, 0), np.zeros(3))
    expected = (columns * S * (np.abs(Y) <= delta)) @ columns.T
    assert_allclose(np.triu(fit.gram), np.triu(expected), rtol=1e-12)
