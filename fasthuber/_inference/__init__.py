"""Compute standard errors and tests, and find the rows that have too much influence on a fit."""
