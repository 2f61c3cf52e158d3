"""Turns OpenAI's requests into orders for the ranks, and their tokens into answers. Nothing here knows of HTTP."""
