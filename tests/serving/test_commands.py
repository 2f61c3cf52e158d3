"""`treedecode serve`, and the commands that talk to a model server. They share one server with a tiny random model."""

import contextlib
import json
import os
import pty
import re
import select
import shutil
import signal
import socket
import string
import subprocess
import sys
import urllib.request
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from mock_ranks import VOCABULARY, byte_tokenizer, ids_of
from models.tiny import new_model
from support import CHILD_SECONDS, PAGES, ROOT, command_line, eventually, examples, run, started
from typer.testing import CliRunner

import treedecode
from treedecode.cli.main import app
from treedecode.cli.supervision import STOP_SIGNALS
from treedecode.service.protocol.endpoint import Endpoint
from treedecode.transformers.chat import encode_chat

TREEDECODE = sys.executable, "-m", "treedecode"
SERVE = *TREEDECODE, "serve", "--device=cpu", "--cache-size=128MiB"
TOKENIZER = byte_tokenizer(
    "{% for turn in messages %}<|im_start|>{{ turn.role + '\n' + turn.content }}<|im_end|>{% endfor %}"
    "<|im_start|>assistant\n{% if messages[-1].content.endswith('Think.') %}<think>{% endif %}"
)
DOCUMENT, LIMIT = "Zo\u00eb wrote this. " * 20 + "\n\nIt has two parts.", 100_000
CONTEXT = "--context=first.txt", "--context=second.txt"


def new_speaker():
    """It writes only letters, so it never ends an answer. Its sampling defaults must not reach the commands."""
    model = new_model("llama", vocab_size=VOCABULARY, max_position_embeddings=LIMIT)
    silent = torch.ones(VOCABULARY, dtype=torch.bool)
    silent[ids_of(string.ascii_uppercase)] = False
    model.lm_head.weight.data[silent] = 0
    model.generation_config.update(do_sample=True, temperature=2.0, top_k=2, repetition_penalty=5.0)
    return model


def read_until(descriptor, marker):
    seen = ""
    while not re.search(marker, seen):
        assert select.select([descriptor], [], [], CHILD_SECONDS)[0], seen
        data = os.read(descriptor, 4096)
        assert data, seen
        seen += data.decode()
    return seen


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("server"), new_speaker()
    for part in (model, TOKENIZER):
        part.save_pretrained(folder / "a model")
    for name, text in zip(("first.txt", "second.txt"), DOCUMENT.split("\n\n"), strict=True):
        (folder / name).write_text(text, encoding="utf-8")
    with started([*SERVE, "--model=a model"], folder, TREEDECODE_LOGIN_HOST="login7") as job:
        log = read_until(job.stdout.fileno(), r"ssh .*\n")
        found = Endpoint.read(folder / "treedecode-endpoint.json")
        address = f"{found.host}:{found.port}"
        yield SimpleNamespace(folder=folder, model=model, log=log, url=found.url, token=found.token, address=address)
        assert "stopped" in command_line("stop", cwd=folder)
        assert job.wait(CHILD_SECONDS) == 0


