"""C and CUDA kernels, and a thin launcher for each."""
