"""Warn users of a fit that can't be trusted, and show a fit's progress."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from sklearn.exceptions import ConvergenceWarning

from .._data import options
from .._data.inputs import Origin
from .._data.options import progress_bar
from .._data.problem import Problem
from .._data.table import column_label
from .._kernels.loss import Bisquare
from .._models.levels import count_parameters
from .._models.memory import Memory
from .._models.path import first_alpha
from .._models.stream import Update, was_stored_too_often
from .._solvers.loop import Fit, Record, Report
from .._solvers.task import Task

# With more sparse columns than this share of the rows, an unpenalised fit of clicks or text
# predicts worse than a constant.
_CROWDED = 0.25
_MOST_FREE_COLUMNS = 100  # An exact fit of so few columns is quick, and may be what the user wants.

ZERO_SCALE_WARNING = (
    "Over half of the rows fit exactly (counted by weight), so scale_ is 0 and the other rows "
    "have almost no say. Give delta, in the units of y, to let them count. A Huber fit is not a "
    "mean: it follows the majority"
)
_FAR_STREAM_WARNING = (
    "This stream is still far from its optimum: each chunk changes the predictions for its own "
    "rows a great deal. With over 1,024 columns, partial_fit needs many rows per column. Go on "
    "with more rows, raise alpha, or use fit, on a memory map if need be"
)
_DISCOUNT_WARNING = (
    "This stream's fit has moved far since its earlier rows, as it does when rows are sorted or "
    "their relation shifts. Those rows now count for less, so the result will differ from that of "
    "fit. Shuffle the rows, or for the exact fit from disk give fit a memory map, such as "
    "load_svmlight(..., memmap=folder) makes. To follow a shift on purpose, give decay"
)
_REOPENED_WARNING = (
    "This stream was pickled and reopened again and again while most of its levels had gained few "
    "rows. A pickle leaves out what would give such rows away, so the slopes may now be many "
    "standard errors from those of fit. Go on with the model in memory, and pickle only copies of "
    "it; or reopen it only after most levels have gained five rows"
)


def convergence_message(found: Fit, where: str = "") -> str:
    """Say how far a fit is from `tol`, and what may help."""
    task, objective = found.task, found.objective
    if found.excess <= task.tol:
        result = f"an excess of {found.excess:.2g}, but a threshold {found.delta_error:.2%} off"
    elif found.excess > 1.1 * task.tol:
        result = f"an excess of about {found.excess:.2g}, against a goal of {task.tol:g}"
    else:
        result = f"an excess that is a little higher than the goal of {task.tol:g}"
    if found.n_iter < task.max_iter:
        if isinstance(objective.loss, Bisquare):
            remedy = "tol"
        elif objective.loss.huber_threshold and objective.factor == 1:
            remedy = "alpha or tol, or give a larger delta"
        else:
            remedy = "alpha or tol"
        advice = (
            f"It had stopped making progress: raise {remedy}. If X "
            "holds fill values such as 1e30, or raw powers, rounding may be the cause: drop those "
            "rows, or centre the columns before taking powers"
        )
    elif task.solver in ("auto", "newton"):
        advice = "Raise max_iter, tol or alpha"
    else:
        advice = "Raise max_iter or tol, or use solver='auto'"
    work = f"{found.n_iter} iterations of {found.solver!r}"
    return f"The fit{where} stopped after {work} with {result}. {advice}"


def warn_unless_converged(found: Fit) -> None:
    if not found.converged:
        options.warn(convergence_message(found), ConvergenceWarning)


def check_determined(problem: Problem, task: Task) -> None:
    """Before a fit with no penalty, refuse or warn of too many parameters for its rows."""
    origin, rows, is_sparse = problem.origin, problem.count, problem.shape.is_sparse
    if task.penalty.shrinks or problem.d + 1 <= rows * (_CROWDED if is_sparse else 1):
        return
    p = count_parameters(problem)
    # Count X's columns: put back each reference level, and leave out the intercept.
    columns = p + len(problem.shape.factors) - bool(problem.fit_intercept or problem.shape.factors)
    widest = max(problem.shape.factors, key=len, default=range(0))
    advice = (
        "Use fewer columns, or a penalty: FastHuberRegressorCV chooses one, and "
        f"alpha={first_alpha(problem):.2g} is a first guess"
    )
    if widest:
        advice += f". X's {origin.encoding.label(widest.start)} has the most levels, {len(widest)}"
    counts = f"The fit has {p} parameters and only {rows} rows{origin.worst_gaps}"
    if columns >= rows and columns > _MOST_FREE_COLUMNS and task.penalty.smooth:
        raise ValueError(f"{counts}, so any targets can be fitted exactly. {advice}")
    if p > rows:
        options.warn(
            f"{counts}, so its coefficients are not unique, and it says nothing of other rows. "
            + advice
        )
    elif is_sparse and not widest and columns > max(_CROWDED * rows, _MOST_FREE_COLUMNS):
        options.warn(f"{counts}, so it overfits, and may predict worse than a constant. {advice}")


def warn_of_stream(earlier: Memory, update: Update, has_decay: bool) -> None:
    if update.memory.discounted and not (earlier.discounted or has_decay):
        options.warn(_DISCOUNT_WARNING)
    if was_stored_too_often(earlier):
        options.warn(_REOPENED_WARNING)
    if update.lost_scale:
        options.warn(ZERO_SCALE_WARNING)
    if update.far:
        options.warn(_FAR_STREAM_WARNING, ConvergenceWarning)


def warn_of_unseen(origin: Origin) -> None:
    findings = [
        f"{rows.sum()} in {column_label(origin.encoding.names, j)}, such as "
        + value.removeprefix("the level ")
        for j, (rows, value) in sorted(origin.unseen.items())
    ]
    options.warn(
        f"Some rows of X have levels or gaps that the fit did not see: {'; '.join(findings)}. "
        "They get their column's mean effect"
    )


@contextmanager
def fit_progress(verbose: Any, tol: float) -> Iterator[Report]:
    """Yield a function that shows each record of a fit on a bar, or None if not `verbose`."""
    with progress_bar(verbose) as bar:

        def report(record: Record) -> None:
            text = f"excess={record['excess']:.1e}, tol={tol:g}, delta={record['delta']:.4g}"
            bar.set_postfix_str(text, refresh=False)
            bar.update(max(int(record["epoch"]) - bar.n, 0))

        yield report if verbose else None
