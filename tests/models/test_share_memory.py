"""A rank needs memory for its share of the weights only. The ranks run this file as their program."""

import gc
import os
import re
import resource
import shutil
import sys
import threading
from pathlib import Path

import pytest
import torch
from support import ROOT, refused, run
from tiny import new_model

import treedecode
from treedecode.service import launcher
from treedecode.transformers import Document, load

pytestmark = pytest.mark.slow
SIZES = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 12, "vocab_size": 8192}
HEADS = {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 64}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 512}
FILES = ("one-file", "several-files")
PROMPT = list(range(5, 45))


@pytest.fixture(scope="module", params=["llama", "qwen3_moe"])
def job(request, tmp_path_factory, preloaded):
    """Returns what four ranks have printed, and the stock model's answer."""
    folder, changes = tmp_path_factory.mktemp("models"), {} if request.param == "llama" else EXPERTS
    model = new_model(request.param, **SIZES, **HEADS, **changes, initializer_range=0.02)
    model.save_pretrained(folder / "one-file")
    model.save_pretrained(folder / "several-files", max_shard_size="100MB")
    new_model(request.param, **changes).save_pretrained(folder / "tiny")
    answer = model.generate(torch.tensor([PROMPT]), max_new_tokens=3)[0, -3:].tolist()
    size, path = sum(weight.nbytes for weight in model.parameters()), f"{ROOT}:{ROOT / 'tests'}"
    command = launcher.mpirun(4, *preloaded, __file__, folder, size)
    yield run(command, PYTHONPATH=f"{path}:{os.environ['PYTHONPATH']}"), answer
    shutil.rmtree(folder)


def test_loading_adds_little_more_than_a_share(job):
    output, _ = job
    held, added = ([float(share) for share in re.findall(rf"{word} (\S+) ", output)] for word in ("holds", "added"))
    print(f"held {held}, added {added}")
    assert len(held) == len(added) == 4
    assert 0.24 < min(held) <= max(held) < 0.3
    assert 0.2 < min(added) <= max(added) < 0.4


@pytest.mark.parametrize("files", FILES)
def test_a_model_runs_under_a_cap_that_it_exceeds(job, files):
    output, answer = job
    assert output.count(f"{files} answered {answer}") == 4


def status(field):
    return int(re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) << 10


def measure(engine, folder, size):
    seen, loaded = [status("RssAnon")], threading.Event()

    def watch():
        while not loaded.wait(0.002):
            seen.append(status("RssAnon"))

    (watcher := threading.Thread(target=watch, daemon=True)).start()
    model = load(folder, engine)
    loaded.set()
    watcher.join()
    held = sum(weight.untyped_storage().nbytes() for weight in model.parameters())
    added = max(*seen, status("RssAnon")) - seen[0]
    print(f"holds {held / size:.4f} of the weights, and added {added / size:.4f} of their size")


def capped(engine, folder, cap):
    gc.collect()  # This frees the last model.
    resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
    with Document(load(folder, engine), engine) as document:
        print(f"{folder.name} answered {list(document.generate(PROMPT, max_new_tokens=3))}")
    with refused(naming="cannot load the model"):
        load(folder, engine, weights="replicated")


if __name__ == "__main__":
    models, size = Path(sys.argv[1]), int(sys.argv[2])
    with treedecode.Engine(device="cpu", cache_size="64MiB") as engine:
        with Document(load(models / "tiny", engine), engine) as warm_up:  # This does the lazy imports.
            list(warm_up.generate(PROMPT, max_new_tokens=2))
        cap = status("VmData") + int(0.6 * size)  # It is set from here, so whatever a load leaves behind counts too.
        measure(engine, models / "one-file", size)
        for files in FILES:
            capped(engine, models / files, cap)
