"""Checks what launch/job.sh passes to MPI, with an mpiexec that only prints its arguments."""

import os
import sys

import pytest
from support import ROOT, run


@pytest.fixture
def job_script(tmp_path):
    (tmp_path / "bin").mkdir()
    for name in ("mpiexec", "treedecode"):
        (tmp_path / "bin" / name).write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
        (tmp_path / "bin" / name).chmod(0o755)
    variables = {"TREEDECODE_VENV": str(tmp_path), "TREEDECODE_STATE": "s", "SLURM_JOB_ID": "1", "SLURM_NTASKS": "2"}
    return lambda *arguments, **keywords: run([ROOT / "launch" / "job.sh", *arguments], **keywords, **variables)


@pytest.mark.parametrize(
    ("arguments", "added"),
    [
        (["serve"], "--state-dir s --restore --endpoint-file treedecode-endpoint.json"),
        (["serve", "--restore", "--state-dir=t", "--endpoint-file", "e"], ""),
        (["generate", "--prompt", "What do --name and --state-dir do?"], "--state-dir s --name document"),
        (["generate", "--name=mine"], "--state-dir s"),
        (["generate", "--state-dir", "my state", "--name", "mine"], ""),
    ],
)
def test_a_users_flag_replaces_the_default(job_script, arguments, added):
    passed = job_script(*arguments).splitlines()
    assert passed[passed.index("-m") + 2 + (arguments[0] == "generate") :] == [*arguments[1:], *added.split()]


def test_benchmarks_do_not_overwrite_one_file(job_script):
    assert "TREEDECODE_STATE" in job_script("bench", "--output=all.tsv", succeeds=False)


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_a_rank_that_the_launcher_has_bound_keeps_its_cores(tmp_path):
    cores = os.sched_getaffinity(0)
    # The parent stands for a launcher's daemon, and differs from its child as it does when it binds ranks.
    parent = "taskset", "-c", min(cores), "sh", "-c", '"$@"; exit', "sh", "taskset", "-c", ",".join(map(str, cores))
    rank = sys.executable, ROOT / "launch" / "rank.py", "-c", "import os; print(len(os.sched_getaffinity(0)))"
    variables = {"MPI_LOCALRANKID": "0", "MPI_LOCALNRANKS": "2", "LOCAL": str(tmp_path)}
    assert int(run(rank, **variables)) == len(cores) // 2
    assert int(run([*parent, *rank], **variables)) == len(cores)
