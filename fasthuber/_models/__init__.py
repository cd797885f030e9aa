"""What is built on `solve`: MM and quantile fits, paths, categorical levels and streams."""
