"""Writes and reads tables of results, and draws figures from them."""
