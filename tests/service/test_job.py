"""How a service starts, idles, fails and ends."""

import json
import os
import signal
import socket
import sys
import time
from pathlib import Path

import pytest
from support import eventually, refused, run, service, started, step_for

import treedecode
from treedecode.service import launcher

SERVE = [sys.executable, "-m", "treedecode.serve", "--device=cpu"]
FAULTY_SERVICE = """
import os
from treedecode.engine.cpu import CpuBackend
from treedecode.serve import app

def step(self, *arguments, step=CpuBackend.step):
    if self.topology.rank == int(os.environ["FAULTY_RANK"]):
        raise MemoryError("planted")
    return step(self, *arguments)

CpuBackend.step = step
app()
"""


def descendants(pid):
    children = [
        int(path.parent.name)
        for path in Path("/proc").glob("[0-9]*/stat")
        if path.exists() and status(path.parent.name)[1:2] == [str(pid)]
    ]
    return children + [descendant for child in children for descendant in descendants(child)]


def status(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return []


@pytest.mark.parametrize("rank", [0, 1, 2])
def test_an_exception_on_any_rank_ends_the_job(tmp_path, rng, rank):
    faulty = service(tmp_path, 3, "--ranks-per-node=2", program=("-c", FAULTY_SERVICE), FAULTY_RANK=str(rank))
    with faulty as (job, endpoint), treedecode.connect(endpoint) as client:
        seq = client.create(kv_heads=1, head_dim=8, dtype="float32")
        with pytest.raises(treedecode.Unavailable):
            seq.decode(*step_for(rng, seq, 1))
        output = job.communicate(timeout=60)[0]
    assert job.returncode != 0
    assert f"rank {rank} failed, which ends the service: MemoryError('planted')" in output
    assert not endpoint.exists()


def test_idle_ranks_sleep(tmp_path):
    with service(tmp_path, 4, "--ranks-per-node=2") as (job, endpoint), treedecode.connect(endpoint) as client:
        processes = descendants(job.pid)

        def cpu_seconds():
            return sum(int(ticks) for pid in processes for ticks in status(pid)[11:13]) / os.sysconf("SC_CLK_TCK")

        time.sleep(1)
        before = cpu_seconds()
        time.sleep(4)
        assert cpu_seconds() - before < 1  # one spinning rank would take 4
        assert len(client.stats()["ranks"]) == 4


def test_a_signal_stops_the_service_in_good_order(tmp_path):
    with service(tmp_path, 2) as (job, endpoint):
        token = json.loads(endpoint.read_text())["token"]
        job.send_signal(signal.SIGTERM)
        assert token not in job.communicate(timeout=60)[0]
    assert not endpoint.exists()


def test_a_live_services_file_is_kept(tmp_path):
    with service(tmp_path, 1) as (_, endpoint):
        assert "belongs to a running service" in run(SERVE, tmp_path, succeeds=False)
        treedecode.connect(endpoint).close()


def test_a_dead_services_file_is_replaced(tmp_path):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        dead = {"host": "127.0.0.1", "port": unused.getsockname()[1], "node": socket.gethostname(), "token": "old"}
        (tmp_path / "treedecode-endpoint.json").write_text(json.dumps(dead))
        with service(tmp_path, 1) as (_, endpoint):
            treedecode.connect(endpoint).close()


def test_a_file_of_the_users_is_never_replaced(tmp_path):
    (tmp_path / "notes").write_text("precious")
    assert "not an endpoint file" in run([*SERVE, "--endpoint-file=notes"], tmp_path, succeeds=False)
    assert (tmp_path / "notes").read_text() == "precious"


@pytest.mark.parametrize("variable", ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"])
def test_a_launcher_of_another_library_is_refused(tmp_path, variable):
    output = run(SERVE, tmp_path, succeeds=False, **{variable: "4"})
    assert "launcher does not match the MPI library" in output
    assert variable in output


def test_bad_flags_are_named(tmp_path):
    assert "512MiB" in run(launcher.mpirun(2, *SERVE[1:], "--cache-size=lots"), tmp_path, succeeds=False)
    with refused(naming="did you mean cache_size"):
        treedecode.spawn(cachesize="1GiB")
    with refused(treedecode.Unavailable, naming="combine=peer joins GPUs"):
        treedecode.spawn(device="cpu", combine="peer")


def test_a_pinned_rank_fits_its_threads_and_says_so(tmp_path):
    core = min(os.sched_getaffinity(0))
    program = f"import os; os.sched_setaffinity(0, [{core}]); from treedecode.serve import app; app()"
    with service(tmp_path, 1, program=("-c", program)) as (job, endpoint):
        with treedecode.connect(endpoint) as client:
            assert client.stats()["ranks"][0]["description"].startswith("1 thread")
        job.terminate()
        assert "--bind-to none" in job.communicate(timeout=60)[0] or os.cpu_count() == 1


def test_a_client_loads_no_mpi_and_can_start_mpirun():
    program = """
import sys, treedecode
with treedecode.spawn(2, device="cpu") as store:
    print(len(store.stats()["ranks"]), {"mpi4py.MPI", "cupy", "torch"} & set(sys.modules))
"""
    assert run([sys.executable, "-c", program]).strip() == "2 set()"


def test_a_spawned_service_does_not_outlive_a_killed_owner():
    program = "import time, treedecode; s = treedecode.spawn(2, device='cpu'); print(flush=True); time.sleep(99)"
    with started([sys.executable, "-c", program]) as owner:
        owner.stdout.readline()
        processes = descendants(owner.pid)
        assert len(processes) >= 3
        owner.kill()
    eventually(lambda: all(status(pid)[:1] in ([], ["Z"]) for pid in processes))
