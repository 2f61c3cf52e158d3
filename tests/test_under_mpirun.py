"""Runs the tests marked `mpi`, which include all of tests/store, on several rank counts and node layouts."""

import importlib.util

import pytest
from support import ROOT, run

from treedecode.service import launcher


def on_ranks(ranks, selection, *options):
    arguments = ["-m", "pytest", "-q", "-x", "-p", "no:cacheprovider", "--with-mpi", "-m", selection, *options]
    assert " passed" in run(launcher.mpirun(ranks, *arguments), ROOT, seconds=570)


@pytest.mark.parametrize(("ranks", "per_node"), [(1, 1), (2, 2), (3, 1), (4, 3), (5, 2)])
def test_cpu_ranks(ranks, per_node):
    on_ranks(ranks, "mpi and not gpu", f"--ranks-per-node={per_node}", "--ignore=tests/models")


def test_five_cpu_ranks_on_one_node():
    on_ranks(5, "mpi and not gpu", "tests/ranks", "tests/store/test_attention.py")


@pytest.mark.skipif(not importlib.util.find_spec("transformers"), reason="needs the extra transformers")
@pytest.mark.parametrize("selection", ["mpi and not gpu", pytest.param("mpi and gpu", marks=pytest.mark.gpu)])
def test_models(selection):
    on_ranks(3, selection, "tests/models")


@pytest.mark.gpu
@pytest.mark.parametrize(("ranks", "per_node", "combine"), [(2, 2, "host"), (3, 3, "peer"), (5, 2, "auto")])
def test_gpu_ranks(ranks, per_node, combine):
    on_ranks(ranks, "mpi and gpu", f"--ranks-per-node={per_node}", f"--combine={combine}", "--ignore=tests/models")
