"""Benchmarks time parts that the public interface does not offer one by one."""

from typing import Any

from ..engine.engine import Engine


def backend_of(engine: Engine) -> Any:
    return engine._core.backend
