"""Compute the MM-estimate: a random search finds a start, and two descents follow from it."""
