"""PyTorch twins of the other networks, for equality tests and as peers in benchmarks."""
