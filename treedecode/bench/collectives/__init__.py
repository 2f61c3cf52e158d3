"""Benchmarks of a cache that is sharded over several ranks."""
