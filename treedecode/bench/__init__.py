"""Benchmarks, with the peers and baselines that they compare against."""
