"""`load` on an engine's ranks gives what the stock model gives. test_under_mpirun.py starts these."""

import shutil
import tempfile

import long_context
import numpy as np
import pytest
import torch
from support import DEVICES, ROOT, barrier, contents, filled, refused
from tiny import FAMILIES, fixture_model, new_model, prompt

import treedecode
from treedecode.comm.shares import shares_of
from treedecode.comm.world import world
from treedecode.engine.engine import rank_of
from treedecode.engine.partition import Partition
from treedecode.models.recognition import FUSED_TYPES
from treedecode.transformers import Document, attach, load, verify

pytestmark = pytest.mark.mpi
LAYOUTS = ("node", "all")


@pytest.fixture(scope="module", params=DEVICES)
def flags(request, world_flags):
    return world_flags(request.param)


@pytest.fixture(scope="module")
def engine(flags):
    with treedecode.Engine(**flags) as engine:
        yield engine


@pytest.fixture
def folder():
    """All ranks get the same one."""
    barrier(world())
    path = world().bcast(None if world().rank else tempfile.mkdtemp())
    yield path
    barrier(world())
    if not world().rank:
        shutil.rmtree(path)


def saved(family, folder, device, **changes):
    stock = new_model(family, **changes)
    for name, weight in stock.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(weight, std=0.1)
    if not world().rank:
        stock.save_pretrained(folder)
    barrier(world())
    return stock.to(device)


def answer(document, ids):
    steps = [(token, document.logits.clone()) for token in document.generate(ids, max_new_tokens=6)]
    return [token for token, _ in steps], torch.cat([logits for _, logits in steps])


def assert_answers_as(stock, document, ids):
    expected = stock.generate(ids, max_new_tokens=6, return_dict_in_generate=True, output_logits=True)
    tokens, logits = answer(document, ids)
    assert tokens == expected.sequences[0, -6:].tolist()
    torch.testing.assert_close(logits, torch.cat(expected.logits), rtol=0, atol=1e-3)
    assert len(set(world().allgather(logits.cpu().numpy().tobytes()))) == 1


@pytest.mark.by_family
@pytest.mark.parametrize("weights", LAYOUTS)
@pytest.mark.parametrize("family", [*FAMILIES, "qwen3_moe"])
def test_each_family(engine, folder, family, weights, caplog):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32} if family == "qwen3_moe" else {}
    stock, model = saved(family, folder, engine.device, **experts), load(folder, engine, weights=weights)
    with Document(model, engine, chunk_tokens=100) as document, caplog.at_level("INFO", "treedecode"):
        assert_answers_as(stock, document, prompt(150, device=engine.device))
    assert ("decoding in a CUDA graph" in caplog.text) == (engine.device != "cpu")
    assert ("with the fused step" in caplog.text) == (family in FUSED_TYPES)


@pytest.mark.by_family
@pytest.mark.parametrize("family", long_context.FAMILIES)
def test_long_context_families_and_their_documents(flags, folder, family, little_slack):
    """One rank stores the document. All ranks go on from it with cut weights, and store it for another layout."""
    stock, cached = long_context.new_model(family), []
    asked = [torch.hstack([prompt(200), prompt(count, seed=count)]) for count in (3, 4, 5)]
    flags = flags | {"cache_size": "64MiB", "state_dir": f"{folder}/state", "restore": True}
    if not world().rank:
        stock.save_pretrained(folder)
        with treedecode.Engine(world().Split(0), **flags) as alone, Document(stock, alone, name="kept") as document:
            document.generate(asked[0], max_new_tokens=1)
    else:
        world().Split(1)
    barrier(world())
    for ids, weights in zip(asked[1:], LAYOUTS, strict=True):
        with treedecode.Engine(**flags) as engine:
            model, ids = load(folder, engine, weights=weights), ids.to(engine.device)
            with Document(model, engine, name="kept", chunk_tokens=70) as document:
                cached.append(long_context.assert_answers_as_one_pass(stock.to(engine.device), document, ids))
                assert long_context.assert_answers_as_one_pass(stock, document, ids.flip(1)[:, :150]) == 0
                document.generate(ids, max_new_tokens=1)
    assert min(cached) > 140


@pytest.mark.parametrize("weights", LAYOUTS)
def test_generate_and_plain_calls(engine, folder, weights):
    stock, model = saved("qwen2", folder, engine.device), load(folder, engine, weights=weights)
    ids = prompt(70, rows=2, device=engine.device)
    mask = (torch.arange(70, device=engine.device) >= torch.tensor([[0], [30]], device=engine.device)).long()
    with attach(model, engine) as cache:
        keywords = {"attention_mask": mask, "max_new_tokens": 5, "num_beams": 2}
        assert torch.equal(model.generate(ids, past_key_values=cache, **keywords), stock.generate(ids, **keywords))
    with attach(model, engine) as cache, torch.no_grad():
        torch.testing.assert_close(model(ids, past_key_values=cache).logits, stock(ids).logits, rtol=0, atol=1e-3)


