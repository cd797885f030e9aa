"""Check that X's columns are named as in the fit, with the messages that scikit-learn expects."""

from collections.abc import Sequence
from typing import Any

from . import options
from .labels import built_in

_LISTED = 5  # A message lists at most this many names.


def real_names(names: list[Any]) -> list[Any] | None:
    """Return None for pandas' default labels 0, 1, 2 and so on, which count as no names."""
    return None if names == list(range(len(names))) else names


def _listed(title: str, names: set[str]) -> str:
    if not names:
        return ""
    lines = [title, *(f"- {name}" for name in sorted(names)[:_LISTED])]
    if len(names) > _LISTED:
        lines.append("- ...")
    return "\n".join(lines) + "\n"


def check_names(model: str, fitted: Sequence[Any] | None, given: Sequence[Any] | None) -> None:
    """Compare the `given` names with the `fitted` ones. `model` names the fit in messages.

    Names of any type are compared as text, since a Parquet file turns a year into that.
    """
    if fitted == given:
        return
    if not given:
        options.warn(
            f"X does not have valid feature names, but {model} was fitted with feature names"
        )
    elif not fitted:
        options.warn(f"X has feature names, but {model} was fitted without feature names")
    else:
        old, new = ([str(built_in(name)) for name in names] for names in (fitted, given))
        if old == new:
            return
        faults = _listed("Feature names unseen at fit time:", set(new) - set(old))
        faults += _listed("Feature names seen at fit time, yet now missing:", set(old) - set(new))
        if not faults:
            moved = {name for name, was in zip(new, old, strict=False) if name != was}
            faults = "Feature names must be in the same order as they were in fit.\n"
            faults += _listed("These are out of place:", moved)
        raise ValueError(
            f"The feature names should match those that were passed during fit.\n{faults}"
        )
