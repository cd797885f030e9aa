"""Standard errors, and what users are told about the influence of rows."""
