"""The solvers, one method a file."""
