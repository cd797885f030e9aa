"""Present a fit's estimates with their standard errors, p-values, intervals and Wald tests."""

import html
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from .._data import options
from .._data.encoding import Encoding, distinct
from .._data.inputs import check_names
from .._data.migrations import migrated_summary
from .._data.pool import Pool
from .._data.reader import Reader
from .._data.table import as_floats, as_table
from .._kernels.arrays import Array
from .covariance import Covariance

_LEAST_PRINTED_P = 1e-16  # No model is so nearly true that a smaller p-value means more.
_SINGULAR = 1e-10  # An eigenvalue below this share of the largest is 0 but for rounding.
# With each tested combination scaled to length 1, a singular value below this is 0 but for
# rounding.
_DEPENDENT = 1e-13


@options.public
@dataclass(frozen=True)
class WaldTest:
    """What `Summary.wald_test` returns.

    Attributes
    ----------
    statistic : float
        Wald's chi-square statistic.
    df : int
        The number of coefficients tested.
    pvalue : float
        From an F distribution that allows for the coefficients' degrees of freedom, and for the
        number of clusters.
    """

    statistic: float
    df: int
    pvalue: float


@options.public
class Summary:
    """What an estimator's `summary` returns. Print it for a table.

    The intercept comes first, if one was fitted and no effects are absorbed. Tests and intervals
    use Student's t, with each coefficient's own degrees of freedom. `maketables.ETable` takes a
    Summary as a model.

    Attributes
    ----------
    params : ndarray of shape (p,)
        The estimates; NaN for a column that is a combination of earlier ones.
    bse : ndarray of shape (p,)
        Their standard errors; NaN where the data can't determine one.
    tvalues : ndarray of shape (p,)
        `params / bse`.
    df : ndarray of shape (p,)
        Each coefficient's degrees of freedom; infinite where the normal law is used.
    pvalues : ndarray of shape (p,)
        Two-sided, against a true value of 0.
    names : list of str
        The coefficients' names.
    nobs : float
        The sample size.
    n_clusters : tuple of int
        The number of clusters in each column of `groups`.
    df_resid : float
        The least of `n_clusters` less 1, or infinity. No entry of `df` is larger.
    """

    def __init__(
        self, params: Array, df: Array, names: list[str], joint: dict[str, Any], title: str
    ) -> None:
        """`joint` is a plain dict, since it is pickled. It has the fields of a `Covariance`, and:

        - `vectors`, which give `params` in its basis, with NaN for those that have no error;
        - `unit`, that of the covariance's root, and `nobs` and `n_clusters`;
        - `terms`, the places of each factor's levels;
        - `target` and `absorbed`, the names of y and of the absorbed factors.
        """
        self.params: Array = params
        self._names, self._joint, self._title = names, joint, title
        self._freedom = min(joint["n_clusters"], default=np.inf) - 1
        self._matrix, self._unit = joint["matrix"], joint["unit"]
        variances = self._covariance().variances(joint["vectors"])
        self.bse: Array = self._unit * np.sqrt(np.where(variances > 0, variances, np.nan))
        self.df: Array = np.where(np.isnan(self.bse), np.nan, df)
        self.pvalues: Array = 2 * special.stdtr(self.df, -np.abs(self.tvalues))
        self._reading: dict[str, Any] | None = None
        self._theta: Array | None = None
        self._basis: Array | None = None
        _introduce_to_maketables()

    def _covariance(self) -> Covariance:
        joint = self._joint
        return Covariance(self._matrix, joint.get("expected"), joint.get("concentration"))

    def _df_of(self, vectors: Array, least_of_terms: Array | float) -> Array:
        """Bound the combinations' degrees of freedom by the covariance, or by their terms'."""
        df = np.maximum(self._covariance().least_df(vectors), least_of_terms)
        return np.minimum(df, self.df_resid)

    def _allow_fitted_intervals(self, reading: dict[str, Any], theta: Array, basis: Array) -> None:
        """Keep what `fitted_interval` needs.

        `reading` holds the arguments of the fit's `Encoding`, and under "missing" its rule for
        missing values: new rows are encoded by those. `theta` holds all coefficients, with the
        intercept last, and `basis` their rows of the covariance's `vectors`.
        """
        self._reading, self._theta, self._basis = reading, theta, basis

    def _stored(self, name: str) -> Any:
        """Return an entry of `joint`, which a Summary pickled before version 0.3.0 doesn't have."""
        if not self._joint:
            raise ValueError(
                "This Summary was stored before version 0.3.0, and lacks what this needs: call "
                "summary again"
            )
        return self._joint[name]

    @property
    def tvalues(self) -> Array:
        return self.params / self.bse

    @property
    def names(self) -> list[str]:
        return list(self._names)

    @property
    def nobs(self) -> float:
        return self._stored("nobs")

    @property
    def n_clusters(self) -> tuple[int, ...]:
        return self._stored("n_clusters")

    @property
    def df_resid(self) -> float:
        return self._freedom

    def cov_params(self) -> Array:
        """Return the covariance matrix of `params`, with NaN for those without a standard error."""
        vectors = self._stored("vectors")
        vectors = self._unit * vectors / np.sqrt(self._covariance().bias(vectors))[:, None]
        matrix = vectors @ self._matrix @ vectors.T
        return (matrix + matrix.T) / 2

    def contrast(self, weights: Any) -> "Summary":
        """Estimate linear combinations of the coefficients, with their standard errors and tests.

        Parameters
        ----------
        weights : dict, or array-like of shape (p,) or (k, p)
            A weight for each of some names; or a row of weights for each combination.
        """
        vectors = self._stored("vectors")
        contrasts = as_contrasts(weights, self._names)
        used = np.flatnonzero(contrasts.any(axis=0))
        self._require_errors(used)
        joint = {**self._joint, "vectors": contrasts[:, used] @ vectors[used], "terms": {}}
        names = distinct([contrast_name(row, self._names) for row in contrasts])
        df = self._df_of(joint["vectors"], np.where(contrasts != 0, self.df, np.inf).min(axis=1))
        return Summary(contrasts[:, used] @ self.params[used], df, names, joint, self._title)

    def wald_test(self, terms: Any = None) -> WaldTest:
        """Test that several coefficients are all 0.

        Parameters
        ----------
        terms : list of str, optional
            Their names. A categorical column's name stands for its reported levels. The default is
            all but the intercept.
        """
        if isinstance(terms, Mapping):
            raise TypeError("wald_test takes a list of names: give weights to contrast")
        vectors, levels_of = self._stored("vectors"), self._stored("terms")
        if terms is None:
            # The key None, where present, lists all coefficients but the intercept.
            places = levels_of.get(None, range(len(self._names)))
        else:
            places = [
                k
                for name in ([terms] if isinstance(terms, str) else terms)
                for k in places_of(name, self._names, levels_of)
            ]
        chosen = np.unique(np.array(places, np.intp))
        self._require_errors(chosen)
        estimates = self.params[chosen] / self._unit
        statistic = _wald_statistic(estimates, vectors[chosen], self._covariance(), self.df_resid)
        pvalue = _wald_pvalue(statistic, self.df[chosen], self.df_resid)
        return WaldTest(statistic, len(chosen), pvalue)

    def _require_errors(self, places: Array) -> None:
        lacking = places[np.isnan(self.bse[places])]
        if len(lacking):
            k = lacking[0]
            raise ValueError(f"{self._names[k]!r} has no standard error, so it can't be tested")

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(migrated_summary(state))
        _introduce_to_maketables()

    def conf_int(self, *, level: float = 0.95) -> Array:
        """Confidence intervals of `params`, of shape (p, 2)."""
        return intervals(self.params, self.bse, self.df, level)

    def fitted_interval(self, X: Any, *, level: float = 0.95) -> Array:
        """Confidence intervals of `predict(X)`, of shape (m, 2). They don't cover new targets."""
        if self._reading is None or self._basis is None or self._theta is None:
            raise ValueError(
                "fitted_interval needs all of a fit's coefficients, which a contrast and absorbed "
                "effects lack: call summary with absorb=[]"
            )
        table = as_table(X)
        reading = dict(self._reading)
        reader = Reader(missing=reading.pop("missing"))
        check_names("the model", reading["names"], table.names)
        used = reading.pop("used", None)
        data, origin = reader.read(table, Encoding(**reading), None, None, Pool())
        origin.check(data.X, Pool())
        fitted, variances, df = np.empty((3, len(data.y)))
        if len(data.y):
            matrix = data.X if used is None else data.X.columns(used)
            fitted = matrix.predict(self._theta[:-1], self._theta[-1], Pool())
            least_df = np.fmin.reduce(self.df, initial=np.inf)
            for part in matrix.chunks(len(self._matrix)):
                whitened = matrix[part].matmat(self._basis)
                variances[part] = self._covariance().variances(whitened)
                df[part] = self._df_of(whitened, least_df)
        errors = self._unit * np.sqrt(np.maximum(variances, 0.0))
        return origin.spread(intervals(fitted, errors, df, level))

    def _table(self) -> dict[str, Array]:
        low, high = self.conf_int().T
        # Programs select this column by name, so that depends on the clusters alone.
        ratio = {"z" if self.df_resid == np.inf else "t": self.tvalues}
        first = {"coef": self.params, "std_err": self.bse}
        return {**first, **ratio, "p_value": self.pvalues, "lower_95": low, "upper_95": high}

    def _cells(self) -> dict[str, list[str]]:
        """Return the columns to print, with `df` where any coefficient has Student's law."""
        table = self._table()
        if np.isfinite(self.df).any():
            table = {head.replace("z", "t"): values for head, values in table.items()}
            table["df"] = self.df.round(1)
        cells = {head: [f"{value:.4g}" for value in values] for head, values in table.items()}
        for k in np.flatnonzero(self.pvalues < _LEAST_PRINTED_P):
            cells["p_value"][k] = f"<{_LEAST_PRINTED_P:g}"
        return cells

    def to_frame(self) -> Any:
        """The table as a pandas frame, indexed by the coefficients' names."""
        import pandas

        return pandas.DataFrame(self._table(), index=self._names)

    def __str__(self) -> str:
        names = [name if name.isprintable() else repr(name) for name in self._names]
        width = max(map(len, names), default=0)
        table = self._cells()
        lines = [self._title, " " * width + "".join(f"{head:>12}" for head in table)]
        for k, name in enumerate(names):
            lines.append(name.ljust(width) + "".join(f"{v[k]:>12}" for v in table.values()))
        return "\n".join(lines)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        table = self._cells()
        lines = ["<tr><th></th>" + "".join(f"<th>{head}</th>" for head in table) + "</tr>"]
        for k, name in enumerate(self._names):
            cells = "".join(f"<td>{html.escape(values[k])}</td>" for values in table.values())
            lines.append(f"<tr><th>{html.escape(name)}</th>{cells}</tr>")
        caption = html.escape(self._title).replace("\n", "<br>")
        # Without these classes, a notebook would typeset a name with $ signs as mathematics.
        classes = "tex2jax_ignore mathjax_ignore"
        return f'<table class="{classes}"><caption>{caption}</caption>{"".join(lines)}</table>'

    # These make a Summary a model to `maketables.ETable`.

    @property
    def __maketables_coef_table__(self) -> Any:
        heads = ["b", "se", "t", "p", "ci95l", "ci95u"]
        return self.to_frame().set_axis(heads, axis=1).rename_axis("Coefficient")

    @property
    def __maketables_depvar__(self) -> str:
        return self._joint.get("target", "y")

    @property
    def __maketables_fixef_string__(self) -> str | None:
        return "+".join(self._joint.get("absorbed", [])) or None

    @property
    def __maketables_default_stat_keys__(self) -> list[str]:
        return ["N"]

    def __maketables_stat__(self, key: str) -> Any:
        clusters = min(self.n_clusters, default=None)
        return {"N": round(self.nobs), "n_clusters": clusters}.get(key)


