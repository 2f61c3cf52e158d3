"""`treedecode plan` and the profiles."""

import dataclasses

import pytest
from support import ROOT, command_line, filled, refused, run, used_bytes

import treedecode
from treedecode.comm.shares import LAYOUTS, shares_of
from treedecode.planning import prediction, profile, shape
from treedecode.sizes import parse_tokens

LLAMA, H100 = shape.BUILT_IN["llama-3.1-8b"], (ROOT / "cluster" / "bridges2-h100.toml").read_text()


def test_a_million_tokens_on_h100s():
    output = command_line("plan", "--model=llama-3.1-8b", "--tokens=1M", "--cluster=bridges2-h100")
    for part in ("ranks needed: 3; planned: 3", "42.7 GiB of cache", "position limit", "--gres=gpu:h100-80:3"):
        assert part in output
    assert output.count("predicted") == 3
    assert "--dtype" not in output
    assert all(f"  {layout}: needs 3 rank(s) on 1 node(s); on 3, " in output for layout in LAYOUTS)
    assert " --weights node " in output.splitlines()[-1]


def test_a_model_that_no_device_holds():
    h100 = profile.load("bridges2-h100")
    for billions, layout, nodes in [(70, "node", 1), (405, "all", 2)]:
        large = LLAMA._replace(parameters=billions * 10**9, active_parameters=billions * 10**9)
        chosen, _ = prediction.choose(large, h100, 100_000, "bfloat16", None)
        assert (chosen.weights, chosen.nodes) == (layout, nodes)
        assert prediction.smallest(dataclasses.replace(chosen, weights="replicated")) is None
        with refused(naming="weights must fit, but with --weights replicated"):
            prediction.choose(large, h100, 100_000, "bfloat16", None, "replicated")


def test_a_layer_costs_two_sums_and_a_merge_only_with_several_shards():
    h100 = profile.load("bridges2-h100")

    def exchanges(field, ranks, weights):
        """Counts a layer's exchanges that pay this latency."""
        plan = prediction.Plan(LLAMA, h100, 100_000, "bfloat16", ranks, weights)
        slower = dataclasses.replace(plan, profile=dataclasses.replace(h100, **{field: getattr(h100, field) + 1}))
        return round(1e6 * (slower.token_seconds() - plan.token_seconds()) / 32, 3)

    assert [exchanges("node_microseconds", ranks, "node") for ranks in (1, 8, 6)] == [0, 2, 3]
    assert [exchanges("network_microseconds", 16, weights) for weights in ("node", "all", "replicated")] == [1, 2, 1]
    assert exchanges("eager_layer_microseconds", 16, "node") == 0


def test_a_second_node_takes_half_of_a_prefills_work():
    free = dataclasses.replace(profile.load("bridges2-h100"), network_gb_per_s=1e12, node_gb_per_s=1e12)
    for weights in ("node", "replicated"):
        one, two = (prediction.Plan(LLAMA, free, 100_000, "bfloat16", n, weights).prefill_seconds() for n in (8, 16))
        assert two == pytest.approx(one / 2)


