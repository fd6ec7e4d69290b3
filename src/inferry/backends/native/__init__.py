"""Models on our own CPU kernels."""
