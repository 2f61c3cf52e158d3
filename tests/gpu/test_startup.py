"""What GPU ranks settle when they start."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import ROOT, assert_exact, refused, step_for

import treedecode

pytestmark = pytest.mark.gpu


def assert_works(store, rng):
    seq = store.create(kv_heads=2, head_dim=64, dtype="float16")
    q, k, v = step_for(rng, seq, 4, 300)
    assert_exact(seq, q, seq.decode(q, k, v))


def test_a_cold_kernel_cache_that_cannot_be_written(rng, monkeypatch, caplog):
    for variable in ("HOME", "XDG_CACHE_HOME", "TREEDECODE_KERNEL_CACHE"):
        monkeypatch.setenv(variable, "/dev/null/home")
    with treedecode.spawn(4, device="cuda", cache_size="64MiB") as store:
        assert_works(store, rng)
    assert "set TREEDECODE_KERNEL_CACHE" in caplog.text


def test_the_combine_path_is_chosen_by_trial(rng):
    with treedecode.spawn(2, device="cuda", cache_size="64MiB") as store:
        assert "us through peer memory" in store.stats()["combine_reason"]
        assert_works(store, rng)


def test_without_peer_access(rng, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(
        "from cupy.cuda import runtime\n"
        "def refuse(handle): raise runtime.CUDARuntimeError(217)\n"
        "runtime.ipcOpenMemHandle = refuse\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    with treedecode.spawn(2, device="cuda", cache_size="64MiB") as store:
        assert store.stats()["combine"] == "host"
        assert "no peer access" in store.stats()["combine_reason"]
        assert_works(store, rng)
    with refused(treedecode.Unavailable, naming="combine=peer cannot work"):
        treedecode.spawn(2, device="cuda", cache_size="64MiB", combine="peer")


def test_gpus_that_are_peers_only_in_groups(rng, tmp_path, monkeypatch):
    """The four ranks form a ring, in which 0 and 3, and 1 and 2, cannot reach each other."""
    (tmp_path / "sitecustomize.py").write_text(
        "import os\n"
        "from treedecode.comm import cliques\n"
        "plan_rounds = cliques.plan_rounds\n"
        "def for_a_ring(reaches):\n"
        "    rounds = plan_rounds([[a + b != 3 for b in range(4)] for a in range(4)])\n"
        f"    open('{tmp_path}/rounds', 'w').write(str(len(rounds)))\n"
        "    return rounds\n"
        "cliques.plan_rounds = for_a_ring\n"
    )
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{ROOT}", prepend=":")
    with treedecode.spawn(4, device="cuda", cache_size="64MiB", combine="peer") as store:
        assert_works(store, rng)
    assert (tmp_path / "rounds").read_text() == "2"


def test_a_call_from_a_new_thread_sets_no_other_gpu(rng, monkeypatch):
    from cupy.cuda import runtime

    with treedecode.Engine(device="cuda", cache_size="64MiB") as store, ThreadPoolExecutor(1) as thread:
        chosen, set_device = [], runtime.setDevice
        monkeypatch.setattr(runtime, "getDevice", lambda: 5)  # as if the default GPU were another one
        monkeypatch.setattr(runtime, "setDevice", lambda index: (chosen.append(index), set_device(index)))
        thread.submit(assert_works, store, rng).result()
    assert {f"cuda:{index}" for index in chosen} == {store.device}


def test_a_cache_larger_than_the_gpu_and_then_a_smaller_one(rng):
    with refused(treedecode.Unavailable, naming="lower cache_size"):
        treedecode.Engine(device="cuda", cache_size="4TB")
    gc.collect()
    with treedecode.Engine(device="cuda", cache_size="64MiB") as store:
        assert_works(store, rng)
