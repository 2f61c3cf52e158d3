"""How a service starts, idles, fails and ends."""

import json
import os
import signal
import socket
import sys
import time

import pytest
from processes import cpu_seconds, descendants, has_ended
from support import eventually, refused, run, service, started

import treedecode
from treedecode.service import launcher

SERVE = [sys.executable, "-m", "treedecode.serve", "--device=cpu"]


def test_idle_ranks_sleep(tmp_path):
    with service(tmp_path, 4, "--ranks-per-node=2") as (job, endpoint), treedecode.connect(endpoint) as client:
        processes = descendants(job.pid)
        time.sleep(1)
        before = cpu_seconds(processes)
        time.sleep(10)
        assert cpu_seconds(processes) - before < 1  # one spinning rank would take 10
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
    eventually(lambda: all(map(has_ended, processes)))
