"""`bench traffic`: the bytes that attention moves through a GPU's memory, as Nsight Compute counts them."""

import csv
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ... import Unavailable
from ..harness import OURS, Row
from ..harness.cases import TRAFFIC_CASES

METRICS = "dram__bytes_read.sum", "dram__bytes_write.sum", "gpu__time_duration.sum"
# The profiler empties the GPU's caches before each kernel. It would also lock the clocks, which others may share.
PROFILER_FLAGS = "--csv", "--print-units=base", "--profile-from-start=off", "--clock-control=none"
CASE_SECONDS = 600
DRIVER_SETTINGS = Path("/proc/driver/nvidia/params")


def why_no_profiler(device: str) -> str | None:
    if device == "cpu":
        return "it needs a GPU"
    if not shutil.which("ncu"):
        return "it needs Nsight Compute's ncu on the PATH"
    if os.geteuid() and DRIVER_SETTINGS.exists() and "RmProfilingAdminOnly: 1" in DRIVER_SETTINGS.read_text():
        return "the driver lets only root read its counters (NVreg_RestrictProfilingToAdminUsers)"
    if Path(os.environ.get("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps"), "nvidia-cuda-mps-control.pid").exists():
        return "it has to run outside CUDA MPS"
    return None


def measure(names: list[str], device: str) -> Iterator[Row]:
    """The times are those under the profiler."""
    for name in names:
        error, log = _profile(name, device)
        read, written, nanoseconds = (_total(log, metric) for metric in METRICS)
        work = TRAFFIC_CASES[name].minimum_work
        note = f"read {read:.0f} and wrote {written:.0f} bytes: {(read + written) / work['read_bytes']:.3f}x the need"
        yield Row(name, OURS, nanoseconds / 1e3, error, note, **work)


def _profile(name: str, device: str) -> tuple[float, str]:
    """Returns the call's error and the profiler's output."""
    with tempfile.NamedTemporaryFile(suffix=".csv") as file:
        profiler = ["ncu", *PROFILER_FLAGS, f"--metrics={','.join(METRICS)}", f"--log-file={file.name}"]
        command = [*profiler, sys.executable, "-m", f"{__package__}.profiled_call", name, device]
        plain_numbers = os.environ | {"LC_ALL": "C"}
        try:
            done = subprocess.run(command, stdout=subprocess.PIPE, text=True, env=plain_numbers, timeout=CASE_SECONDS)
        except subprocess.TimeoutExpired as error:
            raise Unavailable(f"Nsight Compute did not finish {name} within {CASE_SECONDS} s") from error
        log = Path(file.name).read_text()
    if done.returncode:
        raise Unavailable(f"Nsight Compute could not profile {name}:\n{log.strip()}")
    return float(done.stdout.split()[-1]), log


def _total(log: str, metric: str) -> float:
    """Sums the metric over all kernels."""
    table = csv.DictReader(line for line in log.splitlines() if line.startswith('"'))
    values = [line["Metric Value"].replace(",", "") for line in table if line["Metric Name"] == metric]
    if not values or "n/a" in values:
        raise Unavailable(f"Nsight Compute gave no {metric}:\n{log.strip()}")
    return sum(map(float, values))