def _introduce_to_maketables() -> None:
    """Have maketables, if it is loaded, look for its plug-in attributes first.

    Otherwise it takes any object with `params`, `bse` and `pvalues` for one of statsmodels'.
    """
    module = sys.modules.get("maketables.extractors")
    registry = getattr(module, "_EXTRACTOR_REGISTRY", None)
    if module and registry and not isinstance(registry[0], module.PluginExtractor):
        registry.insert(0, module.PluginExtractor())


def intervals(middle: Array, errors: Array, df: Array, level: float) -> Array:
    """Return two-sided confidence intervals about `middle`, with their ends along a last axis."""
    if options.number("level", level, high=1.0) == 1:
        raise ValueError("level must be below 1")
    half = -special.stdtrit(df, (1 - level) / 2) * errors
    return np.stack([middle - half, middle + half], axis=-1)


def _wald_statistic(
    estimates: Array, vectors: Array, covariance: Covariance, most_rank: float
) -> float:
    """Return Wald's statistic. The estimates' covariance is never formed, to keep its digits."""
    count = len(estimates)
    if not count:
        raise ValueError("wald_test needs at least one coefficient to test")
    # Two decompositions diagonalise the covariance: one of `vectors`, and one of the whitened
    # covariance in their span.
    norms = np.linalg.norm(vectors, axis=1)
    left, singular_values, axes = np.linalg.svd(vectors / norms[:, None], full_matrices=False)
    variances, directions = np.linalg.eigh(axes @ covariance.matrix @ axes.T)
    variances = variances / covariance.bias(directions.T @ axes)
    rank = min(
        (singular_values > _DEPENDENT).sum(),
        (variances > _SINGULAR * np.fmax.reduce(variances)).sum(),
        most_rank,
    )
    if rank < count:
        raise ValueError(
            f"{count} terms can't be tested together, since their covariance has rank {rank:g}: "
            "test fewer, or use more clusters"
        )
    uncorrelated = ((estimates / norms) @ left / singular_values) @ directions
    return float(np.sum(uncorrelated**2 / variances))


