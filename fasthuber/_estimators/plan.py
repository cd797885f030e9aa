"""An estimator's options, checked, and what users are told about a fit's outcome."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from sklearn.exceptions import ConvergenceWarning

from .._data import options
from .._data.inputs import LARGEST
from .._data.sampling import check_sampling
from .._solvers.choice import SOLVERS
from .._solvers.fit import Outcome, Record
from .._solvers.penalty import Penalty
from .._solvers.solver import Settings
from .._solvers.threshold import MedianThreshold, Threshold

AT_FLOOR = (
    "Over half of the rows fit exactly (counted by weight), so scale_ is 0 and the other rows "
    "have almost no say. Give delta, in the units of y, to let them count. A Huber fit is not a "
    "mean: it follows the majority"
)


class Plan(NamedTuple):
    delta: float | None
    epsilon: float
    alpha: float
    l1_ratio: float
    positive: bool
    fit_intercept: bool
    settings: Settings

    @classmethod
    def of(cls, given: dict[str, Any]) -> "Plan":
        """From the arguments of an estimator or a function, by name."""
        settings = Settings(
            options.choice("solver", given["solver"], SOLVERS),
            check_sampling(given.get("sampling", "auto"), "auto"),
            options.count("batch_size", given.get("batch_size", 1)),
            options.number("tol", given["tol"]),
            options.count("max_iter", given["max_iter"]),
            options.seed(given["random_state"]),
        )
        delta = given["delta"]
        return cls(
            None if delta is None else options.number("delta", delta, low=1e-100, high=LARGEST),
            options.number("epsilon", given["epsilon"], high=1e15),
            options.number("alpha", given.get("alpha", 0.0), zero=True, high=LARGEST**2.5),
            options.number("l1_ratio", given["l1_ratio"], zero=True, high=1.0),
            options.flag("positive", given["positive"]),
            options.flag("fit_intercept", given["fit_intercept"]),
            settings,
        )

    def threshold(self, guess: float = 0.0) -> Threshold:
        return Threshold(self.delta) if self.delta else MedianThreshold(self.epsilon, guess)

    def penalty(self, alpha: float) -> Penalty:
        return Penalty.of(alpha, self.l1_ratio, self.positive)


def warn_unless_converged(outcome: Outcome, settings: Settings, where: str = "") -> None:
    if outcome.converged:
        return
    state = f"an excess of about {outcome.excess:.2g}, against a goal of {settings.tol:g}"
    if outcome.excess <= settings.tol:
        state = f"an excess of {outcome.excess:.2g}, but a threshold {outcome.mismatch:.2%} off"
    if outcome.n_iter < settings.max_iter:
        advice = "It had stopped making progress: raise alpha or tol, or give a larger delta"
    elif outcome.solver == "newton" or settings.solver == "auto":
        advice = "Raise max_iter, tol or alpha"
    else:
        advice = "Raise max_iter or tol, or use solver='auto'"
    options.warn(
        f"The fit{where} stopped after {outcome.n_iter} iterations of {outcome.solver!r} "
        f"with {state}. {advice}",
        ConvergenceWarning,
    )


@contextmanager
def progress_bar(verbose: Any, tol: float) -> Iterator[Callable[[Record], None] | None]:
    if not (verbose if isinstance(verbose, bool) else options.count("verbose", verbose, 0)):
        yield None
        return
    from tqdm.auto import tqdm

    with tqdm(desc="fasthuber") as bar:

        def report(record: Record) -> None:
            text = f"excess={record['excess']:.1e}, tol={tol:g}, delta={record['delta']:.4g}"
            bar.set_postfix_str(text, refresh=False)
            bar.update(int(record["epoch"]) - bar.n)

        yield report
