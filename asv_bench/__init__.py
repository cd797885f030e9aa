"""The asv benchmarks. They use the public API alone, so they can run on any commit."""
