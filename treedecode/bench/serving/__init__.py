"""Benchmarks of the service and of a whole model."""
