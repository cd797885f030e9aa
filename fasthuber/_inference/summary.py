"""Present a fit's estimates with their standard errors, p-values, intervals and Wald tests."""

import html
from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy import special

from .._data import options
from .._data.encoding import Encoding, distinct
from .._data.names import check_names
from .._data.pool import Pool
from .._data.reader import Reader
from .._data.table import as_table
from .._kernels.arrays import Array
from .wald import WaldTest, as_contrasts, contrast_name, places_of, wald_test


@options.public
class Summary:
    """What an estimator's `summary` returns. Print it for a table.

    The intercept comes first, if one was fitted and no effects are absorbed. Tests and intervals
    use the normal distribution, or with `G` groups Student's with `G − 1` degrees of freedom.

    Attributes
    ----------
    params : ndarray of shape (p,)
        The estimates; NaN for a column that is a combination of earlier ones.
    bse : ndarray of shape (p,)
        Their standard errors; NaN where the data can't determine one.
    pvalues : ndarray of shape (p,)
        Two-sided, against a true value of 0.
    names : list of str
        The coefficients' names.
    nobs : float
        The sample size.
    n_clusters : tuple of int
        The number of clusters in each column of `groups`.
    df_resid : float
        The degrees of freedom of tests and intervals; infinite without `groups`.
    """

    def __init__(
        self, params: Array, names: list[str], joint: dict[str, Any], freedom: float, title: str
    ) -> None:
        """The covariance of `params` is `unit² · vectors @ matrix @ vectors.T`, whose parts `joint`
        holds. A row of NaN in `vectors` marks a coefficient that has no standard error. `freedom`
        is the degrees of freedom.
        """
        self.params: Array = params
        self._names = names
        self._joint = joint
        self._freedom = freedom
        self._title = title
        self._matrix, self._unit = joint["matrix"], joint["unit"]
        variances = np.einsum("ij,ij->i", joint["vectors"] @ self._matrix, joint["vectors"])
        self.bse: Array = self._unit * np.sqrt(np.where(variances > 0, variances, np.nan))
        self._ratios = self.params / self.bse
        self.pvalues: Array = 2 * special.stdtr(freedom, -np.abs(self._ratios))
        self._reading: dict[str, Any] | None = None
        self._theta: Array | None = None
        self._basis: Array | None = None

    def _allow_fitted_intervals(self, reading: dict[str, Any], theta: Array, basis: Array) -> None:
        """Keep what `fitted_interval` needs.

        `reading` holds the arguments of the fit's `Encoding`, and under "missing" its rule for
        missing values: new rows are encoded by those. `theta` holds all coefficients, with the
        intercept last, and `basis` their rows of the covariance's `vectors`.
        """
        self._reading, self._theta, self._basis = reading, theta, basis

    def _stored(self, name: str) -> Any:
        """Return an entry of `joint`, which a Summary pickled before version 0.3.0 doesn't have."""
        if not hasattr(self, "_joint"):
            raise ValueError(
                "This Summary was stored before version 0.3.0, which lacked that: call summary "
                "again"
            )
        return self._joint[name]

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
        vectors = self._unit * self._stored("vectors")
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
        return Summary(
            contrasts[:, used] @ self.params[used], names, joint, self._freedom, self._title
        )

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
        vectors, groups = self._stored("vectors"), self._stored("terms")
        if terms is None:
            # The key None, where present, lists all coefficients but the intercept.
            places = groups.get(None, range(len(self._names)))
        else:
            places = [
                k
                for name in ([terms] if isinstance(terms, str) else terms)
                for k in places_of(name, self._names, groups)
            ]
        chosen = np.unique(np.array(places, np.intp))
        self._require_errors(chosen)
        return wald_test(
            self.params[chosen] / self._unit, vectors[chosen], self._matrix, self._freedom
        )

    def _require_errors(self, places: Array) -> None:
        lacking = places[np.isnan(self.bse[places])]
        if len(lacking):
            k = lacking[0]
            raise ValueError(f"{self._names[k]!r} has no standard error, so it can't be tested")

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore a pickle, and convert what the older formats 1 and 2 stored."""
        if "_centre" in state:  # Format 1 had a matrix over centred columns.
            centre, names = state.pop("_centre"), state.pop("_columns")
            state["_basis"] = np.eye(len(centre) + 1)
            state["_basis"][-1, :-1] = -centre
            names = None if names is None else list(names)
            state["_reading"] = {"width": len(centre), "names": names, "levels": {}, "drop": False}
        # Formats 1 and 2 could only drop or refuse rows with missing values, so they kept a flag.
        if state["_reading"] and "drop" in state["_reading"]:
            state["_reading"]["missing"] = "drop" if state["_reading"].pop("drop") else "raise"
        self.__dict__.update(state)

    def _intervals(self, middle: Array, errors: Array, level: float) -> Array:
        """Return two-sided confidence intervals about `middle`, given its standard `errors`."""
        if options.number("level", level, high=1.0) == 1:
            raise ValueError("level must be below 1")
        half = -special.stdtrit(self._freedom, (1 - level) / 2) * errors
        return np.column_stack([middle - half, middle + half])

    def conf_int(self, *, level: float = 0.95) -> Array:
        """Confidence intervals of `params`, of shape (p, 2)."""
        return self._intervals(self.params, self.bse, level)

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
        rows = reader.read(table, Encoding(**reading), None, None, Pool())
        matrix = rows.checked(Pool()).X
        if used is not None and len(rows.data.y):
            matrix = matrix.columns(used)
        out = np.empty((len(rows.data.y), 2))  # each row's fitted value, and its variance / unit²
        for part in matrix.chunks(len(self._matrix)) if len(out) else ():
            whitened = matrix[part].matmat(self._basis)
            out[part, 0] = matrix[part].predict(self._theta[:-1], self._theta[-1], Pool())
            out[part, 1] = np.einsum("ij,ij->i", whitened @ self._matrix, whitened)
        fitted, variances = rows.spread(out).T
        return self._intervals(fitted, self._unit * np.sqrt(np.maximum(variances, 0.0)), level)

    def _table(self) -> dict[str, Array]:
        low, high = self.conf_int().T
        ratio = {"z" if self._freedom == np.inf else "t": self._ratios}
        first = {"coef": self.params, "std_err": self.bse}
        return {**first, **ratio, "p_value": self.pvalues, "lower_95": low, "upper_95": high}

    def to_frame(self) -> Any:
        """The table as a pandas frame, indexed by the coefficients' names."""
        import pandas

        return pandas.DataFrame(self._table(), index=self._names)

    def __str__(self) -> str:
        names = [name if name.isprintable() else repr(name) for name in self._names]
        width = max(map(len, names), default=0)
        table = self._table()
        lines = [self._title, " " * width + "".join(f"{head:>12}" for head in table)]
        for k, name in enumerate(names):
            lines.append(name.ljust(width) + "".join(f"{v[k]:12.4g}" for v in table.values()))
        return "\n".join(lines)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        table = self._table()
        lines = ["<tr><th></th>" + "".join(f"<th>{head}</th>" for head in table) + "</tr>"]
        for k, name in enumerate(self._names):
            cells = "".join(f"<td>{values[k]:.4g}</td>" for values in table.values())
            lines.append(f"<tr><th>{html.escape(name)}</th>{cells}</tr>")
        caption = html.escape(self._title).replace("\n", "<br>")
        # Without these classes, a notebook would typeset a name with $ signs as mathematics.
        classes = "tex2jax_ignore mathjax_ignore"
        return f'<table class="{classes}"><caption>{caption}</caption>{"".join(lines)}</table>'
