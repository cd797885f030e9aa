"""Check that X's columns are named as in the fit, with the messages that scikit-learn expects."""

from collections.abc import Sequence
from typing import Any

from .._data import options
from .._data.labels import built_in

_LISTED = 5  # A message lists at most this many names.


def are_text(names: Sequence[Any] | None) -> bool:
    return names is not None and all(isinstance(name, str) for name in names)


def _listed(title: str, names: set[str]) -> str:
    if not names:
        return ""
    lines = [title, *(f"- {name}" for name in sorted(names)[:_LISTED])]
    if len(names) > _LISTED:
        lines.append("- ...")
    return "\n".join(lines) + "\n"


def check_names(model: str, fitted: list[Any] | None, given: list[Any] | None) -> None:
    """Compare the `given` names with the `fitted` ones. `model` is the estimator's class name.

    A difference is an error if both are all text, and at most a warning otherwise.
    """
    if fitted == given:
        return
    if fitted and given and are_text(fitted) and are_text(given):
        faults = _listed("Feature names unseen at fit time:", set(given) - set(fitted))
        faults += _listed(
            "Feature names seen at fit time, yet now missing:", set(fitted) - set(given)
        )
        faults = faults or "Feature names must be in the same order as they were in fit.\n"
        raise ValueError(
            f"The feature names should match those that were passed during fit.\n{faults}"
        )
    if are_text(fitted):
        options.warn(
            f"X does not have valid feature names, but {model} was fitted with feature names"
        )
    elif are_text(given):
        options.warn(f"X has feature names, but {model} was fitted without feature names")
    elif fitted and given:
        given = list(map(built_in, given))
        if given != fitted and set(given) == set(fitted):
            options.warn(
                "X has the columns of the fit in another order, and they are matched by position"
            )
