"""The front process, which speaks OpenAI's HTTP API. Rank 0 starts it."""
