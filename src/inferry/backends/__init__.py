"""What runs a model: our own kernels, ONNX Runtime or PyTorch, and the choice among them."""
