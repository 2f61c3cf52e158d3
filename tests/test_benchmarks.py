"""The benchmarks run, check their methods and write their tables. No time is judged here."""

import csv
import shutil

import pytest
from support import DEVICES, command_line, run

from treedecode.service import launcher

RINGS = {"ring of states, MPI", "three all-reduces, MPI", "treedecode"}


def rows_of(directory, table="out"):
    with (directory / f"{table}.tsv").open() as file:
        rows = list(csv.DictReader(file, delimiter="\t"))
    assert all(float(row["microseconds"]) >= 0 and row["cpu"] and "numpy" in row["versions"] for row in rows)
    assert all(float(row["microseconds"]) > 0 for row in rows if table not in ("phases", "token"))  # parts may be 0
    return rows


def methods(rows, **wanted):
    return [row["method"] for row in rows if wanted.items() <= row.items()]


def bench(directory, *arguments):
    command_line("bench", *arguments, "-o", "out.tsv", cwd=directory)
    return rows_of(directory)


@pytest.fixture(scope="module", params=DEVICES)
def tables(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("bench") / "all tables"
    command_line("bench", "all", "--quick", "--out", directory, f"--device={request.param}", seconds=570)
    return directory


def test_kernel_and_prefill(tables):
    kernel, prefill = (rows_of(tables, table)[0] for table in ("kernel", "prefill"))
    assert (kernel["case"], kernel["method"], kernel["ratio"]) == ("gqa-4k", "treedecode", "1.000")
    assert int(kernel["read_bytes"]) == 2 * (2 * 4096 * 8 + 2 * 32) * 128
    assert (prefill["case"], prefill["method"], int(prefill["flops"])) == ("1k", "treedecode", 2 * 1024**2 * 128 * 32)
    assert "TFLOP/s" in prefill["note"]


def test_kernel_on_two_cpu_ranks(tmp_path):
    rows = bench(tmp_path, "kernel", "gqa-4k", "--device=cpu", "--ranks=2", "--no-peers")
    assert methods(rows) == ["treedecode"]
    assert rows[0]["setting"].startswith("2 rank(s)")


def test_ladder(tables):
    rows = rows_of(tables, "ladder")
    assert methods(rows)[:2] == ["sequential C", "fused, portable"]
    assert all(float(row["error"]) < 1e-2 for row in rows if "unfused" not in row["method"])


def test_fusion(tables):
    pytest.importorskip("torch")
    rows = rows_of(tables, "fusion")
    for case in ("tokens", "batch"):
        for method in ("treedecode", "unfused"):
            *fitting, last = (row for row in rows if (row["case"], row["method"]) == (case, method))
            assert all(int(row["peak_bytes"]) <= 128 << 20 and not row["note"] for row in fitting)
            assert last["note"] == "does not fit" if int(last["peak_bytes"]) > 128 << 20 else "too long" in last["note"]
    for case in ("weights of a prefill", "weights of 16 queries"):
        assert methods(rows, case=case)[:2] == ["treedecode", "unfused"]


def test_traffic(tables):
    if not (tables / "traffic.tsv").exists():
        pytest.skip("no GPU, or no Nsight Compute")
    (row,) = rows_of(tables, "traffic")
    assert int(row["note"].split()[1]) >= 2 * 4096 * 8 * 128 * 2


def assert_has_every_baseline(rows):
    found = {row["method"] for row in rows if row["case"] == "whole step" and float(row["error"]) < 1e-2}
    assert found > RINGS
    assert any(method.startswith("ring of KV") for method in found)


def test_combine(tables):
    assert_has_every_baseline(rows_of(tables, "combine"))


@pytest.mark.parametrize("device", DEVICES)
def test_combine_on_uneven_nodes(tmp_path, device):
    sizes = "--ranks=3", "--ranks-per-node=2", "--tokens=128", "--repeats=3"
    assert_has_every_baseline(bench(tmp_path, "combine", *sizes, f"--device={device}"))


@pytest.mark.gpu
def test_combine_over_nccl(tmp_path):
    """NCCL takes ranks that share a GPU if each claims a host of its own."""
    program = """
import os, sys
from treedecode.comm.world import world
os.environ |= {"NCCL_HOSTID": f"host{world().rank}", "NCCL_SOCKET_IFNAME": "lo"}
from treedecode.bench.collectives import gpu_baselines
from treedecode.cli.main import app
gpu_baselines.can_use_nccl = lambda comm: True
app(["bench", "combine", "--tokens=128", "--repeats=3", "-o", "out.tsv"])
"""
    if not pytest.importorskip("cupy.cuda.nccl").available:
        pytest.skip("no NCCL")
    run(launcher.mpirun(2, "-c", program), tmp_path)
    assert {row["method"] for row in rows_of(tmp_path)} > {"three all-reduces, NCCL", "ring of KV, NCCL"}


def test_scaling(tables):
    rows, joins = rows_of(tables, "scaling"), ["three all-reduces", "ring of states", "ring of KV"]
    for case, tokens_alone in (("strong", 1024), ("weak", 512)):
        assert methods(rows, case=case, size="1", note=f"{tokens_alone} tokens per rank; 1 host(s)")[1:] == joins
        assert methods(rows, case=case, size="2") == ["treedecode", "head split", *joins]


def test_the_papers_setting_says_what_is_projected(tables):
    measured, *others = rows_of(tables, "paper")
    assert (measured["case"], measured["size"]) == ("one device, measured", "80000")
    assert all("projected" in row["case"] and not row["error"] for row in others)
    assert methods(others, case="128 H100s, projected", size="5120000") == ["treedecode", "ring of KV"]


def test_placement(tables):
    assert methods(rows_of(tables, "placement")) == ["treedecode", "reproducible", "2 head groups"]


def test_service_and_its_phases(tables):
    assert {row["case"] for row in rows_of(tables, "service")} == {"one step", "2 clients, per step"}
    assert methods(rows_of(tables, "phases")) == ["treedecode", "queue", "relay", "attend", "combine", "reply"]


def test_model(tables):
    pytest.importorskip("transformers")
    rows = rows_of(tables, "model")
    assert {row["case"] for row in rows} == {"prefill-200", "token-200"}
    assert set(methods(rows)) > {"treedecode", "treedecode through Client", "DynamicCache, flash"}


def test_documents(tables):
    pytest.importorskip("transformers")
    peers = ["prefilling it", "a plain read of its files"]
    assert methods(rows_of(tables, "documents")) == ["treedecode", *peers, "treedecode", "one after another"]


def test_serve(tables):
    pytest.importorskip("openai")
    rows = rows_of(tables, "serve")
    assert methods(rows, case="one stream at 128") == ["Document", "treedecode"]
    assert "treedecode, with top-p" in methods(rows, case="32 streams at 16")
    assert len(methods(rows, case="first token at 512")) == 3


def test_token(tables):
    pytest.importorskip("openai")
    found = methods(rows_of(tables, "token"), case="token-200")
    assert found[:4] == ["treedecode", "from rank 0 to the client", "floor of the weights", "floor of the cache"]
    assert {name.removeprefix("td_") for name in found} >= {"product", "attend", "between kernels"}


def test_overlapping_kernels_share_their_time():
    pytest.importorskip("openai")
    from treedecode.bench.http.token import time_by_kernel

    kernels = [("late", 80, 150), ("first", 0, 100), ("nested", 0, 10), ("first", 200, 1000), ("small", 1000, 1001)]
    assert time_by_kernel(kernels) == {"first": 900, "late": 50, "other kernels": 1, "between kernels": 50}


@pytest.mark.slow
def test_questions(tmp_path):
    pytest.importorskip("fastapi")
    from models.asking import save_chat_model

    model = save_chat_model(tmp_path / "model")
    rows = bench(
        tmp_path, "questions", f"--model={model}", "--tokens=50", "--clients=2", "--requests=2", "--device=cpu"
    )
    assert methods(rows)[:2] == ["treedecode", "transformers serve"]
    assert "2 of 2 answers equal" in rows[1]["note"]


def test_storage(tables):
    plain = {"plain socket", "file copy", "file copy, with fsync"}
    assert set(methods(rows_of(tables, "storage"))) == {"treedecode", *plain}


def test_soak(tables):
    busy, idle = rows_of(tables, "soak")
    assert float(busy["error"]) < 2e-3
    assert "by rank" in idle["note"]


def test_report(tables):
    command_line("bench", "report", tables)
    assert {path.stem for path in tables.glob("*.png")} >= {"ladder", "roofline", "scaling", "paper", "phases"}


def test_earlier_tables_are_kept(tables):
    assert "already holds tables" in command_line("bench", "all", "--out", tables, succeeds=False)


def test_report_names_what_it_cannot_read(tables, tmp_path):
    assert "none of the tables" in command_line("bench", "report", tmp_path, succeeds=False)
    table = tmp_path / "ladder.tsv"
    shutil.copy(tables / table.name, table)
    table.write_text(table.read_text().replace("\t", ","))
    assert "no tabs" in command_line("bench", "report", tmp_path, succeeds=False)


def test_an_unknown_case_is_named(tmp_path):
    assert "gqa-4k" in command_line("bench", "kernel", "gqa-5k", cwd=tmp_path, succeeds=False)


def test_planning(tables):
    if not (tables / "planning.tsv").exists():
        pytest.skip("no GPU")
    assert methods(rows_of(tables, "planning")) == ["treedecode", "one decode for each layer"]


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_model_on_several_ranks_and_as_a_share(tmp_path, device):
    pytest.importorskip("transformers")
    flags = "model", "--tiny", "--tokens=200", f"--device={device}"
    rows = bench(tmp_path, *flags, "--ranks=2", "--ranks-per-node=1")
    assert methods(rows, case="prefill-200") == ["treedecode", "treedecode, 2 ranks on 2 node(s), weights all"]
    assert methods(bench(tmp_path, *flags, "--share=4", "--no-prefill")) == ["memory floor", "treedecode"]


@pytest.mark.skipif(not shutil.which("llama-bench"), reason="needs llama.cpp")
def test_model_beside_llama_cpp(tmp_path):
    pytest.importorskip("gguf")
    rows = bench(tmp_path, "model", "--tiny", "--tokens=200", "--device=cpu", "--method=llama.cpp")
    assert methods(rows, case="prefill-200") == ["llama.cpp, -fa 1", "llama.cpp, -fa 0"]
