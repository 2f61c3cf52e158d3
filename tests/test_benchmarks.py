"""The benchmarks run, check their methods and write their tables. No time is judged here."""

import csv

import pytest
from support import DEVICES, command_line, run

from treedecode.service import launcher

RINGS = {"ring of states, MPI", "three all-reduces, MPI", "treedecode"}


def rows_of(directory):
    with (directory / "out.tsv").open() as file:
        rows = list(csv.DictReader(file, delimiter="\t"))
    assert all(float(row["microseconds"]) > 0 and row["cpu"] and "numpy" in row["versions"] for row in rows)
    return rows


def bench(directory, *arguments):
    command_line("bench", *arguments, "-o", "out.tsv", cwd=directory)
    return rows_of(directory)


@pytest.mark.parametrize("device", DEVICES)
def test_kernel(tmp_path, device):
    rows = bench(tmp_path, "kernel", "gqa-4k", f"--device={device}", f"--ranks={2 if device == 'cpu' else 1}")
    assert (rows[0]["case"], rows[0]["method"], rows[0]["ratio"]) == ("gqa-4k", "treedecode", "1.000")


@pytest.mark.parametrize("device", DEVICES)
def test_prefill(tmp_path, device):
    first = bench(tmp_path, "prefill", "1k", f"--device={device}")[0]
    assert (first["case"], first["method"]) == ("1k", "treedecode")
    assert "TFLOP/s" in first["note"]


@pytest.mark.parametrize("per_node", [3, 2])
@pytest.mark.parametrize("device", DEVICES)
def test_combine(tmp_path, device, per_node):
    sizes = "--ranks=3", f"--ranks-per-node={per_node}", "--tokens=128", "--repeats=3"
    rows = bench(tmp_path, "combine", *sizes, f"--device={device}")
    methods = {row["method"] for row in rows if row["case"] == "whole step" and float(row["error"]) < 1e-2}
    assert methods > RINGS
    assert any(method.startswith("ring of KV") for method in methods)


@pytest.mark.gpu
def test_combine_over_nccl(tmp_path):
    """NCCL takes ranks that share a GPU if each claims a host of its own."""
    program = """
import os, sys
from treedecode.combine.world import world
os.environ |= {"NCCL_HOSTID": f"host{world().rank}", "NCCL_SOCKET_IFNAME": "lo"}
from treedecode.bench import gpu_baselines
from treedecode.cli.main import app
gpu_baselines.can_use_nccl = lambda comm: True
app(["bench", "combine", "--tokens=128", "--repeats=3", "-o", "out.tsv"])
"""
    if not pytest.importorskip("cupy.cuda.nccl").available:
        pytest.skip("no NCCL")
    run(launcher.mpirun(2, "-c", program), tmp_path)
    assert {row["method"] for row in rows_of(tmp_path)} > {"three all-reduces, NCCL", "ring of KV, NCCL"}


@pytest.mark.parametrize("device", DEVICES)
def test_service(tmp_path, device):
    rows = bench(tmp_path, "service", "--tokens=64", "--clients=2", "--seconds=0.2", f"--device={device}")
    assert {row["case"] for row in rows} == {"one step", "2 clients, per step"}


@pytest.mark.parametrize("device", DEVICES)
def test_model(tmp_path, device):
    pytest.importorskip("transformers")
    methods = [f"--method={method}" for method in ("engine", "dynamic", "client")]
    rows = bench(tmp_path, "model", "--tiny", "--tokens=200", *methods, f"--device={device}")
    assert {row["case"] for row in rows} == {"prefill-200", "token-200"}
    assert {row["method"] for row in rows} > {"treedecode", "treedecode through Client", "DynamicCache, flash"}


def test_placement(tmp_path):
    rows = bench(tmp_path, "placement", "--tokens=4096", "--ranks=2", "--device=cpu")
    assert [row["method"] for row in rows] == ["treedecode", "reproducible", "2 head groups"]


def test_storage(tmp_path):
    rows = bench(tmp_path, "storage", "--tokens=1000", "--device=cpu")
    assert {row["method"] for row in rows} == {"treedecode", "plain socket", "file copy", "file copy, with fsync"}


def test_soak(tmp_path):
    busy, idle = bench(
        tmp_path, "soak", "--ranks=2", "--clients=3", "--seconds=2", "--idle-seconds=0.1", "--device=cpu"
    )
    assert float(busy["error"]) < 2e-3
    assert "by rank" in idle["note"]


def test_an_unknown_case_is_named(tmp_path):
    assert "gqa-4k" in command_line("bench", "kernel", "gqa-5k", cwd=tmp_path, succeeds=False)
