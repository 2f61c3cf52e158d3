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
from treedecode.engine.cpu import CpuBackend
step = CpuBackend.step
def faulty(backend, *arguments):
    out, lse = step(backend, *arguments)
    return out * (1.001 if backend.instruction_set == "portable" else 1), lse
CpuBackend.step = faulty
app(["doctor", "--device=cpu"])
"""
    output = run([sys.executable, "-c", program], succeeds=False)
    assert "problem: kernel portable with combine host gives wrong results for float32. Cure:" in output


def rank(cores, gpu=None, visible_gpus=2, peers=(1,), unused_gpu=None):
    return {"host": "a", "allowed_cores": 2} | locals()


@pytest.mark.parametrize(
    ("ranks", "expected"),
    [
        ([rank([0], "x"), rank([1], "y")], []),
        ([rank([0])], [(False, "--bind-to none")]),
        ([rank([0]), rank([0])], [(False, "fewer ranks")]),
        ([rank([0, 1], unused_gpu="CuPy cannot be imported")], [(True, "cuda12")]),
        ([rank([0], "x", 1), rank([1], "y", 1)], [(True, "--gpu-bind=none")]),
        ([rank([0], "x", 1), rank([1], "x", 1)], [(False, "MPS")]),
        ([rank([0], "x", peers=()), rank([1], "y")], [(False, "topo")]),
    ],
)
def test_each_finding_has_its_cure(ranks, expected):
    for finding, (is_problem, cure) in zip(machine.findings(ranks, wants_gpus=True), expected, strict=True):
        assert (finding.is_problem, cure in finding.cure) == (is_problem, True)
