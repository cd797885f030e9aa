"""Turn an estimator into what a pickle stores, and back.

A pickle holds no row of the data, no label that had no weight, and nothing for an empty column.
"""

from typing import Any

import numpy as np

from .._data.encoding import Encoding
from .._data.migrations import FORMAT, migrated_estimator
from .._models.memory import Memory, with_columns
from .._models.stream import without_rows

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
    state = migrated_estimator(state)
    for name, (length, places, values) in state.pop("nonzeros", {}).items():
        state[name] = np.zeros(length, values.dtype)
        state[name][places] = values
    return state
