"""Runs the tests marked `mpi` on several rank counts and node layouts, which share out those of tests/store."""

import importlib.util

import pytest
from support import ROOT, run

from treedecode.service import launcher

CPU_LAYOUTS = [(1, 1), (2, 2), (3, 1), (4, 3), (5, 2)]  # ranks, and ranks per node
GPU_LAYOUTS = [(2, 2, "host"), (3, 3, "peer"), (5, 2, "auto")]
# The two even counts cut by heads, and take every family between them. test_cutting.py cuts them all unevenly.
CUT_LAYOUTS = [(1, 1, "0/3"), (2, 2, "0/2"), (4, 2, "1/2"), (5, 3, "2/7")]  # ranks, ranks per node, and families
CUT_WEIGHTS = "tests/models/test_cut_weights.py"
SAMPLE = (
    "(not test_each_family or gemma2 or deepseek_v3 or gpt2 or qwen3_moe) and not int8"
    " and (not long_context or qwen3_5 or falcon_h1 or gemma3n or llama4 or kimi or phi3 or mistral3)"
)
needs_transformers = pytest.mark.skipif(
    not importlib.util.find_spec("transformers"), reason="needs the extra transformers"
)


@pytest.fixture
def on_ranks(request, preloaded_for):
    python = preloaded_for("cuda" if request.node.get_closest_marker("gpu") else "cpu")

    def on_ranks(ranks, selection, *options):
        arguments = ["-m", "pytest", "-q", "-x", "-p", "no:cacheprovider", "--with-mpi", "-m", selection, *options]
        assert " passed" in run(launcher.mpirun(ranks, *python, *arguments), ROOT, seconds=570)

    return on_ranks


@pytest.mark.parametrize(("ranks", "per_node"), CPU_LAYOUTS)
def test_cpu_ranks(on_ranks, ranks, per_node):
    share = f"--share={CPU_LAYOUTS.index((ranks, per_node))}/{len(CPU_LAYOUTS)}"
    on_ranks(ranks, "mpi and not gpu", f"--ranks-per-node={per_node}", share, "tests/ranks", "tests/store")


@pytest.mark.slow
def test_five_cpu_ranks_on_one_node(on_ranks):
    on_ranks(5, "mpi and not gpu", "--share=0/3", "tests/ranks", "tests/store/test_attention.py")


@needs_transformers
def test_cut_weights_on_uneven_nodes(on_ranks):
    on_ranks(3, "mpi and not gpu", "--ranks-per-node=2", "-k", SAMPLE, CUT_WEIGHTS)


@pytest.mark.slow
@needs_transformers
@pytest.mark.parametrize(("ranks", "per_node", "families"), CUT_LAYOUTS)
def test_cut_weights(on_ranks, ranks, per_node, families):
    on_ranks(ranks, "mpi and not gpu", f"--ranks-per-node={per_node}", f"--families={families}", CUT_WEIGHTS)


@pytest.mark.slow
@needs_transformers
@pytest.mark.parametrize(
    ("selection", "families"), [("mpi and not gpu", "5/7"), pytest.param("mpi and gpu", "0/1", marks=pytest.mark.gpu)]
)
def test_models(on_ranks, selection, families):
    """With whole weights this takes every family and every mode, but not each pair."""
    on_ranks(3, selection, "--share=0/3", f"--families={families}", "tests/models")


@pytest.mark.gpu
@pytest.mark.parametrize(("ranks", "per_node", "combine"), GPU_LAYOUTS)
def test_gpu_ranks(on_ranks, ranks, per_node, combine):
    share = f"--share={GPU_LAYOUTS.index((ranks, per_node, combine))}/{len(GPU_LAYOUTS)}"
    flags = f"--ranks-per-node={per_node}", f"--combine={combine}", share
    on_ranks(ranks, "mpi and gpu", *flags, "tests/gpu", "tests/ranks", "tests/store")
