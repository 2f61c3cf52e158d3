"""Marks functions as NVTX ranges for Nsight Systems if TREEDECODE_NVTX=1. Otherwise it leaves them unchanged."""

import importlib.util
import os
from collections.abc import Callable
from typing import Any, TypeVar

from . import checks
from .errors import Unavailable

Function = TypeVar("Function", bound=Callable[..., Any])


def traced(function: Function) -> Function:
    if checks.choice("TREEDECODE_NVTX", os.environ.get("TREEDECODE_NVTX") or "0", ("0", "1")) == "0":
        return function
    if not importlib.util.find_spec("nvtx"):
        raise Unavailable("TREEDECODE_NVTX=1 needs the package nvtx: install treedecode with the extra bench")
    return importlib.import_module("nvtx").annotate(function.__qualname__, domain="treedecode")(function)
