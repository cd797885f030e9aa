"""The kinds of `Design`: dense, CSR, numbers beside category codes, and a stack of those."""