def test_copies_divide_a_chunk(engine, folder):
    stock, model, seen = saved("llama", folder, engine.device), load(folder, engine, weights="node"), []
    hook = model.model.layers[0].register_forward_hook(lambda _, __, hidden: seen.append(hidden.shape[1]))
    with Document(model, engine) as document, hook:
        assert_answers_as(stock, document, prompt(200, device=engine.device))
    is_first_part = world().size == 1 or model.partition.share.part == 0  # A lone rank's model is not cut.
    assert sum(world().allgather(max(seen) * is_first_part)) == 200


@pytest.mark.parametrize("weights", LAYOUTS)
def test_a_chunk_of_many_megabytes(engine, folder, weights):
    """On GPUs its sums and exchanges go in several pieces, beside the products."""
    if engine.device == "cpu":
        pytest.skip("needs a GPU")
    sizes = {"hidden_size": 1024, "head_dim": 256, "max_position_embeddings": 8192, "initializer_range": 0.02}
    stock = saved("llama", folder, engine.device, attention_bias=True, **sizes)
    with Document(load(folder, engine, weights=weights), engine, chunk_tokens=4500) as document:
        assert_answers_as(stock, document, prompt(5000, device=engine.device))


def test_score(engine, folder):
    stock, ids = saved("llama", folder, engine.device), prompt(150, device=engine.device)
    with torch.no_grad():
        expected = stock(ids).logits[0, :-1].log_softmax(1).gather(1, ids[0, 1:, None])[:, 0]
    with Document(load(folder, engine), engine, chunk_tokens=64) as document:
        for start in (1, 100, 150, 2):
            torch.testing.assert_close(document.score(ids, start=start), expected[start - 1 :], rtol=0, atol=1e-3)


@pytest.mark.parametrize("cache_dtype", [None, "int8"])
def test_a_named_document_is_reused_under_every_layout(flags, folder, cache_dtype):
    cached, kept = [], []
    for weights in ("all", "replicated", "node", "all"):
        with treedecode.Engine(**flags | {"cache_size": None}, state_dir=f"{folder}/state", restore=True) as engine:
            if not cached:
                saved("gpt_oss", folder, engine.device)
            ids, model = prompt(300, device=engine.device), load(folder, engine, weights=weights)
            with Document(model, engine, name="kept", cache_dtype=cache_dtype) as document:
                counts = []
                list(document.generate(ids, max_new_tokens=2, progress=lambda done, _, to=counts: to.append(done)))
                cached.append(counts[0])
            kept.append(engine.open("kept").read(1, 0, 299))
    assert cached == [0, 299, 299, 299]
    assert all(np.array_equal(each, kept[0]) for each in kept)


def cached_tokens(model, engine, name, ids):
    counts = []
    with Document(model, engine, name=name) as document:
        list(document.generate(ids, max_new_tokens=2, progress=lambda done, _: counts.append(done)))
        return counts[0], document.logits.clone()


@pytest.mark.parametrize("weights", LAYOUTS)
def test_a_document_of_format_1_is_reused(flags, folder, weights):
    stock, ids = fixture_model(), torch.arange(5, 45)[None]
    if not world().rank:
        stock.save_pretrained(folder)
        new_model("llama").save_pretrained(f"{folder}/other")
        shutil.copytree(ROOT / "tests" / "data" / "document-format-1", f"{folder}/state")
    barrier(world())
    expected = stock.generate(ids, max_new_tokens=2, return_dict_in_generate=True, output_logits=True).logits[-1]
    with treedecode.Engine(**flags, state_dir=f"{folder}/state", restore=True) as engine:
        with refused(naming="other weights"):
            cached_tokens(load(f"{folder}/other", engine, weights=weights), engine, "report", ids)
        cached, logits = cached_tokens(load(folder, engine, weights=weights), engine, "report", ids)
    assert cached == 39
    torch.testing.assert_close(logits.cpu(), expected, rtol=0, atol=1e-3)


