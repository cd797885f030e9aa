"""Minimise the objective at a given threshold. Each solver has a file of its own."""
