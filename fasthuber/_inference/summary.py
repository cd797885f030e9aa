"""The table of estimates, errors, p-values and intervals."""

import html
from typing import Any

import numpy as np
from scipy import special

from .._data import options
from .._data.encoding import Encoding
from .._data.frames import column_names
from .._data.pool import Pool
from .._data.reader import Reader
from .._kernels.arrays import Array
from .covariance import Covariance

_TINY = 1e-300  # an error of 0 gives a huge ratio, and no warning


@options.public
class Summary:
    """What an estimator's `summary` returns. Print it for a table.

    The intercept comes first, if one was fitted and no effects are absorbed. Tests and intervals
    use the normal distribution, or with `G` groups Student's with `G − 1` degrees of freedom.

    Attributes
    ----------
    params : ndarray of shape (p,)
        The estimates.
    bse : ndarray of shape (p,)
        Their standard errors; NaN where the data can't determine one.
    pvalues : ndarray of shape (p,)
        Two-sided, against a true value of 0.
    """

    def __init__(
        self,
        theta: Array,
        found: Covariance,
        places: Array,
        names: list[str],
        unit: float,
        freedom: float,
        title: str,
        reading: dict[str, Any] | None,
    ) -> None:
        """`places` are those of the reported coefficients. `reading` says how to read new rows;
        it is None where effects were absorbed.
        """
        own = found.basis[places]
        variances = np.maximum(np.einsum("ij,ij->i", own @ found.matrix, own), 0.0)
        self.params: Array = theta[places]
        self.bse: Array = np.where(found.undetermined[places], np.nan, unit * np.sqrt(variances))
        self._ratios = self.params / np.maximum(self.bse, _TINY * (np.abs(self.params) + 1))
        self.pvalues: Array = 2 * special.stdtr(freedom, -np.abs(self._ratios))
        self._names, self._unit, self._freedom, self._title = names, unit, freedom, title
        self._reading, self._matrix = reading, found.matrix
        self._theta = theta if reading else None
        self._basis = found.basis if reading else None

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_centre" in state:  # format 1 had a matrix over centred columns
            centre, names = state.pop("_centre"), state.pop("_columns")
            state["_basis"] = np.eye(len(centre) + 1)
            state["_basis"][-1, :-1] = -centre
            names = None if names is None else list(names)
            state["_reading"] = {"width": len(centre), "names": names, "levels": {}, "drop": False}
        self.__dict__.update(state)

    def _around(self, middle: Array, errors: Array, level: float) -> Array:
        if options.number("level", level, high=1.0) == 1:
            raise ValueError("level must be below 1")
        half = -special.stdtrit(self._freedom, (1 - level) / 2) * errors
        return np.column_stack([middle - half, middle + half])

    def conf_int(self, *, level: float = 0.95) -> Array:
        """Confidence intervals of `params`, of shape (p, 2)."""
        return self._around(self.params, self.bse, level)

    def fitted_interval(self, X: Any, *, level: float = 0.95) -> Array:
        """Confidence intervals of `predict(X)`, of shape (m, 2). They don't cover new targets."""
        if self._reading is None or self._basis is None or self._theta is None:
            raise ValueError("Absorbed effects have no errors: call summary with absorb=[]")
        width, names, levels, drop = self._reading.values()
        given = column_names(X)
        if not (given is None or names is None or list(given) == names):
            raise ValueError("X's column names must be those of the fit, in the same order")
        rows = Reader(drop=drop).read(X, Encoding(width, names, levels), None, None, Pool())
        matrix, out = rows.checked(Pool()).X, np.empty((len(rows.data.y), 2))
        for part in matrix.chunks(len(self._matrix)) if len(out) else ():
            whitened = matrix[part].matmat(self._basis)
            out[part, 0] = matrix[part].matvec(self._theta[:-1], self._theta[-1])
            out[part, 1] = np.einsum("ij,ij->i", whitened @ self._matrix, whitened)
        fitted, variances = rows.spread(out).T
        return self._around(fitted, self._unit * np.sqrt(np.maximum(variances, 0.0)), level)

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
        width, table = max(map(len, names), default=0), self._table()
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
        classes = "tex2jax_ignore mathjax_ignore"  # or a notebook would typeset a name with $ signs
        return f'<table class="{classes}"><caption>{caption}</caption>{"".join(lines)}</table>'
