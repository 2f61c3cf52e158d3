"""`bench traffic` with a stand-in for the profiler, which needs a GPU."""

import pytest
from support import command_line, refused

import treedecode
from treedecode.bench.kernels import traffic

HEADER = '"ID","Kernel Name","Block Size","Metric Name","Metric Unit","Metric Value"'


def kernel(index, read, written, nanoseconds):
    lines = zip(traffic.METRICS, ("byte", "byte", "ns"), (read, written, nanoseconds), strict=True)
    return [f'"{index}","attend","(512, 1, 1)","{metric}","{unit}","{value}"' for metric, unit, value in lines]


@pytest.fixture
def profiled(tmp_path, monkeypatch):
    def measure(*lines, status=0):
        (tmp_path / "log").write_text("\n".join(["==PROF== Connected to process 7", *lines]))
        script = f"""for flag; do case $flag in --log-file=*) cp '{tmp_path}/log' "${{flag#*=}}";; esac; done"""
        (tmp_path / "ncu").write_text(f"#!/bin/sh\n{script}\necho 0.002\nexit {status}\n")
        (tmp_path / "ncu").chmod(0o755)
        return list(traffic.measure(["gqa-4k"], "cuda:0"))

    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    return measure


def test_all_kernels_of_a_call_count(profiled):
    (row,) = profiled(HEADER, *kernel(0, "16,793,600", 0, "9,000"), *kernel(1, "1,000,000", "679,360", 500))
    assert (row.microseconds, row.error, row.read_bytes) == (9.5, 0.002, 16_793_600)
    assert row.note == "read 17793600 and wrote 679360 bytes: 1.100x the need"


@pytest.mark.parametrize(
    ("lines", "status", "cause"),
    [
        (["==ERROR== ERR_NVGPUCTRPERM"], 1, "ERR_NVGPUCTRPERM"),
        (["==WARNING== No kernels were profiled."], 0, "No kernels"),
        ([HEADER, *kernel(0, 5, "n/a", 5)], 0, "no dram__bytes_write.sum"),
    ],
)
def test_missing_counts_are_no_result(profiled, lines, status, cause):
    with refused(treedecode.Unavailable, naming=cause):
        profiled(*lines, status=status)


def test_counters_that_only_root_may_read(profiled, tmp_path, monkeypatch):
    profiled(HEADER, *kernel(0, 5, 5, 5))
    monkeypatch.setattr(traffic, "DRIVER_SETTINGS", tmp_path / "params")
    monkeypatch.setattr(traffic.os, "geteuid", lambda: 1000)
    assert traffic.why_no_profiler("cuda") is None
    traffic.DRIVER_SETTINGS.write_text("ModifyDeviceFiles: 1\nRmProfilingAdminOnly: 1\n")
    assert "only root" in traffic.why_no_profiler("cuda")


def test_it_needs_a_gpu(tmp_path):
    assert "needs a GPU" in command_line("bench", "traffic", "--device=cpu", cwd=tmp_path, succeeds=False)
