"""`treedecode plan` and the profiles."""

import dataclasses

import pytest
from support import ROOT, command_line, filled, refused, run, used_bytes

import treedecode
from treedecode.planning import prediction, profile, shape
from treedecode.sizes import parse_tokens

LLAMA, H100 = shape.BUILT_IN["llama-3.1-8b"], (ROOT / "cluster" / "bridges2-h100.toml").read_text()


def test_a_million_tokens_on_h100s():
    output = command_line("plan", "--model=llama-3.1-8b", "--tokens=1M", "--cluster=bridges2-h100")
    for part in ("ranks needed: 3; planned: 3", "42.7 GiB of cache", "position limit", "--gres=gpu:h100-80:3"):
        assert part in output
    assert output.count("predicted") == 3
    assert "--dtype" not in output


def test_v100s_get_float16_and_a_shared_node():
    line = command_line("plan", "--model=llama-3.1-8b", "--tokens=128k", "--cluster=bridges2-v100").splitlines()[-1]
    assert "--gres=gpu:v100-32:2 --ntasks-per-node=2 launch/bridges2-shared.sbatch" in line
    assert "--dtype float16 --cache-dtype float16" in line


def test_what_outgrows_a_shared_node_gets_a_whole_one():
    chosen, needed = prediction.choose(LLAMA, profile.load("bridges2-v100"), 400_000, "float16", None)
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
    assert shape.of_config(transformers.LlamaConfig(**sizes, max_position_embeddings=131072)) == LLAMA
    mixture = shape.of_config(transformers.GptOssConfig())
    assert mixture.windows[:2] == (128, None)
    assert mixture.used_parameters == pytest.approx(5.1e9, rel=0.02)  # as its model card has it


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
        ("weights must fit", LLAMA._replace(parameters=70 * 10**9), 10, None),
        ("--tokens", LLAMA, 10**9, None),
        ("--ranks 5 .* try 1, 2, 3, 4, 8, 16", LLAMA, 10, 5),
    ]:
        with refused(naming=cause):
            prediction.choose(sizes, h100, tokens, "bfloat16", ranks)
    with refused(naming="one of bridges2-cpu"):
        profile.load("bridges")
    assert "--hosts must" in run([ROOT / "cluster" / "local.sh", "--hosts", "two"], succeeds=False)
