"""The backbone's operations: plain JAX definitions, and CPU kernels that tests hold equal to them."""
