"""A rank that computes on its cores."""
