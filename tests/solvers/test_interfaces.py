"""One test for each interface, which every kind must pass."""

import ast
import graphlib
from dataclasses import replace
from importlib.util import resolve_name
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal

import fasthuber
from fasthuber._data.blocks import Block, LocalBlocks, RowState
from fasthuber._data.layouts import coded_design, dense_design, renumbered, sparse_design
from fasthuber._data.pool import Pool
from fasthuber._data.problem import Problem
from fasthuber._kernels.compiled.rows import prox
from fasthuber._kernels.loss import Bisquare, Huber
from fasthuber._linalg.direct import Accuracy
from fasthuber._linalg.hessian import DiagonalHessian, FullHessian, WeightedRows
from fasthuber._linalg.penalty import Penalty
from fasthuber._linalg.subproblem import Subproblem
from fasthuber._models.solve import solve
from fasthuber._solvers.newton import JointNewton, Newton
from fasthuber._solvers.task import Guess, Task
from fasthuber._solvers.threshold import (
    FixedBisquare,
    FixedThreshold,
    JointRule,
    MedianRule,
    MScale,
    Smoothing,
)
from fasthuber._stochastic.saga import AveragedSgd, Saga
from fasthuber._stochastic.sdca import Sdca
from tests import judge, reference

rng = np.random.default_rng(0)
N = 700
NUMBERS, CODES = rng.normal(size=(N, 5)) + 1, rng.integers([1, 7], [4, 11], (N, 2))
A = np.zeros((N, 12))
A[:, [0, 4, 5, 6, 11]], A[np.arange(N)[:, None], CODES] = NUMBERS, 1.0
ONES, WEIGHTS = np.c_[A, np.ones(N)], rng.integers(0, 3, N) * 1.0
TRUTH = rng.normal(size=13)
Y = ONES @ TRUTH + rng.standard_t(3, N)
DESIGNS = {
    "rows": lambda: dense_design(A),
    "columns": lambda: dense_design(np.asfortranarray(A)),
    "csr": lambda: sparse_design(sp.csr_array(A), Pool()),
    "renumbered": lambda: renumbered(
        replace(sparse_design(sp.csr_array(np.kron(A, [0, 0, 0, 1])), Pool()), mapped=True),
        np.arange(3, 48, 4),
        Pool(),
    ),
    "coded": lambda: coded_design(NUMBERS, CODES.astype(np.int32), (range(1, 4), range(7, 11)), 12),
}
every_design = pytest.mark.parametrize("design", DESIGNS)


def problem_of(design="rows"):
    return Problem(LocalBlocks(Block(DESIGNS[design](), Y, None), Pool()), True)


@pytest.mark.parametrize("loss", [Huber(-1.0, 1.0), Huber(-0.2, 1.7), Bisquare(2.0)], ids=repr)
def test_loss(loss):
    def value(r):
        return loss.value(r)

    def derivative(r):
        return loss.derivative(r)

    grid, h = np.linspace(-3, 3, 6001), 1e-6
    values = np.array([value(r) for r in grid])
    for r, move, other in np.random.default_rng(1).uniform(-3, 3, (200, 3)).tolist():
        assert_allclose(derivative(r), (value(r + h) - value(r - h)) / 2 / h, atol=1e-8)
        second = (derivative(r + h) - derivative(r - h)) / 2 / h
        assert_allclose(loss.curvature(r), second, atol=1e-8)
        assert_allclose(loss.difference(r, move), value(r + move) - value(r), atol=1e-14)
        assert loss.fenchel_gap(r, derivative(r)) == 0
        assert 0 < loss.newton_weight(r, loss, other, derivative(move), 0.5) <= 1
        dual = derivative(other)
        assert loss.infeasibility(dual) == 0 <= loss.fenchel_gap(r, dual)
        if loss.convex:  # Fenchel and Young, with the conjugate from its definition
            gap = value(r) + (dual * grid - values).max() - dual * r
            assert_allclose(loss.fenchel_gap(r, dual), gap, atol=1e-6)
    assert loss.difference(1e17, 0.5) == 0.5 * derivative(1e17)


@pytest.mark.parametrize("positive", [False, True])
@pytest.mark.parametrize(("l2", "l1"), [(0.5, 0.0), (0.0, 0.7), (0.3, 0.4)])
def test_penalty(l2, l1, positive):
    penalty, grid = Penalty(l2, l1, positive), np.linspace(0 if positive else -9, 9, 180_001)
    values = l2 / 2 * grid**2 + l1 * np.abs(grid)
    for w, other, gradient in np.random.default_rng(2).normal(size=(20, 3, 1)):
        w, other = penalty.project(w), penalty.project(other)
        assert_allclose(penalty.value(w), np.interp(w[0], grid, values), atol=1e-8)
        change = penalty.value(other) - penalty.value(w)
        assert_allclose(penalty.difference(w, other - w), change, atol=1e-14)
        arriving = -penalty.difference(other, 1e-7 * (w - other)) / 1e-7
        assert_allclose(penalty.slope(other, other - w), arriving, atol=1e-5)
        best = grid[np.argmin((grid - gradient) ** 2 / 2 + 0.8 * values)]
        assert_allclose(prox(penalty.prox, gradient[0], 0.8), best, atol=1e-4)
        model = gradient * (grid - w) + (1 - l2) / 2 * (grid - w) ** 2 + values
        assert_allclose(
            penalty.gap(w, gradient, np.ones(1)), penalty.value(w) - model.min(), atol=1e-7
        )


