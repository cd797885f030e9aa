"""Minimise by one update for each sampled row or batch: SGD, SAGA and SDCA, and their samplers."""
