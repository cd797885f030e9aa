"""Define the floating-point rounding error that all solvers allow for."""

import numpy as np

# The rounding error of a sum of a few terms, as a share of their size.
ROUNDING = 4 * float(np.finfo(np.float64).eps)