@every_design
@pytest.mark.bounds
def test_design(design, compiled):
    X, rows = DESIGNS[design]().on(compiled), np.array([5, 699, 5, 0])
    centre = np.where(np.isin(range(12), [0, 5]), 0.7, 0.0)
    centred = ONES - np.append(centre, 0.0)
    gram = centred.T @ (WEIGHTS[:, None] * centred)
    assert_allclose(X.matvec(TRUTH[:-1], TRUTH[-1]), ONES @ TRUTH)
    assert_allclose(X.rmatvec(Y), ONES.T @ Y)
    assert_allclose(X.normal_matvec(WEIGHTS, TRUTH), ONES.T @ (WEIGHTS * (ONES @ TRUTH)))
    assert_allclose(np.triu(X.weighted_gram(centre, WEIGHTS)), np.triu(gram))
    assert_allclose(X.gram_diagonal(centre, WEIGHTS), np.c_[gram[-1], gram.diagonal()])
    assert_allclose(X.predict(TRUTH[:-1], TRUTH[-1], Pool()), ONES @ TRUTH)
    assert_array_equal(X.count(lambda x: x > 1, 0), (A > 1).sum(axis=0))
    assert_allclose(X.matmat(gram), ONES @ gram)
    X.add_rmatmat(ONES, product := np.ones_like(gram))
    assert_allclose(product, 1 + ONES.T @ ONES)
    assert_allclose(X.squared_norms(), (A**2).sum(axis=1))
    assert X.largest() == np.abs(A).max()
    assert_array_equal(X[30:400].toarray(), A[30:400])
    assert_array_equal(X.take(rows).toarray(), A[rows])
    for columns in [0, 5], [2, 4, 8]:
        assert_array_equal(X.columns(np.array(columns)).toarray(), A[:, columns])


@pytest.mark.parametrize("numbers", [0, 3, 4, 8, 13])
@pytest.mark.bounds
def test_gram_matrix_beside_any_number_of_numbers(numbers, compiled):
    values = np.random.default_rng(numbers).normal(size=(N, numbers))
    codes = (CODES - [1, 4]).astype(np.int32)
    X = coded_design(values, codes, (range(3), range(3, 7)), 7 + numbers).on(compiled)
    whole = np.c_[ONES[:, [1, 2, 3, 7, 8, 9, 10]], values, np.ones(N)]
    gram = whole.T @ (WEIGHTS[:, None] * whole)
    assert_allclose(np.triu(X.weighted_gram(np.zeros(X.d), WEIGHTS)), np.triu(gram))


@pytest.mark.parametrize("design", ["csr", "coded"])
@pytest.mark.parametrize("columns", [[], [0, 4, 5, 6, 11], [5, 7, 9, 10], [0, 4, 5, 6, 7, 8, 11]])
@pytest.mark.bounds
def test_border_of_a_factor(design, columns, compiled):
    centre = np.where(np.isin(range(12), [0, 5]), 0.7, 0.0)
    centred, places = ONES - np.append(centre, 0.0), [*columns, 12]
    whole = centred.T @ (WEIGHTS[:, None] * centred[:, places])
    gram, cross = (
        DESIGNS[design]()
        .on(compiled)
        .border(centre, WEIGHTS, np.array(columns, int), np.arange(1, 4))
    )
    assert_allclose(np.triu(gram), np.triu(whole[places]))
    assert_allclose(cross, whole[1:4])


