"""Run gradient methods exactly as stated: no rescaling, stopping rule or hidden averaging."""
