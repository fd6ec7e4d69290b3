"""transformers and diffusers, on CUDA, MPS or the CPU. Only this package imports PyTorch."""
