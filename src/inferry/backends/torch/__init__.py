"""Whatever transformers loads, on CUDA, MPS or the CPU. Only this package imports PyTorch."""
