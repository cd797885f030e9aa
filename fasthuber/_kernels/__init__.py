"""Compiled loops: the only folder that imports Numba. It imports nothing above it."""
