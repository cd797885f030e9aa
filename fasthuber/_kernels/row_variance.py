"""The variance that the sandwich estimate gives a row's score. It works on arrays too."""

from typing import Any

import numpy as np

# A row's share in a coefficient's variance: the sandwich holds with 25 rows, and not with 7.
DECIDES_SOME, _DECIDES_MUCH = 0.04, 0.15


def typical_variance(squares: float, curvature: float) -> float:
    """From the means of ψ² and ψ′. A row that is fitted alone has a ψ′ of 1, and not the mean."""
    return squares / max(curvature, 0.5)


def row_variance(own: Any, typical: float, share: Any) -> Any:
    """The fit bends to a row that decides a coefficient, so its `own` score is too small."""
    decides = np.minimum(
        np.maximum(share - DECIDES_SOME, 0.0) / (_DECIDES_MUCH - DECIDES_SOME), 1.0
    )
    return own + decides * np.maximum(typical - own, 0.0)
