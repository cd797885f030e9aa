"""The methods. Python owns every loop over epochs or steps; kernels do the rows."""