@pytest.fixture
def server(shared_server, monkeypatch):
    monkeypatch.chdir(shared_server.folder)
    for name in ("TREEDECODE_ENDPOINT", "TREEDECODE_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    return shared_server


def invoke(*arguments, status=0, stdin=None, **variables):
    """Runs a command in this process, which saves its start-up time."""
    handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    try:
        result = CliRunner().invoke(app, arguments, input=stdin, env=variables, catch_exceptions=False)
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    assert result.exit_code == status, result.output
    return result


def stock_answer(server, *texts):
    """The texts are the turns of the user and the assistant, one after the other."""
    turns = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    prompt = torch.tensor([encode_chat(TOKENIZER, turns)])
    tokens = server.model.generate(prompt, max_new_tokens=8, do_sample=False, repetition_penalty=1.0)
    return TOKENIZER.decode(tokens[0, prompt.shape[1] :])


def is_idle(server):
    request = urllib.request.Request(server.url.removesuffix("v1") + "metrics")
    request.add_header("Authorization", f"Bearer {server.token}")
    with urllib.request.urlopen(request, timeout=CHILD_SECONDS) as response:
        return b"num_requests_running 0.0" in response.read()


def test_the_server_says_how_to_reach_it(server):
    assert f'serving a model at {server.url}\nthe API key is the "token" in {server.folder}/treedecode-' in server.log
    port, node = re.search(r":(\d+)/", server.url)[1], re.escape(socket.gethostname())
    assert re.search(rf"  ssh -N -L {port}:127.0.0.1:{port} -J \S+@login7 \S+@{node}\n", server.log)
    assert server.token not in server.log
    assert f"serving a model at {server.url}" in invoke("status").stdout
    status = json.loads(invoke("status", "--json", "--endpoint", server.address, TREEDECODE_TOKEN=server.token).stdout)
    assert (status["url"], status["model"]) == (server.url, "a model")
    assert "belongs to a running service" in invoke("serve", status=1).stderr


def test_generate_answers_as_the_stock_model_without_loading_it(server):
    code = "import sys; sys.modules.update(torch=None, transformers=None); from treedecode.cli.main import app; app()"
    command = sys.executable, "-c", code, "generate", *CONTEXT, "--prompt=Who?", "--prompt=Think.", "--max-new-tokens=8"
    with socket.socket() as unused:  # A proxy that refuses every connection.
        unused.bind(("127.0.0.1", 0))
        proxy = {"http_proxy": f"http://127.0.0.1:{unused.getsockname()[1]}", "no_proxy": ""}
        done = subprocess.run(command, capture_output=True, text=True, env=os.environ | proxy, timeout=CHILD_SECONDS)
    answer, thought = (stock_answer(server, f"{DOCUMENT}\n\n{question}") for question in ("Who?", "Think."))
    assert (done.returncode, done.stdout) == (0, f"{answer}\n\n"), done.stderr
    assert f"reasoning: {thought}\n" in done.stderr
    assert int(re.findall(r"(\d+) of them cached", done.stderr)[1]) > len(DOCUMENT) / 2
    assert len(re.findall("generated 8 tokens.*, stopped by --max-new-tokens", done.stderr)) == 2


def test_every_form_of_endpoint_and_sampling(server):
    ask = "generate", *CONTEXT, "--prompt=When?", "--max-new-tokens=8"
    greedy = stock_answer(server, f"{DOCUMENT}\n\nWhen?") + "\n"
    assert invoke(*ask, "--model=a model/", "--endpoint=treedecode-endpoint.json", "--top-k=1").stdout == greedy
    assert invoke(*ask, "--endpoint", server.address, "--top-p=1e-9", TREEDECODE_TOKEN=server.token).stdout == greedy
    assert invoke(*ask, "--endpoint", server.url, TREEDECODE_API_KEY=server.token).stdout == greedy
    first, again, other = (invoke(*ask, "--temperature=1", f"--seed={seed}").stdout for seed in (1, 1, 2))
    assert other != first == again != greedy
    assert "set TREEDECODE_API_KEY" in invoke(*ask, "--endpoint", server.url, status=1).stderr
    assert "refused the API key" in invoke(*ask, status=1, TREEDECODE_API_KEY="wrong").stderr
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"--endpoint=http://127.0.0.1:{unused.getsockname()[1]}"
        assert "does not answer" in invoke(*ask, url, status=1, TREEDECODE_API_KEY="key").stderr
    assert "is not a URL" in invoke(*ask, "--endpoint=http://127.0.0.1:port", status=1, TREEDECODE_API_KEY="k").stderr


NOT_APPLICABLE = "--dtype=auto --weights=all --cache-dtype=int8 --chunk-tokens=4096 --device=cpu --max-model-len=9"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        *((flag, f"{flag.partition('=')[0]} does not apply") for flag in NOT_APPLICABLE.split()),
        ("--name=mine", "--name does not apply"),
        ("--verify", "--verify does not apply"),
        ("--endpoint=treedecode-endpoint.json --cache-size=1GiB", "has its own --cache-size"),
        ("--model=another", "has 'a model'"),
        ("--seed=1", "no effect on greedy decoding"),
        ("--ranks=1", "--model is needed"),
        (f"--max-new-tokens={LIMIT}", "maximum context length"),
    ],
)
def test_generate_ignores_no_flag(server, flags, message):
    assert message in invoke("generate", *CONTEXT, "--prompt=Who?", *flags.split(), status=1).stderr


def test_a_signal_stops_generate_and_its_request(server):
    with started([*TREEDECODE, "generate", *CONTEXT, "--prompt=Who?", "--max-new-tokens=90000"]) as child:
        read_until(child.stdout.fileno(), "cached\n[A-Z]{20}")
        child.terminate()
        assert "interrupted" in child.communicate(timeout=CHILD_SECONDS)[0]
    assert child.returncode == 75
    eventually(lambda: is_idle(server))


