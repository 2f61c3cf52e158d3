"""These tests need the extra `server`."""

import importlib.util

NEEDED = ("torch", "transformers", "llguidance", "msgspec", "openai", "pydantic", "starlette", "uvicorn")
collect_ignore_glob = [] if all(map(importlib.util.find_spec, NEEDED)) else ["test_*.py"]
