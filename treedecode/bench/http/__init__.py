"""Benchmarks of the model server, measured at an HTTP client."""
