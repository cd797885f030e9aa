"""What all solvers assume of floating point."""

import numpy as np

# The rounding error of a sum of a few terms, as a share of their size.
ROUNDING = 4 * float(np.finfo(np.float64).eps)
