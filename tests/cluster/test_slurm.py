"""Runs the sbatch scripts and an interactive shell under a real Slurm."""

import contextlib
import json
import os
import pty
import re
import shlex
import subprocess
import sys

import pytest
from support import ROOT, command_line, contents, eventually, filled, run

import treedecode

pytestmark = pytest.mark.cluster("--slurm")


@pytest.fixture
def job(tmp_path, monkeypatch):
    """Submits a script, and returns a function that reads the job's log."""
    (tmp_path / "module").symlink_to("/bin/true")
    for name, value in {"TREEDECODE_HOME": ROOT, "TREEDECODE_VENV": sys.prefix, "PROJECT": tmp_path}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setenv("LOCAL", str(tmp_path))
    monkeypatch.setenv("OMP_WAIT_POLICY", "passive")  # Each host takes this machine's cores for its own.
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")

    def submit(script, options, *arguments):
        log = tmp_path / "job.log"
        log.touch()
        run(["sbatch", f"--output={log}", *options.split(), ROOT / "launch" / script, *arguments], tmp_path)
        return log.read_text

    return submit


def warn_of_the_time_limit():
    subprocess.run(["scancel", "--batch", "--signal=USR1", "1"], check=True)


def assert_ends_well(seconds=30):
    def has_ended():
        state = re.search(r"JobState=(\w+)", run(["scontrol", "show", "job", "1"]))[1]
        assert state != "FAILED"
        return state == "COMPLETED"

    eventually(has_ended, seconds, pause=0.5)  # Asking more often would take a core from the job.


def test_a_service_outlives_its_time_limit(job, tmp_path, rng, monkeypatch):
    # Slurm 23.11 and later set these to an option that older releases lack, so another option stands in for it.
    for name in ("HYDRA_LAUNCHER_EXTRA_ARGS", "I_MPI_HYDRA_BOOTSTRAP_EXEC_EXTRA_ARGS"):
        monkeypatch.setenv(name, "--job-name=from-slurm")
    log = job("bridges2-cpu.sbatch", "--nodes=2", "serve", "--device=cpu", "--host=10.77.0.1")
    endpoint = tmp_path / "treedecode-endpoint.json"
    eventually(endpoint.exists, 60)
    with treedecode.connect(endpoint) as store:
        ranks = store.stats()["ranks"]
        assert [rank["host"] for rank in ranks] == ["n1", "n1", "n2", "n2"]
        step = run(["scontrol", "show", "step", "1.0"])
        assert "Name=from-slurm" in step
        assert "CPUs=256" in step
        if len(os.sched_getaffinity(0)) > 1:
            first, second = (os.sched_getaffinity(rank["pid"]) for rank in ranks[:2])
            assert first.isdisjoint(second)
            assert first | second == os.sched_getaffinity(0)
        with open(f"/proc/{ranks[3]['pid']}/environ") as variables:
            assert f"TREEDECODE_KERNEL_CACHE={tmp_path}/" in variables.read()
        held = contents(filled(store, rng, 1000, layers=2, name="kept"))
    warn_of_the_time_limit()
    eventually(lambda: "restored 1 sequence" in log() and endpoint.exists(), 120)
    with treedecode.connect(endpoint) as store:
        assert contents(store.open("kept")) == held
    command_line("stop", cwd=tmp_path)
    assert_ends_well()


def test_a_prefill_goes_on_in_the_next_job(job, tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**sizes, vocab_size=384, max_position_embeddings=10_000, eos_token_id=None)
    for part in (transformers.LlamaForCausalLM(config), transformers.ByT5Tokenizer()):
        part.save_pretrained(tmp_path / "a model")
    flags = "--model=a model", f"--context={ROOT}/tests/data/story.txt", "--prompt=Who? $(id)", "--chunk-tokens=32"
    log = job("slurm.sbatch", "--nodes=2", "generate", *flags, "--name", "mine", "--max-new-tokens=1", "--device=cpu")
    eventually(lambda: "prefill: " in log(), 120)
    warn_of_the_time_limit()
    assert_ends_well(120)
    first, second = (int(count.replace(",", "")) for count in re.findall(r"([\d,]+) of them cached", log()))
    assert first == 0 < second < 9000
    assert log().count("generated 1 tokens") == 1