@every_design
@pytest.mark.parametrize("kind", ["full", "diagonal", "matrix-free"])
def test_hessian(design, kind):
    problem, form = problem_of(design), FullHessian if kind == "full" else DiagonalHessian
    rows = WeightedRows(problem, RowState([SimpleNamespace(h=WEIGHTS)]))
    hessian, exact = rows.hessian(form, rows.sums(form)), ONES.T @ (WEIGHTS[:, None] * ONES) / N
    scatter = exact[:-1, :-1] - np.outer(exact[-1, :-1], exact[-1, :-1]) / exact[-1, -1]
    if kind == "diagonal":
        hessian, dropped = DiagonalHessian.like(hessian), scatter - np.diag(scatter.diagonal())
        exact[:-1, :-1], scatter = exact[:-1, :-1] - dropped, scatter - dropped
    assert_allclose(hessian.diagonal, scatter.diagonal())
    assert_allclose(hessian.matvec(TRUTH), exact @ TRUTH)
    assert_allclose((hessian + hessian).matvec(TRUTH), 2 * exact @ TRUTH)
    assert_allclose(hessian.products(ONES[:3].T)[1], ONES[:3] @ exact @ ONES[:3].T)
    few = np.array([0, 2, 3, 11])
    assert_allclose(hessian.restrict(few).scatter, scatter[np.ix_(few, few)], atol=1e-12)
    subproblem = Subproblem(
        problem, FullHessian.like(hessian) if kind == "diagonal" else hessian, Penalty(0.1)
    )
    move = subproblem.solve(np.zeros(13), TRUTH, 1.0, Accuracy(1e-20)).move
    assert_allclose(hessian.matvec(move) + 0.1 * np.append(move[:-1], 0), -TRUTH, atol=1e-8)


def bisquare_mean(r, delta):
    return np.mean(1 - (1 - np.minimum((r / delta) ** 2, 1)) ** 3)


@pytest.mark.parametrize(
    ("rule", "unmet"),
    [
        (FixedThreshold(0.7), lambda r, delta: delta - 0.7),
        (MedianRule(1.5), lambda r, delta: delta - 1.5 * judge.scale(r)),
        (JointRule(1.5), lambda r, delta: delta - 1.5 * np.clip(r, -delta, delta).std()),
        (MScale(0.4), lambda r, delta: bisquare_mean(r, delta) - 0.4),
        (FixedBisquare(4.0, 0.5), lambda r, delta: delta - 2),
        (Smoothing(0.3, 1e-10), lambda r, delta: delta * (delta > 1e-6)),
    ],
    ids=lambda value: type(value).__name__.replace("function", ""),
)
def test_scale_rule(rule, unmet, compiled):
    """The loop ends where the rule holds and the rule's loss is stationary."""
    found = solve(problem_of(), Task(rule, tol=1e-10), Guess(TRUTH))
    r, loss = ONES @ found.theta - Y, rule.loss(found.delta)
    assert found.converged and abs(unmet(r, found.delta)) < 1e-4
    psi = np.array([loss.derivative(value) for value in r])
    free = 13 * found.delta * (found.delta < 1e-6)  # at a kink, a row may take any slope
    assert np.abs(ONES.T @ psi).max() < 1e-3 * N * psi.std() + free


@pytest.fixture(scope="module")
def best():
    """The optimum that `test_solver` seeks, by plain gradient descent."""
    return fasthuber.gradient_descent(
        A, Y, delta=1.0, alpha=0.05, fit_intercept=True, step="line_search", epochs=3000
    )


@every_design
@pytest.mark.bounds
@pytest.mark.parametrize("method", [Newton, JointNewton, Sdca, Saga, AveragedSgd])
def test_solver(design, method, best, compiled):
    """Every step reports its own point's loss, and no bound is below the truth."""
    task = Task(FixedThreshold(1.0), Penalty(0.05))
    options = {"delta": 1.0, "alpha": 0.05}
    goal = task.goal(1.0)._replace(gap=1e-9, final=True)
    solver = method(problem_of(design), task)
    first = step = solver.start(TRUTH, goal, True)
    kept, bounds = first.point.theta.copy(), []
    for _ in range(12 if method in (Newton, JointNewton) else 60):
        step = solver.step(step, goal)
        solver.certify(step, goal)
        theta = step.point.theta
        value = reference.objective(A, Y, theta[:-1], theta[-1], **options)
        assert_allclose(step.objective.value(theta, step.point.totals.loss), value, rtol=1e-12)
        assert step.iterations >= 1 and step.bound >= value - best.objective - 1e-13
        bounds.append(step.bound)
    assert min(bounds) < (1e-2 if method is AveragedSgd else 1e-6)
    assert_array_equal(first.point.theta, kept)


LAYERS = [
    "_kernels",
    "_data",
    "_linalg",
    "_solvers",
    "_stochastic",
    "_models",
    "_inference",
    "_estimators",
    "compat",
]


def imports(path, package):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), package)
            yield from ([base] if node.module else (f"{base}.{a.name}" for a in node.names))
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_imports_point_down_with_no_circle():
    root, graph = Path(fasthuber.__file__).parent, {}
    for path in set(root.rglob("*.py")) - {root / "__init__.py"}:
        parts = path.relative_to(root.parent).with_suffix("").parts
        found = graph[".".join(parts).removesuffix(".__init__")] = set(
            imports(path, ".".join(parts[:-1]))
        )
        layers = {name.split(".")[1] for name in found if name.startswith("fasthuber.")}
        assert layers <= set(LAYERS[: LAYERS.index(parts[1]) + 1]), path
        assert parts[1:3] == ("_kernels", "compiled") or not any(
            name.startswith("numba") for name in found
        ), path
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) > len(graph)
