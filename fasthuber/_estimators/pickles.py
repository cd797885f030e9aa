"""The format of pickled estimators. Read docs/architecture.md before changing what is stored."""

from typing import Any

FORMAT = 3


def migrated(state: dict[str, Any]) -> dict[str, Any]:
    """An estimator's attributes, from a pickle of any format so far."""
    state = dict(state)
    version = state.pop("format")
    if version > FORMAT:
        raise ValueError(f"This pickle has format {version}: upgrade fasthuber")
    # Format 3 only added attributes, whose defaults in the classes serve older pickles.
    return _from_format_1(state) if version == 1 else state


def _from_format_1(state: dict[str, Any]) -> dict[str, Any]:
    """Migrate format 1. It had no raw tables, and a stream kept a few targets but no rows."""
    if "n_jobs" in state:  # not compat.HuberRegressor
        state |= {"categorical_features": "from_dtype", "missing": "raise"}
        state |= {"n_dropped_": 0} if "coef_" in state else {}
    if "_memory" in state:
        memory = {name: value for name, value in state["_memory"].items() if name != "latest"}
        state["_memory"] = {**memory, "reserve": None, "lag": 0.0}
    return state