@pytest.mark.slow
def test_a_model_server_keeps_its_prefixes_in_the_next_job(job, tmp_path):
    pytest.importorskip("llguidance")
    from models.tiny import new_model, new_tokenizer

    for part in (new_model("llama", vocab_size=128), new_tokenizer()):
        part.save_pretrained(tmp_path / "a model")
    (tmp_path / "context.txt").write_text("Some words. " * 100)
    log = job("serve.sbatch", "--nodes=2", "--model=a model", "--device=cpu", "--cache-size=64MiB", "--host=10.77.0.1")
    question = "generate", "--context=context.txt", "--prompt=Who?", "--max-new-tokens=3"
    eventually(lambda: "ssh -N" in log(), 120)
    assert re.search(
        r"serving a model at http://10.77.0.1:(\d+)/v1\n.*\n.*\n  ssh -N -L \1:10.77.0.1:\1 \w+@\S+\n", log()
    )
    assert ", 0 of them cached" in command_line(*question, cwd=tmp_path)
    warn_of_the_time_limit()
    eventually(lambda: log().count("ssh -N") == 2, 120)
    assert re.search(r", 1,\d+ of them cached", command_line(*question, cwd=tmp_path))
    command_line("stop", cwd=tmp_path)
    assert_ends_well()


def test_the_scaling_benchmark_and_the_planned_lines(job, tmp_path):
    job("bridges2-shared.sbatch", "--ntasks-per-node=3", "bench", "--tokens=64", "--repeats=3", "--device=cpu")
    for profile in (ROOT / "cluster").glob("*.toml"):
        for options in [[], *[["--ranks=16"]] * (profile.stem in ("bridges2-h100", "bridges2-v100"))]:
            plan = command_line("plan", "--model=llama-3.1-8b", "--tokens=30k", f"--cluster={profile}", *options)
            assert "to start at" in run(["sbatch", "--test-only", *shlex.split(plan.splitlines()[-1])[1:]], ROOT)
    assert_ends_well(60)
    assert {path.name for path in (tmp_path / "treedecode-1").iterdir()} == {"combine-2.tsv", "combine-3.tsv"}


COUNT_RANKS = """
import treedecode
with treedecode.Engine(device="cpu") as engine:
    print(f"engine of {len(engine.stats()['ranks'])}")
"""


def typed_in_a_shell(srun_options, commands, directory):
    """Types the commands into `srun --pty bash`, and returns what the terminal showed."""
    (directory / "count.py").write_text(COUNT_RANKS)
    keyboard, terminal = pty.openpty()
    srun = "srun", *srun_options.split(), "--pty", "bash", "--norc"
    os.write(keyboard, f"PATH={shlex.quote(os.path.dirname(sys.executable))}:$PATH; {commands}; exit\n".encode())
    shown = b""
    with subprocess.Popen(srun, stdin=terminal, stdout=terminal, stderr=terminal, cwd=directory) as shell:
        os.close(terminal)
        with open(keyboard, "rb", 0) as screen, contextlib.suppress(OSError):  # Reading fails once srun has ended.
            while True:
                shown += screen.read(4096)
    assert shell.returncode == 0, shown
    return shown.decode()


def test_commands_in_an_interactive_shell(tmp_path):
    commands = "python count.py && mpiexec -n 2 python count.py && python -m treedecode demo --ranks=3 --tokens=200"
    for options in ("-n4 --mpi=none", "-n4 -N2 --mpi=pmi2"):
        shown = typed_in_a_shell(options, commands, tmp_path)
        assert (shown.count("engine of 1"), shown.count("engine of 2")) == (1, 2)
        assert "3 rank(s)" in shown

    # Ranks that srun starts from such a shell inherit its variables, but they are real ranks.
    commands = "srun --overlap -n2 --mpi=pmi2 python count.py; ! srun --overlap -n2 --mpi=none python count.py"
    shown = typed_in_a_shell("-n4", commands, tmp_path)
    assert shown.count("engine of") == shown.count("engine of 2") == 2
    assert "launcher does not match the MPI library: srun started 2" in shown


@pytest.mark.slow
def test_each_question_is_answered_once_across_two_requeues(job, tmp_path):
    pytest.importorskip("msgspec")
    from models.asking import is_stock_answer, save_chat_model, story

    def answered():
        return (tmp_path / "answers.jsonl").read_text().splitlines() if (tmp_path / "answers.jsonl").exists() else []

    save_chat_model(tmp_path / "model")
    questions = [f"What is word {number}?" for number in range(200)]
    (tmp_path / "book.txt").write_text(text := story(200))
    (tmp_path / "questions.txt").write_text("\n".join(questions))
    flags = "--model=model", "--context=book.txt", "--prompts=questions.txt", "--output=answers.jsonl", "--device=cpu"
    log = job("slurm.sbatch", "--nodes=2", "generate", *flags, "--max-new-tokens=40")
    for run_number in (1, 2):
        eventually(lambda count=run_number: log().count("of them answered before") == count, 240)
        before = len(answered())
        eventually(lambda before=before: len(answered()) > before, 120)
        warn_of_the_time_limit()
    assert_ends_well(300)
    assert log().count("Requeuing") == 2
    rows = sorted(map(json.loads, answered()), key=lambda row: row["id"])
    for question, row in zip(questions, rows, strict=True):
        assert len(row["text"]) == 40
        assert is_stock_answer(text, question, row["text"]), row
