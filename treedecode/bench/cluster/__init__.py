"""Measures a whole job on a cluster, for `bench cluster`."""
