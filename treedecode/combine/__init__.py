"""The tree that merges the states of all ranks."""