def _wald_pvalue(statistic: float, df: Array, cluster_df: float) -> float:
    """Refer the statistic to the F law that has the mean of the terms' squared t statistics (Fai
    and Cornelius, 1996). With clusters it is Hotelling's T², as their covariance is estimated too.
    """
    count = len(df)
    if df.min() == np.inf:
        return float(special.chdtrc(count, statistic))
    denominator = 2 + 1 / np.mean(1 / (df - 2)) if df.min() > 2 else df.min()
    statistic *= 1 - (count - 1) / cluster_df
    return float(special.fdtrc(count, min(denominator, cluster_df - count + 1), statistic / count))


def places_of(name: Any, names: list[str], levels_of: Mapping[Any, Sequence[int]]) -> Sequence[int]:
    """Return the positions in `names` of a coefficient, or of a categorical column's levels.

    `levels_of` holds the positions of each categorical column's levels.
    """
    if str(name) in names:
        return [names.index(str(name))]
    if str(name) not in levels_of:
        raise ValueError(
            f"{name!r} is not among the reported coefficients: see the summary's names"
        )
    return levels_of[str(name)]


def as_contrasts(weights: Any, names: list[str]) -> Array:
    """Check the user's `weights`, and return a matrix with a row for each combination."""
    if hasattr(weights, "items") and np.ndim(weights) < 2:
        contrasts = np.zeros((1, len(names)))
        for name, weight in weights.items():
            contrasts[0, places_of(name, names, {})] = weight
    elif isinstance(weights, list | tuple) and any(isinstance(row, Mapping) for row in weights):
        raise TypeError("contrast takes one dict: for several combinations, give a 2-D array")
    else:
        contrasts = np.atleast_2d(as_floats(weights, "weights")).astype(np.float64)
    if contrasts.shape[1:] != (len(names),):
        raise ValueError(
            f"weights must have shape ({len(names)},) or (k, {len(names)}), got {np.shape(weights)}"
        )
    if not (np.isfinite(contrasts).all() and contrasts.any(axis=1).all()):
        raise ValueError("Each contrast needs finite weights, of which at least one is not 0")
    return contrasts


def contrast_name(row: Array, names: list[str]) -> str:
    """Name the combination that has this row of weights, such as "2*a - b"."""
    text = ""
    for k in np.flatnonzero(row):
        factor = "" if abs(row[k]) == 1 else f"{abs(row[k]):g}*"
        text += f" {'-' if row[k] < 0 else '+'} {factor}{names[k]}"
    # The text begins with " + " or " - ", of which only a minus sign is kept.
    return text[3:] if text[1] == "+" else "-" + text[3:]
