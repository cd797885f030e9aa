"""The MM-estimate: a random search for a start, and two descents from it."""
