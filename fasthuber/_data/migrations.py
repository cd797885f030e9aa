"""Bring the state of an object that an earlier release pickled up to date.

Read "What must keep working" in docs/architecture.md before changing what is stored.
"""

from typing import Any

import numpy as np

from .table import real_names

FORMAT = 4


def migrated_estimator(state: dict[str, Any]) -> dict[str, Any]:
    state = dict(state)
    version = state.pop("format")
    if version > FORMAT:
        raise ValueError(f"This pickle has format {version}: upgrade fasthuber")
    # A fit sets some private attributes only where they apply, and the classes have their defaults.
    state = _from_format_1(state) if version == 1 else state
    if version < 3 and "alphas" in state:
        state.setdefault("verbose", False)
    if version < 4 and state.get("_names"):
        state["_names"] = real_names(state["_names"])
    if version < 4 and "_memory" in state:
        state["_memory"] = _memory_from_format_3(state["_memory"])
    return state


def _memory_from_format_3(memory: dict[str, Any]) -> dict[str, Any]:
    """Count the rows of a narrow stream's columns, which formats 1 to 3 did not."""
    past: dict[str, Any] = {**memory["past"], "border": None}
    mean, scatter = past["mean"], past["scatter"]
    memory = {**memory, "past": past, "discounted": False, "tie": None, "used": None, "ridge": 0.0}
    if scatter.ndim == 2 or not len(memory["seen"]):
        # The mean of a 0/1 column gives its count. Any other column is taken to be in all rows.
        variances = (scatter.diagonal() if scatter.ndim == 2 else scatter) / (past["total"] or 1.0)
        is_dummy = np.isclose(variances, mean * (1 - mean), atol=0)
        memory["seen"] = memory["rows"] * np.where(is_dummy, past["total"] * mean, 1.0)
    return memory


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


def migrated_summary(state: dict[str, Any]) -> dict[str, Any]:
    if "_centre" in state:  # Format 1 had a matrix over centred columns.
        centre, names = state.pop("_centre"), state.pop("_columns")
        state["_basis"] = np.eye(len(centre) + 1)
        state["_basis"][-1, :-1] = -centre
        names = None if names is None else list(names)
        state["_reading"] = {"width": len(centre), "names": names, "levels": {}, "drop": False}
    # Formats 1 and 2 could only drop or refuse rows with missing values, so they kept a flag.
    if state["_reading"] and "drop" in state["_reading"]:
        state["_reading"]["missing"] = "drop" if state["_reading"].pop("drop") else "raise"
    # They had no joint covariance. Before format 4, all coefficients had the same freedom.
    return {"_joint": {}, "df": np.full(len(state["params"]), state["_freedom"], float), **state}


def migrated_fits(state: dict[str, Any]) -> dict[str, Any]:
    """Before format 4, the errors of `Fits` went with the normal law."""
    return {"df": np.full(state["bse"].shape, np.inf), **state}
