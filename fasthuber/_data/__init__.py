"""Turn callers' data into checked arrays, sample its rows, and sum over blocks of rows."""
