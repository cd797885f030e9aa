"""Computes standard errors and tests, and finds the rows that have too much influence on a fit."""
