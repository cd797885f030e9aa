"""The operations on a block of rows, and the seam between the mathematics and the machine code.

`reference/` defines each operation in NumPy and SciPy. `compiled/` has the same operations in
Numba, and the loops that work row by row. `backend.py` chooses between them.
"""
