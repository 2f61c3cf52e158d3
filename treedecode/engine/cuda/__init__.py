"""A rank that computes on a GPU."""
