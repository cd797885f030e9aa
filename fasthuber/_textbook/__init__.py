"""Methods that run exactly as stated: no rescaling, stopping rule or hidden averaging."""
