"""Bring an estimator that an earlier version pickled up to the current format.

Read "What must keep working" in docs/architecture.md before changing what is stored.
"""

from typing import Any

FORMAT = 4


def migrated(state: dict[str, Any]) -> dict[str, Any]:
    """Return an estimator's attributes in the current format, from a pickle of any format."""
    state = dict(state)
    version = state.pop("format")
    if version > FORMAT:
        raise ValueError(f"This pickle has format {version}: upgrade fasthuber")
    # Format 3 only added attributes, whose defaults in the classes serve older pickles.
    state = _from_format_1(state) if version == 1 else state
    if version < 4 and "_memory" in state:
        state["_memory"] = {**state["_memory"], "used": None}
    return state


def _from_format_1(state: dict[str, Any]) -> dict[str, Any]:
    """Add what format 1 lacked: the options for categories and missing values, and the rows that
    `partial_fit` keeps. Format 1 kept a few targets instead, which are dropped.
    """
    if "n_jobs" in state:  # Only `compat.HuberRegressor` lacks it, and it takes neither option.
        state |= {"categorical_features": "from_dtype", "missing": "raise"}
        if "coef_" in state:
            state["n_dropped_"] = 0
    if "_memory" in state:
        memory = {name: value for name, value in state["_memory"].items() if name != "latest"}
        state["_memory"] = {**memory, "reserve": None, "lag": 0.0}
    return state


def migrated_path(state: dict[str, Any]) -> dict[str, Any]:
    """Before format 4 a `Path` stored the coefficients of all columns, and in format 1 no names."""
    if "coefs" not in state:
        return state
    coefs = state["coefs"]
    return {
        **state,
        "_coefs": coefs,
        "_columns": state.get("_columns") or (coefs.shape[1], None, {}),
    }
