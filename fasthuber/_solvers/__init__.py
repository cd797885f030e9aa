"""Minimise a penalised robust loss. Python runs the loops over steps, and kernels the rows."""
