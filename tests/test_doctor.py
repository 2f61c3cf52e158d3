"""`treedecode doctor`."""

import sys

import pytest
from support import DEVICES, command_line, run

from treedecode.diagnosis import machine


@pytest.mark.parametrize("device", DEVICES)
def test_a_sound_job(device):
    output = command_line("doctor", "--ranks=3", "--ranks-per-node=2", f"--device={device}")
    for part in ("3 rank(s) on 2 node(s)", "within a node", "between nodes", "portable", "0 problem(s)"):
        assert output.count(part) == 1


def test_a_wrong_kernel_is_found():
    program = """
from treedecode.cli.main import app
from treedecode.engine.cpu.backend import CpuBackend
step = CpuBackend.run
def faulty(backend, *arguments):
    out, lse = step(backend, *arguments)
    return out * (1.001 if backend.instruction_set == "portable" else 1), lse
CpuBackend.run = faulty
app(["doctor", "--device=cpu"])
"""
    output = run([sys.executable, "-c", program], succeeds=False)
    assert "problem: kernel portable with combine host gives wrong results for float32. To fix it," in output


def rank(cores, gpu=None, visible="xy", peers="xy", unusable=None):
    """Each letter names a GPU."""
    return machine.Hardware("a", cores, 2, unusable, gpu, list(visible), [peer for peer in peers if peer != gpu])


# NVLink joins each V100 to the others in its group of four, and to one GPU in the other group.
V100_PEERS = dict(zip("abcdefgh", ["bcde", "acdf", "abdg", "abch", "fgha", "eghb", "efhc", "efgd"], strict=True))
EIGHT_V100S = [rank([ord(gpu)], gpu, V100_PEERS, peers) for gpu, peers in V100_PEERS.items()]


@pytest.mark.parametrize(
    ("ranks", "merges_on_host", "expected"),
    [
        ([rank([0], "x"), rank([1], "y")], True, []),
        ([rank([0])], True, [(False, "--bind-to none")]),
        ([rank([0]), rank([0])], True, [(False, "fewer ranks")]),
        ([rank([0, 1], unusable="CuPy cannot be imported")], True, [(True, "cuda12")]),
        ([rank([0], "x", "x", ""), rank([1], "y", "y", "")], True, [(False, "--gpu-bind=none")]),
        ([rank([0], "x", "x", ""), rank([1], "x", "x", "")], True, [(False, "MPS")]),
        ([rank([0], "x", peers=""), rank([1], "y", peers="")], True, [(False, "topo")]),
        ([rank([0], "x", "xyz", "z"), rank([1], "y", "xyz", "z")], True, [(False, "per GPU"), (False, "topo")]),
        (EIGHT_V100S, False, []),
    ],
)
def test_each_finding_has_its_fix(ranks, merges_on_host, expected):
    for finding, (is_problem, fix) in zip(machine.findings(ranks, True, merges_on_host), expected, strict=True):
        assert (finding.is_problem, fix in finding.fix) == (is_problem, True)


@pytest.mark.parametrize(
    ("listing", "visible", "is_problem"),
    [
        ("No devices found.", "0", False),
        ("GPU 0: Tesla V100", "", False),
        ("NVIDIA-SMI has failed", None, False),
        ("NVIDIA-SMI has failed", "0", True),
        ("GPU 0: Tesla V100", "0", True),
    ],
)
def test_gpus_that_the_job_was_not_given_are_no_problem(tmp_path, monkeypatch, listing, visible, is_problem):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho {listing}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setattr(machine.resources, "why_no_gpu", lambda: "CUDA sees no device")
    assert any(finding.is_problem for finding in machine.findings([machine.detect("cpu")], True, True)) == is_problem
