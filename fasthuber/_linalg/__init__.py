"""Build Hessians, and minimise a quadratic plus a penalty for one step of Newton's method."""
