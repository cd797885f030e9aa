"""From what callers hold to checked arrays, row samplers and sums over row blocks."""
