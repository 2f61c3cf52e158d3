"""What `bench all` runs."""

import importlib.util
from pathlib import Path
from typing import NamedTuple

from .traffic import why_no_profiler

MODEL_GPU_BYTES = 75 << 30  # for the weights and 256K tokens of stock transformers' cache


class Run(NamedTuple):
    command: str
    arguments: list[str]
    why_not: str | None


def runs(device: str, cores: int, directory: Path, quick: bool) -> list[Run]:
    """`directory` is on the disk to time."""
    ranks = f"--ranks={2 if device == 'cpu' and cores < 4 else 4}"
    full_and_quick = {
        "kernel": ("gqa-4k gqa-16k gqa-128k" if device == "cpu" else "", "gqa-4k"),
        "prefill": ("1k 8k" if device == "cpu" else "", "1k"),
        "ladder": ("", "--tokens=4096"),
        "fusion": ("", "--memory=128MiB --seconds=0.02"),
        "traffic": ("", "gqa-4k"),
        "combine": (ranks, f"{ranks} --tokens=512 --repeats=10"),
        "scaling": (f"--ranks={max(cores, 2)}", "--ranks=2 --tokens=1024 --repeats=5"),
        "paper": ("", "--tokens=80000"),
        "placement": ("--ranks=2" if device == "cpu" else "--cpu-ranks=2", "--ranks=2 --tokens=4096"),
        "service": ("", "--tokens=64 --clients=2 --seconds=0.2"),
        "phases": ("", "--tokens=4096 --steps=20"),
        "storage": ("", "--tokens=1000"),
        "soak": ("", "--ranks=2 --clients=3 --seconds=1 --idle-seconds=0.1"),
        "model": ("", "--tiny --tokens=200 --method=engine --method=dynamic --method=client"),
    }
    too_small = None if quick or _gpu_bytes(device) >= MODEL_GPU_BYTES else "it needs a GPU of 80 GB"
    reasons = {
        "ladder": None if device == "cpu" else _lacking("torch"),
        "fusion": _lacking("torch"),
        "traffic": why_no_profiler(device),
        "model": _lacking("transformers") or too_small,
    }
    further = {"scaling": [], "storage": [f"--device={device}", f"--directory={directory}"]}
    return [
        Run(command, sizes[quick].split() + further.get(command, [f"--device={device}"]), reasons.get(command))
        for command, sizes in full_and_quick.items()
    ]


def _gpu_bytes(device: str) -> int:
    return 0 if device == "cpu" else importlib.import_module("cupy").cuda.runtime.memGetInfo()[1]


def _lacking(package: str) -> str | None:
    return None if importlib.util.find_spec(package) else f"{package} is not installed"
