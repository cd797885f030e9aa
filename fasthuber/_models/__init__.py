"""Choose and run the solvers, and build MM and quantile fits, paths and streams on them."""
