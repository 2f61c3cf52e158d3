"""The real sbatch scripts under a real Slurm."""

import os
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
    monkeypatch.setenv("OMP_WAIT_POLICY", "passive")  # each host takes this machine's cores for its own
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")

    def submit(script, options, *arguments):
        log = tmp_path / "job.log"
        log.touch()
        run(["sbatch", f"--output={log}", *options.split(), ROOT / "launch" / script, *arguments], tmp_path)
        return log.read_text

    return submit


def warn_of_the_time_limit():
    subprocess.run(["scancel", "--batch", "--signal=USR1", "1"], check=True)


def ended_well():
    state = re.search(r"JobState=(\w+)", run(["scontrol", "show", "job", "1"]))[1]
    assert state != "FAILED"
    return state == "COMPLETED"


def test_a_service_outlives_its_time_limit(job, tmp_path, rng):
    log = job("bridges2-cpu.sbatch", "--nodes=2", "serve", "--device=cpu", "--host=10.77.0.1")
    endpoint = tmp_path / "treedecode-endpoint.json"
    eventually(endpoint.exists, 60)
    with treedecode.connect(endpoint) as store:
        ranks = store.stats()["ranks"]
        assert [rank["host"] for rank in ranks] == ["n1", "n1", "n2", "n2"]
        if len(os.sched_getaffinity(0)) > 1:
            assert os.sched_getaffinity(ranks[0]["pid"]).isdisjoint(os.sched_getaffinity(ranks[1]["pid"]))
        with open(f"/proc/{ranks[3]['pid']}/environ") as variables:
            assert f"TREEDECODE_KERNEL_CACHE={tmp_path}/" in variables.read()
        held = contents(filled(store, rng, 1000, layers=2, name="kept"))
    warn_of_the_time_limit()
    eventually(lambda: "restored 1 sequence" in log() and endpoint.exists(), 120)
    with treedecode.connect(endpoint) as store:
        assert contents(store.open("kept")) == held
    command_line("stop", cwd=tmp_path)
    eventually(ended_well)


def test_a_prefill_goes_on_in_the_next_job(job, tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**sizes, vocab_size=384, max_position_embeddings=10_000, eos_token_id=None)
    for part in (transformers.LlamaForCausalLM(config), transformers.ByT5Tokenizer()):
        part.save_pretrained(tmp_path / "a model")
    flags = "--model=a model", f"--context={ROOT}/tests/data/story.txt", "--prompt=Who? $(id)", "--chunk-tokens=32"
    log = job("slurm.sbatch", "--nodes=2", "generate", *flags, "--max-new-tokens=1", "--device=cpu")
    eventually(lambda: "prefill: " in log(), 120)
    warn_of_the_time_limit()
    eventually(ended_well, 120)
    first, second = (int(count.replace(",", "")) for count in re.findall(r"([\d,]+) of them cached", log()))
    assert first == 0 < second < 9000
    assert log().count("generated 1 tokens") == 1


def test_the_scaling_benchmark_and_the_planned_lines(job, tmp_path):
    job("bridges2-shared.sbatch", "--ntasks-per-node=3", "bench", "--tokens=64", "--repeats=3", "--device=cpu")
    for profile in (ROOT / "cluster").glob("*.toml"):
        line = command_line("plan", "--model=llama-3.1-8b", "--tokens=30000", f"--cluster={profile}").splitlines()[-1]
        assert "to start at" in run(["sbatch", "--test-only", *shlex.split(line)[1:]], ROOT)
    eventually(ended_well, 60)
    assert {path.name for path in (tmp_path / "treedecode-1").iterdir()} == {"combine-2.tsv", "combine-3.tsv"}
