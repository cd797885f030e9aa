"""Builds Hessians, and minimises a quadratic plus a penalty for one step of Newton's method."""
