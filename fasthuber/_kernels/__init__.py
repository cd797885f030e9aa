"""Do the arithmetic on a block of rows of X: products, sums of losses, medians and small fits.

`reference.py` defines each operation in NumPy and SciPy. `compiled/` has the same operations in
Numba, and the loops that work row by row. `backend.py` chooses between them.
"""
