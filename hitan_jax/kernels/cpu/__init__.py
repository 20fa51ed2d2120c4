"""The backbone's operations as Numba kernels. See docs/speed.md for the design."""
