"""What `hitan port` does: weights out to PyTorch or ONNX, and in from PyTorch."""
