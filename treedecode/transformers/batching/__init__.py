"""Continuous batching on the planned step, for the model server and for files of questions."""