def test_a_piped_chat_remembers_its_turns(server):
    chat = "chat", "--context", "first.txt", "second.txt", "--max-new-tokens=8"
    first = stock_answer(server, f"{DOCUMENT}\n\nWho?")
    second = stock_answer(server, f"{DOCUMENT}\n\nWho?", first, "Zo\u00eb?")
    assert invoke(*chat, stdin="\ufeffWho?\r\n\nZo\u00eb?".encode()).stdout == f"{first}\n{second}\n"
    too_long = invoke(*chat, stdin=f"Who?\n{'x' * LIMIT}\nWhy?\n", status=1)
    assert too_long.stdout == f"{first}\n"
    assert f"the conversation is too long: the maximum context length is {LIMIT} tokens" in too_long.stderr
    assert "is not UTF-8" in invoke("chat", stdin=b"Zo\xeb?", status=1).stderr
    assert "cannot read the context" in invoke("chat", "--context=absent.txt", status=1).stderr
    assert "after one --context" in invoke("chat", *CONTEXT, "first.txt", status=1).stderr


def test_a_chat_in_a_terminal(server):
    keyboard, terminal = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    with subprocess.Popen([*TREEDECODE, "chat", *CONTEXT], **streams) as child, contextlib.ExitStack() as stack:
        for release in (child.kill, lambda: os.close(keyboard), lambda: os.close(terminal)):
            stack.callback(release)
        read_until(keyboard, "> ")
        for _ in range(2):
            os.write(keyboard, b"who?\n")
            read_until(keyboard, "[A-Z]{20}")
            child.send_signal(signal.SIGINT)
            read_until(keyboard, r"stopped\s+\S*> ")
            eventually(lambda: is_idle(server))
        os.write(keyboard, b"\x04")
        assert child.wait(CHILD_SECONDS) == 0


def test_the_docs_examples_that_need_a_server(server):
    programs = [code for page in PAGES for code in examples(page, "python") if "import openai" in code]
    assert programs
    for code in programs:
        assert run([sys.executable, "-c", code]).strip()


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_the_docs_request_with_curl(server):
    (command,) = (block for block in examples(ROOT / "docs" / "server.md", "sh") if block.startswith("curl "))
    output = run(["sh", "-c", command.replace("curl", "curl -s", 1)], URL=server.url, KEY=server.token, no_proxy="*")
    assert json.loads(output)["usage"]["completion_tokens"] == 100


def test_serve_without_a_model_passes_signals_on(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    endpoint = tmp_path / "treedecode-endpoint.json"
    with started([*SERVE, "--ranks=2", "--state-dir=my state"]) as job:
        eventually(endpoint.exists, CHILD_SECONDS)
        assert "runs no model" in invoke("chat", status=1).stderr
        with treedecode.connect() as store:
            assert len(store.stats()["ranks"]) == 2
            store.create(kv_heads=1, head_dim=1, dtype="float32", name="first")
            job.send_signal(signal.SIGUSR1)
            read_until(job.stdout.fileno(), "checkpoint")
            store.create(kv_heads=1, head_dim=1, dtype="float32", name="second")
        os.killpg(job.pid, signal.SIGINT)  # as Ctrl-C does
        assert job.wait(CHILD_SECONDS) == 0
    assert not endpoint.exists()
    with started([*SERVE, "--state-dir=my state", "--restore"]) as job:
        eventually(endpoint.exists, CHILD_SECONDS)
        with treedecode.connect() as store:
            assert sorted(store.names()) == ["first", "second"]
        job.kill()
        eventually(lambda: not endpoint.exists())


def test_a_signal_while_the_model_loads_ends_the_ranks_quietly(server, tmp_path):
    with started([*SERVE, f"--model={server.folder}/a model", "--api-key=the-key"], tmp_path) as job:
        children = Path(f"/proc/{job.pid}/task/{job.pid}/children")
        read_until(job.stdout.fileno(), "combine: ")
        arguments = Path(f"/proc/{int(children.read_text())}/cmdline").read_text()
        job.send_signal(signal.SIGINT)
        output = job.communicate(timeout=CHILD_SECONDS)[0]
    assert (job.returncode, "interrupted" in output, "BAD TERMINATION" in output) == (130, True, False)
    assert "--model" in arguments
    assert "the-key" not in arguments


def test_serve_fails_as_its_job_does(tmp_path):
    assert "needs a model" in invoke("serve", "--http-port=8000", status=1).stderr
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "cannot listen" in run([*SERVE, f"--port={taken.getsockname()[1]}"], tmp_path, succeeds=False)
