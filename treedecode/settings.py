"""The flags that `Engine`, `spawn` and the service share."""

import re
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from . import checks
from .errors import InvalidRequest
from .kernels.abi import BLOCK_BYTES
from .sizes import format_size, parse_size

DEVICES = ("auto", "cpu", "cuda")
COMBINES = ("auto", "peer", "host")
CPU_KERNELS = ("portable", "avx2", "avx512")
KERNELS = ("auto", *CPU_KERNELS)


@dataclass(frozen=True)
class Settings:
    device: str = "auto"
    cache_size: int | None = None
    threads: int | None = None
    ranks_per_node: int | None = None
    combine: str = "auto"
    kernel: str = "auto"
    rank_timeout: float = 300.0
    state_dir: Path | None = None
    restore: bool = False
    head_groups: int = 1
    cpu_ranks: int = 0

    @property
    def device_kind(self) -> str:
        return self.device.partition(":")[0]

    @property
    def gpu_index(self) -> int | None:
        return int(self.device.partition(":")[2]) if ":" in self.device else None

    @classmethod
    def parse(cls, flags: dict[str, Any]) -> "Settings":
        """Checks flags as a caller gave them; None stands for the default."""
        checks.known_keywords("flag", flags, FLAG_NAMES)
        settings = cls(**{name: PARSERS[name](value) for name, value in flags.items() if value is not None})
        if settings.restore and not settings.state_dir:
            raise InvalidRequest("restore needs the state_dir (--state-dir) that holds the checkpoint")
        if settings.cpu_ranks and settings.device == "cpu":
            raise InvalidRequest("cpu_ranks adds CPU ranks to GPU ranks, and device is cpu: use device auto")
        return settings


def _device(value: Any) -> str:
    if isinstance(value, str) and re.fullmatch(r"cuda:[0-9]{1,3}", value):
        return value
    return checks.choice("device", value, DEVICES)


def _cache_size(value: Any) -> int:
    size = parse_size("cache_size", value)
    if size < BLOCK_BYTES:
        raise InvalidRequest(f"cache_size must be at least {format_size(BLOCK_BYTES)}, not {checks.shown(value)}")
    return size


FLAG_NAMES = [field.name for field in fields(Settings)]
PARSERS: dict[str, Any] = {
    "device": _device,
    "cache_size": _cache_size,
    "threads": lambda value: checks.integer("threads", value, 1, 1024),
    "ranks_per_node": lambda value: checks.integer("ranks_per_node", value, 1, 1 << 20),
    "head_groups": lambda value: checks.integer("head_groups", value, 1, 1024),
    "cpu_ranks": lambda value: checks.integer("cpu_ranks", value, 0, 1 << 20),
    "combine": lambda value: checks.choice("combine", value, COMBINES),
    "kernel": lambda value: checks.choice("kernel", value, KERNELS),
    "rank_timeout": lambda value: checks.seconds("rank_timeout", value),
    "state_dir": lambda value: checks.path("state_dir", value),
    "restore": lambda value: checks.flag("restore", value),
}