def test_a_checkpoint_is_restored_onto_the_models_mesh(flags, folder, rng):
    heads, ids = world().size, prompt(300)
    saved("llama", folder, "cpu", num_attention_heads=2 * heads, num_key_value_heads=heads, hidden_size=16 * heads)
    flags = flags | {"state_dir": f"{folder}/state"}
    with treedecode.Engine(**flags) as engine:
        _, expected = cached_tokens(load(folder, engine, weights="replicated"), engine, "text", ids)
        filled(engine, rng, 10, kv_heads=heads, name="even")
        other = contents(filled(engine, rng, 200, kv_heads=heads + 1, name="other"))
    for _ in range(2):  # The second round reads what was written from two meshes.
        with treedecode.Engine(**flags) as engine:
            model, rank = load(folder, engine, weights="all"), rank_of(engine)
            mesh = model.partition.mesh if heads > 1 else rank.mesh
            rank.run_transfer(rank.storage.claim_checkpoints(True, mesh))
            meshes = [rank.catalog.get(rank.catalog.find(name)).mesh for name in ("even", "other")]
            assert (mesh.head_groups, meshes) == (heads, [mesh, rank.mesh])
            cached, logits = cached_tokens(model, engine, "text", ids)
            assert (cached, contents(engine.open("other"))) == (299, other)
        torch.testing.assert_close(logits, expected, rtol=0, atol=1e-3)


def test_verifying_counts_only_the_heads_of_a_share(flags, folder, monkeypatch):
    heads = world().size
    saved("llama", folder, "cpu", num_attention_heads=2 * heads, num_key_value_heads=heads, hidden_size=16 * heads)
    # A rank has one KV head in each of two layers, and two query heads. A key and its value take 128 bytes.
    needed = 1.5 * heads * 100 * (2 * 128 + 2 * 128 + 2 * 16 * verify.STOCK_CHUNK_TOKENS)
    with (
        treedecode.Engine(**flags | {"device": "cpu", "combine": None}) as engine,
        Document(load(folder, engine, weights="all"), engine) as document,
    ):
        document.generate(prompt(100), max_new_tokens=1)
        for free, fits in [(needed + 1, True), (needed - 1, False)]:
            monkeypatch.setattr(verify, "free_host_memory", lambda free=free: free)
            assert verify.stock_fits(document.cache) == fits
        errors = world().allgather(verify.attention_error(document.cache)[0])
    assert 0 < min(errors) == max(errors) < 1e-4


def replaying(engine, seq):
    """Returns a function that replays a planned step's graph."""
    step, graph, x = engine.planned_step(seq, 1), torch.cuda.CUDAGraph(), torch.ones(1, 1, 16, device=engine.device)
    with torch.cuda.graph(graph):
        step.run(x, x, x)

    def replay():
        with step.plan([seq]):
            graph.replay()
        torch.cuda.synchronize()

    return replay


@pytest.mark.parametrize("collective", ["merge", "sum", "graph"])
def test_a_rank_that_stays_away_is_named(flags, collective):
    if (absent := world().size - 1) == 0 or (collective, flags["device"]) == ("graph", "cpu"):
        pytest.skip("needs two ranks, and a GPU for a graph")
    barrier(world())
    with treedecode.Engine(**flags | {"rank_timeout": 4}) as engine:
        nodes, message = rank_of(engine).topology.node_of, None
        partition = Partition(engine, "all", shares_of("all", nodes, 1))
        seq, x = partition.create(1, head_dim=16, dtype="float32"), np.ones((1, 1, 16), np.float32)
        seq.append(x, x)
        calls = {"merge": lambda: seq.attend(x), "sum": lambda: partition.sum(torch.ones(64).to(engine.device)).cpu()}
        join = calls.get(collective) or replaying(engine, seq)
        barrier(world())
        try:
            if world().rank != absent:
                join()
                seq.length()  # On a GPU, the next call reports the failure.
        except treedecode.Unavailable as error:
            message = str(error)
        barrier(world())
        messages = world().allgather(message)[:absent]  # All ranks judge alike, so that a failure cannot hang the job.
    for node, message in zip(nodes, messages, strict=False):
        culprit = absent if node == nodes[absent] else f"{nodes.index(nodes[absent])} or its node"
        assert f"rank {culprit} did not take part" in str(message), messages


def test_what_is_refused(engine, folder):
    saved("llama", folder, engine.device)
    for cause, keywords in [("weights", {"weights": "half"}), ("device_map", {"device_map": "auto"})]:
        with refused(naming=cause):
            load(folder, engine, **keywords)
    with refused(naming=r"takes .* it needs"):
        load(folder, engine, num_hidden_layers=2, vocab_size=1 << 34, weights="replicated")
    if world().size > 1:
        with refused(naming="needs the whole model"):
            load(folder, engine, weights="all").save_pretrained(folder)
        with refused(naming="cannot be cut exactly.*use_safetensors"):
            load(folder, engine, weights="all", use_safetensors=True)
        assert not hasattr(load(folder, engine, use_safetensors=True), "partition")
