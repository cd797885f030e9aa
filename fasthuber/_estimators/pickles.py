"""Turn an estimator into what a pickle stores, and bring pickles of every format back.

A pickle holds no row of the data, no label that had no weight, and nothing for an empty column.
Read "What must keep working" in docs/architecture.md before changing what is stored.
"""

from typing import Any

import numpy as np

from .._data.encoding import Encoding
from .._data.names import real_names
from .._models.streams.levels import with_columns
from .._models.streams.memory import Memory
from .._models.streams.private import without_rows

FORMAT = 4
_WIDE = ("coef_", "_s_theta")  # These have an entry for every column, whether it is used or not.


def stored(attributes: dict[str, Any], encoding: Encoding | None) -> dict[str, Any]:
    """Return what to store of an estimator's attributes. `encoding` is None before a fit."""
    state = {**attributes, "format": FORMAT}
    if encoding and encoding.levels:
        state, encoding = _without_weightless_levels(state, encoding)
    if encoding and "_memory" in state:
        ridge = state["_memory"]["ridge"]
        memory = Memory.from_state(state["_memory"])
        memory = without_rows(memory, state["delta_"], ridge, encoding.factors)
        state["_memory"] = {**state["_memory"], **memory.to_state()}
    state["nonzeros"] = {}
    for name in _WIDE:
        is_vector = isinstance(state.get(name), np.ndarray) and state[name].ndim == 1
        if is_vector and 2 * np.count_nonzero(state[name]) < len(state[name]):
            places = np.flatnonzero(state[name]).astype(np.uint32)
            state["nonzeros"][name] = len(state[name]), places, state.pop(name)[places]
    return state


def _without_weightless_levels(
    state: dict[str, Any], encoding: Encoding
) -> tuple[dict[str, Any], Encoding]:
    """Leave out the levels that a dtype declared, or that only rows without weight had."""
    kept = np.ones(encoding.d, bool)
    for factor, (_, weights) in zip(encoding.factors, state["_levels"].values(), strict=True):
        kept[factor.start : factor.stop] = weights > 0
    if kept.all():
        return state, encoding
    fewer, old = encoding.only(kept), np.flatnonzero(kept)
    levels = {j: (fewer.levels[j], w[w > 0]) for j, (_, w) in state["_levels"].items()}
    state = {**state, "_levels": levels}
    if "_memory" in state:
        memory = Memory.from_state(state["_memory"])
        memory = with_columns(memory, old, np.arange(fewer.d), fewer.d, fewer.factors)
        state["_memory"] = {**state["_memory"], **memory.to_state()}
    if state.get("_s_theta") is not None:
        state["_s_theta"] = state["_s_theta"][np.append(old, -1)]
    return state, fewer


def restored(state: dict[str, Any]) -> dict[str, Any]:
    """Return an estimator's attributes, from a pickle of any format."""
    state = dict(state)
    version = state.pop("format")
    if version > FORMAT:
        raise ValueError(f"This pickle has format {version}: upgrade fasthuber")
    for name, (length, places, values) in state.pop("nonzeros", {}).items():
        state[name] = np.zeros(length, values.dtype)
        state[name][places] = values
    # Format 3 only added attributes, whose defaults in the classes serve older pickles.
    state = _from_format_1(state) if version == 1 else state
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
