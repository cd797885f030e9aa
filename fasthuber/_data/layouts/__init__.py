"""The kinds of `Design`."""