@pytest.mark.parametrize("weights", LAYOUTS)
def test_planned_shares_are_those_of_load(weights):
    for ranks in range(1, 34):
        plan = prediction.Plan(LLAMA, profile.load("bridges2-h100"), 1, "bfloat16", ranks, weights)
        share = shares_of(weights, [rank * plan.nodes // ranks for rank in range(ranks)], 8)[0]
        assert (plan.parts, plan.head_groups) == (share.parts, share.head_groups)


def test_v100s_get_float16_and_a_shared_node():
    line = command_line("plan", "--model=llama-3.1-8b", "--tokens=128k", "--cluster=bridges2-v100").splitlines()[-1]
    assert "--gres=gpu:v100-32:2 --ntasks-per-node=2 launch/bridges2-shared.sbatch" in line
    assert "--dtype float16 --cache-dtype float16" in line


def test_what_outgrows_a_shared_node_gets_a_whole_one():
    chosen, needed = prediction.choose(LLAMA, profile.load("bridges2-v100"), 400_000, "float16", None, "replicated")
    assert (needed, chosen.ranks) == (5, 8)
    assert chosen.launch_command.endswith("-N 1 launch/bridges2-v100.sbatch")
    all_peers = dataclasses.replace(chosen, profile=dataclasses.replace(chosen.profile, peer_group_size=8))
    assert chosen.attention_seconds() - all_peers.attention_seconds() == pytest.approx(12e-6)


def test_this_machine_is_the_default(tmp_path):
    transformers = pytest.importorskip("transformers")
    transformers.LlamaConfig(num_hidden_layers=1, vocab_size=100).save_pretrained(tmp_path)
    output = command_line("plan", f"--model={tmp_path}", "--tokens=1k")
    assert "on this machine" in output
    assert output.splitlines()[-1].startswith(f"treedecode generate --model {tmp_path} ")


def test_token_counts_as_people_write_them():
    for text, count in {"7": 7, "128k": 131072, "1.5M": 3 << 19, "120,000": 120000, "120_000": 120000}.items():
        assert parse_tokens("--tokens", text, 1 << 30) == count
    for text in ("", "0", "-1", "1.5", "1,5k", "128kb", "9999M"):
        with refused(naming="--tokens must be"):
            parse_tokens("--tokens", text, 1 << 30)


def test_planned_memory_is_what_a_store_takes(rng):
    small = LLAMA._replace(kv_heads=3, head_dim=72, value_dim=40, windows=(None, 9))
    with treedecode.spawn(3, device="cpu") as store:
        filled(store, rng, 5000, kv_heads=3, head_dim=72, value_dim=40, dtype="int8", layers=2)
        assert max(used_bytes(store)) == prediction.Plan(small, profile.load("local"), 5000, "int8", 3).cache_bytes


def test_the_shape_of_a_configuration():
    transformers = pytest.importorskip("transformers")
    sizes = {"intermediate_size": 14336, "vocab_size": 128256, "num_key_value_heads": 8}
    assert shape.from_config(transformers.LlamaConfig(**sizes, max_position_embeddings=131072)) == LLAMA
    mixture = shape.from_config(transformers.GptOssConfig())
    assert mixture.windows[:2] == (128, None)
    assert mixture.active_parameters == pytest.approx(5.1e9, rel=0.02)  # as its model card has it


def test_a_model_that_cannot_be_cut_is_replicated():
    transformers = pytest.importorskip("transformers")
    sizes, h100 = shape.from_config(transformers.OPTConfig()), profile.load("bridges2-h100")
    assert prediction.choose(sizes, h100, 1000, "bfloat16", 8)[0].weights == "replicated"
    with refused(naming="--weights all needs a model that can be cut: there is no tensor-parallel plan"):
        prediction.choose(sizes, h100, 1000, "bfloat16", 8, "all")


@pytest.mark.parametrize("name", profile.shipped_names())
def test_every_figure_has_a_source(name):
    fields, loaded = profile.tomllib.loads((profile.SHIPPED / f"{name}.toml").read_text()), profile.load(name)
    sources = fields.pop("sources")
    figures = [field for field in fields if not isinstance(getattr(loaded, field), str)]
    assert sorted(" ".join(sources).split()) == sorted(figures)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("ranks_per_node =", "rank_per_node =", "did you mean ranks_per_node"),
        ('"79GiB"', '"79 gigs"', "memory must be a size"),
        ("nodes = 10", "nodes = 0", "nodes must be"),
        ("read_gb_per_s = 3100", 'read_gb_per_s = "fast"', "read_gb_per_s must be"),
        ("whole_nodes = true", "", "whole_nodes is missing"),
        ("nodes = 10", "nodes = ", "line 5"),
        ("shared_ranks = 4", "", "given together"),
    ],
)
def test_a_mistyped_profile(tmp_path, old, new, cause):
    (tmp_path / "site.toml").write_text(H100.replace(old, new, 1))
    with refused(naming=cause):
        profile.load(str(tmp_path / "site.toml"))


def test_what_cannot_be_planned():
    h100 = profile.load("bridges2-h100")
    for cause, sizes, tokens, ranks in [
        ("weights must fit", LLAMA._replace(parameters=70 * 10**12), 10, None),
        ("--tokens", LLAMA, 10**9, None),
        ("--ranks 5 .* try 1, 2, 3, 4, 8, 16", LLAMA, 10, 5),
    ]:
        with refused(naming=cause):
            prediction.choose(sizes, h100, tokens, "bfloat16", ranks)
    with refused(naming="one of bridges2-cpu"):
        profile.load("bridges")
    assert "--hosts must" in run([ROOT / "cluster" / "local.sh", "--hosts", "two"], succeeds=False)


@pytest.mark.parametrize(
    ("family", "changes", "least"),
    [
        ("gpt_oss", {}, 18 * 8 * 64 * 4 * (2**17 + 128)),
        ("gemma3_text", {"num_hidden_layers": 34, "sliding_window": 1024}, 4 * 256 * 4 * (5 * 2**17 + 29 * 1024)),
        ("qwen3_5_text", {}, 8 * 4 * 256 * 4 * 2**17),
    ],
)
def test_long_context_caches_are_near_their_least(family, changes, least):
    """`least` is what the layers can see of 128K tokens."""
    sizes = shape.from_config(pytest.importorskip("transformers").AutoConfig.for_model(family, **changes))
    plan = prediction.Plan(sizes, profile.load("bridges2-h100"), 1 << 17, "bfloat16", 1)
    in_flight = sum(map(bool, sizes.retain or ())) * (4096 + 128) * plan.layout.page_bytes // 64
    assert least <= plan.cache_bytes - in_flight < 1.05 * least


def test_deepseek_is_planned_with_its_latent():
    sizes = shape.from_config(pytest.importorskip("transformers").DeepseekV3Config())
    plan = prediction.Plan(sizes, profile.load("bridges2-h100"), 48 << 10, "bfloat16", 16, "all")
    assert (plan.head_groups, sizes.kv_heads, sizes.head_dim, sizes.is_latent) == (1, 1, 576, True)
    assert plan.cache_bytes == 61 * 64 << 16  # A block holds 48 tokens.
