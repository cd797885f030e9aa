"""The quantile fit: a smoothed loss, solved on the rows near a fit to a sample."""
