"""Hessians, and the minimum of a quadratic plus a penalty, which is one step of Newton's method."""
