"""Hessians, and the linear systems of Newton's method."""
