"""Which solver suits the data and the options."""

from typing import Any

from .._data.blocks import Blocks, LocalBlocks
from .._kernels.jit import Array
from .newton import Newton
from .penalty import Penalty
from .problem import Problem
from .saga import Saga, Sgd
from .sdca import Sdca
from .solver import Settings, Solver

SOLVERS = ("auto", "sgd", "saga", "sdca", "newton")


def wants_gram(blocks: Blocks, penalty: Penalty) -> bool:
    """Whether a d × d matrix costs less than the products with X that it saves."""
    d, stored = blocks.d, blocks.stored
    if d > 2048 or (d > 512 and 4 * d * d > stored):
        return False
    products = 100 if penalty.l2 and penalty.smooth else 1000  # no L2 gap: a longer proof
    per_row = stored / blocks.n
    building = per_row / 2 if blocks.sparse else per_row / 16
    return d <= 128 or building + d**3 / (8 * max(stored, 1e5)) <= products


def solver_name(settings: Settings, penalty: Penalty, blocks: Blocks) -> str:
    """The solver to start with. Raises where the one that was named can't serve."""
    name, local = settings.solver, isinstance(blocks, LocalBlocks)
    by_rows = settings.batch_size != 1 or settings.sampling != "auto"
    if not local and (by_rows or name not in ("auto", "newton")):
        raise ValueError(
            "Dask input is fitted in full passes: use solver='newton' or 'auto', and leave "
            "sampling and batch_size unset"
        )
    if name == "newton" and by_rows:
        raise ValueError("solver='newton' draws no rows: for sampling or batch_size, use 'saga'")
    if name in ("sgd", "sdca") and not penalty.smooth:
        raise ValueError(f"solver={name!r} serves neither l1_ratio nor positive: use 'saga'")
    if name == "sdca" and not penalty.l2:
        raise ValueError("solver='sdca' needs alpha > 0: use 'saga' or 'newton'")
    if name == "sdca" and settings.batch_size != 1:
        raise ValueError("solver='sdca' takes one row a step: for batch_size, use 'saga'")
    if name != "auto":
        return name
    if by_rows:
        return "saga"
    in_memory = isinstance(blocks, LocalBlocks) and not blocks.data.X.mapped
    dual = in_memory and blocks.sparse and penalty.l2 and penalty.smooth
    return "sdca" if dual and not wants_gram(blocks, penalty) else "newton"


def make_solver(
    name: str, problem: Problem, theta: Array, delta: float, penalty: Penalty, settings: Settings
) -> Solver:
    full = wants_gram(problem.blocks, penalty)
    if name == "newton":
        return Newton(problem, theta, delta, full)
    sweeps = settings.solver == "auto" and name == "sdca"
    if settings.sampling == "auto" and not sweeps:
        settings = settings._replace(sampling="importance")
    kind: Any = {"saga": Saga, "sdca": Sdca, "sgd": Sgd}[name]
    return kind(problem, theta, settings, full)
