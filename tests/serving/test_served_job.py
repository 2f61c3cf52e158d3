"""A model server on several ranks, with a tiny model: many clients at once, checkpoints, and failures."""

import collections
import functools
import itertools
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import soaked_server
import torch
from jobs import cached_tokens, model_server
from mock_ranks import TOKENIZER, VOCABULARY
from models.tiny import new_model
from processes import cpu_seconds, descendants, has_ended, rank_pids
from support import DEVICES, command_line, eventually, used_bytes

import treedecode

SOAK_SECONDS = float(os.environ.get("TREEDECODE_TEST_SOAK_SECONDS", "5"))
ANSWER_TOKENS, CLIENTS = 140, 16
stock = functools.cache(lambda: new_model("llama", vocab_size=VOCABULARY, head_dim=128))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    stock().save_pretrained(folder)
    TOKENIZER.save_pretrained(folder)
    return folder


def question(document, number):
    """Questions about one document share their beginning."""
    parts = np.random.default_rng(document).integers(256, size=40 * document**2), [10 + number] * (1 + 9 * number)
    return tuple(np.concatenate(parts).tolist())


@functools.cache
def greedy(prompt, count=ANSWER_TOKENS):
    """Returns the log-probability of each token, which tells more than its text."""
    keywords = {"max_new_tokens": count, "return_dict_in_generate": True, "output_logits": True}
    ids = torch.tensor([prompt])
    logits = stock().generate(ids, attention_mask=torch.ones_like(ids), **keywords).logits
    return torch.cat(logits).log_softmax(1).amax(1).tolist()


def ask(job, prompt, count=8, **fields):
    return job.complete(list(prompt), count, logprobs=0, ignore_eos=True, **fields)


def assert_is_greedy(answer, prompt, count=8):
    assert answer.choices[0].logprobs.token_logprobs == pytest.approx(greedy(prompt, count), abs=1e-3)


def act_as_a_client(job, sampled, deadline, seed):
    """Returns how often it has done what."""
    rng, done = np.random.default_rng(seed), collections.Counter()
    bad_fields = [{"logit_bias": {VOCABULARY: 1}}, {"stop_token_ids": [-1]}, {"n": 10**6}, {"suffix": "x"}]
    for kind in itertools.islice(itertools.cycle(("whole", "cancelled", "bad", "sampled", "choices")), seed, None):
        prompt, count = question(*rng.integers(4, size=2)), int(rng.choice([1, 7, ANSWER_TOKENS, ANSWER_TOKENS]))
        expected, salt = pytest.approx(greedy(prompt)[:count], abs=1e-3), f"user {rng.integers(2)}"
        if kind == "bad":
            with pytest.raises(openai.BadRequestError):
                ask(job, prompt, **rng.choice(bad_fields))
        elif kind == "cancelled":
            with ask(job, prompt, ANSWER_TOKENS, stream=True, cache_salt=salt) as stream:
                found = [x.choices[0].logprobs.token_logprobs[0] for x in itertools.islice(stream, rng.integers(9))]
            assert found == pytest.approx(greedy(prompt)[: len(found)], abs=1e-3)
        elif kind == "sampled":
            assert sample(job, number := int(rng.integers(len(sampled)))) == sampled[number]
        else:
            choices = ask(job, prompt, count, n=3 if kind == "choices" else 1, cache_salt=salt).choices
            assert all(choice.logprobs.token_logprobs == expected for choice in choices)
        done[kind] += 1
        if time.monotonic() > deadline:
            break
    return done


def sample(job, number):
    fields = {"temperature": 0.7, "seed": number, "top_k": 5, "presence_penalty": 0.5}
    return ask(job, question(number, 0), 20, **fields).choices[0].logprobs.tokens


def is_empty_without_its_prefixes(job):
    job.complete(soaked_server.FORGET, 0)
    with treedecode.connect(job.endpoint) as store:
        return not any(used_bytes(store)) and store.stats()["sequences"] == 1  # That one gives the geometry.


@pytest.mark.timeout(SOAK_SECONDS + 400)
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("nodes", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_soak(folder, tmp_path, preloaded_for, device, nodes):
    flags = f"--device={device}", "--cache-size=2MiB", "--chunk-tokens=128", f"--ranks-per-node={4 - nodes}"
    checkpoints = f"--state-dir={tmp_path}", "--checkpoint-every=3"
    for prompt in itertools.starmap(question, itertools.product(range(4), repeat=2)):
        greedy(prompt)
    start = {"program": [soaked_server.__file__], "preloaded": preloaded_for(device)}
    with model_server(tmp_path, 3, folder, *flags, *checkpoints, **start) as job:
        sampled = [sample(job, number) for number in range(3)]
        client = functools.partial(act_as_a_client, job, sampled, time.monotonic() + SOAK_SECONDS)
        with ThreadPoolExecutor(CLIENTS) as pool:
            done = sum(pool.map(client, range(CLIENTS)), collections.Counter())
        eventually(lambda: job.metric("num_requests_running") + job.metric("num_requests_waiting") == 0)
        print(f"{dict(done)}, {job.metric('num_preemptions_total'):.0f} pauses")
        assert job.metric("num_preemptions_total") > 0
        assert job.metric("prefix_cache_hits_total") > 0
        eventually(lambda: is_empty_without_its_prefixes(job))


def open_streams(job, count):
    streams = [iter(ask(job, question(1, number), 5000, stream=True)) for number in range(count)]
    for stream in streams:
        next(stream)
    return streams


def test_a_requeued_job_has_the_prefixes_and_a_killed_rank_fails_every_request(folder, tmp_path):
    flags, prompt = (f"--state-dir={tmp_path}", "--restore", "--max-num-seqs=2"), question(3, 1)
    with model_server(tmp_path, 1, folder, *flags) as job:
        assert cached_tokens(ask(job, prompt, cache_salt="a secret")) == 0
        (stream,) = open_streams(job, 1)
        command_line("stop", cwd=tmp_path)
        with pytest.raises(openai.APIError, match="has stopped"):
            list(stream)
        log = job.mpirun.communicate(timeout=60)[0]
        assert job.mpirun.returncode == 0
        assert job.client.api_key not in log
    assert not any(b"a secret" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())

    with model_server(tmp_path, 3, folder, *flags, "--ranks-per-node=2") as job:
        assert_is_greedy(answer := ask(job, prompt, cache_salt="a secret"), prompt)
        assert (cached_tokens(answer), cached_tokens(ask(job, prompt))) == (len(prompt) - 1, 0)

        processes = descendants(job.mpirun.pid)
        time.sleep(0.5)
        busy = cpu_seconds(processes)
        time.sleep(1)
        assert cpu_seconds(processes) - busy < 0.3  # Idle ranks sleep.

        with ThreadPoolExecutor(3) as pool:
            requests = [pool.submit(list, stream) for stream in open_streams(job, 2)] + [pool.submit(ask, job, prompt)]
            eventually(lambda: job.metric("num_requests_waiting") == 1)
            os.kill(rank_pids(job.mpirun.pid)[2], signal.SIGKILL)
            assert all(isinstance(request.exception(timeout=5), openai.APIError) for request in requests)
        eventually(lambda: all(map(has_ended, processes)))
