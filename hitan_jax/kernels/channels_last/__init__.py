"""The operations of any convolutional network, with channels last: in plain JAX, and as CPU kernels."""
