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

    def run_script(*arguments, script="job.sh", **keywords):
        return run(["bash", ROOT / "launch" / script, *arguments], TREEDECODE_HOME=str(ROOT), **keywords, **variables)

    return run_script


@pytest.mark.parametrize(
    ("arguments", "added"),
    [
        (["serve"], "--state-dir s --restore --endpoint-file treedecode-endpoint.json"),
        (["serve", "--restore", "--state-dir=t", "--endpoint-file", "e"], ""),
        (["generate", "--prompt", "What do --name and --state-dir do?"], "--state-dir s --name document"),
        (["generate", "--name=mine", "--weights", "all"], "--state-dir s"),
        (["generate", "--state-dir", "my state", "--name", "mine"], ""),
    ],
)
def test_a_users_flag_replaces_the_default(job_script, arguments, added):
    passed = job_script(*arguments).splitlines()
    assert passed[passed.index("-m") + 2 + (arguments[0] == "generate") :] == [*arguments[1:], *added.split()]


def test_the_model_servers_script_needs_a_model_and_restores(job_script, tmp_path):
    assert "needs --model" in job_script("--http-port=8000", script="serve.sbatch", succeeds=False)
    with (tmp_path / "bin" / "mpiexec").open("a") as mpiexec:
        mpiexec.write('echo "$TREEDECODE_LOGIN_HOST"\n')
    *passed, login = job_script("--model", "a $(model)", script="serve.sbatch", SLURM_SUBMIT_HOST="login7").splitlines()
    assert passed[passed.index("-m") + 1 :][:6] == [
        "treedecode.serve",
        "--model",
        "a $(model)",
        "--state-dir",
        "s",
        "--restore",
    ]
    assert login == "login7"


def test_scores_scripts_and_arrays(job_script, tmp_path):
    def passed(*arguments, **keywords):
        lines = job_script(*arguments, **keywords).splitlines()
        return lines[lines.index("-m") + 1 :]

    assert passed("score", "--model=a model") == ["treedecode", "score", "--model=a model"]
    assert passed("doctor") == ["treedecode", "doctor"]
    assert passed("python", "my script.py", "$(id)") == ["mpi4py", "my script.py", "$(id)"]
    (folder := tmp_path / "my questions").mkdir()
    for name in ("a.txt", "b c.txt"):
        (folder / name).touch()
    array = {"script": "array.sbatch", "SLURM_ARRAY_TASK_ID": "1", "SLURM_ARRAY_TASK_MAX": "1"}
    flags = ["--name=book", "--state-dir=library"]
    files = ["--prompts", str(folder / "b c.txt"), "--output", "answers-b c.txt.jsonl"]
    assert passed(folder, *flags, **array) == ["treedecode", "generate", *files, *flags]
    assert "no file number 2" in job_script(folder, *flags, succeeds=False, **array | {"SLURM_ARRAY_TASK_ID": "2"})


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
