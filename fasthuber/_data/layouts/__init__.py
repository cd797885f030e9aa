"""Implement `Design`, the solvers' view of X, for each way of storing it.

X may be dense, CSR, or numbers beside category codes. `stack.py` joins the rows of several designs.
"""
