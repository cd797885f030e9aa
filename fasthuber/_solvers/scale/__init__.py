"""The threshold: the rules that ask for one, and the search for their fixed point."""
