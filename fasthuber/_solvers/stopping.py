"""Decide whether a fit is over: its threshold has settled, and its excess is within `tol`.

The gap is how far the objective is above its minimum. The excess is the gap divided by a unit.
Unless the scale rule sets it, that unit is half the mean of ψ², where ψ is the loss's derivative.
"""

from .scale.rule import FINEST_TOL
from .state import State
from .task import Task

# The root mean square of a rounding error is about this share of its bound.
_TYPICAL_ROUNDING = 0.25


def judged(task: Task, state: State) -> State:
    """Return the state with its excess and its verdict. Apply the scale rule first."""
    unit, hidden = _unit_and_hidden_gap(task, state)
    # No term of the objective is negative, so its value bounds the gap too.
    objective_value = state.value

    def excess(gap: float) -> float:
        """Divide by the optimum's unit, which is unknown but at least `(√unit − √gap)²`."""
        share = (max(min(gap, objective_value), 0.0) + hidden) / unit
        return float(share / (1 - min(share**0.5, 0.5)) ** 2 + state.bias)

    estimate, bound = excess(state.estimate), excess(state.bound)
    if not task.options.certified:
        bound = min(bound, estimate)
    settled = state.mismatch <= task.rtol
    converged = bool(settled and bound <= task.options.tol)
    return state._replace(
        unit=unit, estimated_excess=estimate, excess=bound, settled=settled, converged=converged
    )


def _unit_and_hidden_gap(task: Task, state: State) -> tuple[float, float]:
    """Return the unit of the excess, and the part of the gap that rounding may hide.

    The unit is kept above what rounding lets a solver resolve in an exact fit. Any further rounding
    comes from huge terms that cancel, and that is what may hide a part of the gap.
    """
    problem, point = task.problem, state.point
    residual_size = (2 * state.unit or point.squares) ** 0.5
    unavoidable = problem.unavoidable_rounding(point.theta, residual_size)
    residual_size = max(residual_size, unavoidable / max(task.options.tol, FINEST_TOL) ** 0.5)
    if not point.outlying:  # Only an exact fit needs the floor, which gross outliers can set.
        residual_size = problem.floored(residual_size, point.theta)
    hidden = (_TYPICAL_ROUNDING * (problem.rounding(point.theta) - unavoidable)) ** 2 / 2
    return max(residual_size**2 / 2, task.least_unit), hidden
