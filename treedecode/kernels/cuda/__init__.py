"""CUDA kernels, compiled with NVRTC on first use."""
