"""Models whose weights are cut over the ranks: reading and cutting them, and their fused step."""
