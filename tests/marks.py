"""Set aside the costly cases of a test whose other cases reach the same assertions."""

import pytest


def slow(*values):
    """Return a case that only `pytest -m slow` runs, as the weekly workflow does."""
    return pytest.param(*values, marks=pytest.mark.slow)
