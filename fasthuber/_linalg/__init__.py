"""Builds Hessians, and minimises a quadratic plus a penalty, which is one step of Newton's method."""
