"""Join the rows of several design matrices, whatever their layouts."""

from collections.abc import Sequence

import numpy as np
import scipy.sparse as sp

from ..design import Design
from .csr import trusted_csr
from .dense import dense_design


def stack(designs: Sequence[Design]) -> Design:
    """Put designs one above the other. The result is dense if all are, and CSR otherwise."""
    if len(designs) == 1:
        return designs[0]
    arrays = [design.array() for design in designs]
    if not any(map(sp.issparse, arrays)):
        return dense_design(np.vstack(arrays))
    whole = sp.vstack([sp.csr_array(array, dtype=np.float64) for array in arrays], format="csr")
    return trusted_csr(whole, designs[-1].factors)
