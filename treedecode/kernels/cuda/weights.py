"""Launches weights.cu."""

import struct
from typing import Any

from .. import abi
from ..layout import Layout, divide_up
from .compiler import SOURCES
from .launch import Kernel
from .variants import Gpu, Hooks, defines, uses_tensor_cores

PARAMETERS = struct.Struct(abi.STEP + abi.WORK + abi.MASKING + abi.WEIGHTS + "2i")
BLOCK_ROWS = 4


class WeightsKernel:
    def __init__(self, gpu: Gpu, portable: bool, layout: Layout, hooks: Hooks) -> None:
        all_defines = defines(layout, hooks, tensor_cores=uses_tensor_cores(layout, gpu, portable))
        self._kernel = Kernel(gpu, SOURCES / "weights.cu", "weights", all_defines, PARAMETERS.size)
        self._kv_heads = layout.kv_heads

    def launch(self, stream: int, fields: tuple[Any, ...], head_rows: int, pages: range) -> None:
        """`fields` are a `Step`, a `Work`, a `Masking` and a `Weights` of abi.h, and `pages` are local ones."""
        PARAMETERS.pack_into(self._kernel.parameters, 0, *fields, pages.start, 0)
        self._kernel.launch(stream, (len(pages), divide_up(head_rows, BLOCK_ROWS), self._kv_heads), abi.PAGE_TOKENS)
