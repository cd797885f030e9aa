"""Turns callers' data into checked arrays, samples its rows, and sums over blocks of rows."""
