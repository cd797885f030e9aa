"""Build MM and quantile fits, paths, categorical levels and streams on top of `solve`."""
