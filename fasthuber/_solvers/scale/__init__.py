"""Choose the loss's threshold: a rule says which one a fit asks for, and a search reaches it."""
