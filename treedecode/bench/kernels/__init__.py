"""Benchmarks of the attention kernels on one device."""
