"""When a fit is over: its threshold has settled, and a duality gap is within `tol`."""

from .scale.rule import FINEST_TOL
from .state import State
from .task import Task

_TYPICAL_ROUNDING = 0.25  # This is the root mean square of a rounding error, over its bound.


def judged(task: Task, state: State) -> State:
    """The state with its gaps turned into an excess. The scale rule has filled in its part."""
    unit, hidden = _unit_and_hidden_gap(task, state)
    height = state.value  # No term of the objective is negative, so this bounds the gap too.

    def excess(gap: float) -> float:
        """The optimum's own unit is at least `(√unit − √gap)²`."""
        share = (max(min(gap, height), 0.0) + hidden) / unit
        return float(share / (1 - min(share**0.5, 0.5)) ** 2 + state.bias)

    estimate, bound = excess(state.estimate), excess(state.bound)
    if not task.options.certified:
        bound = min(bound, estimate)
    settled = state.mismatch <= task.rtol
    converged = settled and bound <= task.options.tol
    return state._replace(
        unit=unit, estimated_excess=estimate, excess=bound, settled=settled, converged=converged
    )


def _unit_and_hidden_gap(task: Task, state: State) -> tuple[float, float]:
    """The unit is kept above what rounding lets a solver resolve in an exact fit.

    Any further rounding comes from huge terms that cancel. The second result is the part of the
    objective which that may hide.
    """
    problem, point = task.problem, state.point
    size = (2 * state.unit or point.squares) ** 0.5
    unavoidable = problem.unavoidable_rounding(point.theta, size)
    size = max(size, unavoidable / max(task.options.tol, FINEST_TOL) ** 0.5)
    if not point.outlying:  # Only an exact fit needs the floor, which gross outliers can set.
        size = problem.floored(size, point.theta)
    hidden = (_TYPICAL_ROUNDING * (problem.rounding(point.theta) - unavoidable)) ** 2 / 2
    return max(size**2 / 2, task.least_unit), hidden
