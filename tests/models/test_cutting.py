"""Models whose weights are cut, with threads for ranks."""

import copy
import functools
import json
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import long_context
import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file

from treedecode.comm.shares import Share, shares_of
from treedecode.errors import InvalidRequest
from treedecode.models import probe
from treedecode.models.checkpoint import Checkpoint
from treedecode.models.cut_model import check_runs, cut_model, fill_randomly, owned_pieces, read_weights
from treedecode.models.cuts import CannotCut, plan_cuts
from treedecode.models.families import ADDITIONS
from treedecode.transformers.attention import cache_keyword
from treedecode.transformers.fingerprint import MODULUS, Fingerprint
from treedecode.transformers.loading import auto_class

EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
CHANGES = {family: {} for family in tiny.FAMILIES} | {
    "llama": {"attention_bias": True, "mlp_bias": True, "vocab_size": 99},  # A rowwise bias counts only once.
    "gpt_oss": {"intermediate_size": 24},  # Some ranks get no part of the experts.
    "gpt2": {"n_inner": 24},
    "qwen2_moe": EXPERTS,
    "qwen3_moe": EXPERTS,
    "mixtral": {"num_local_experts": 4},
    "phi3": {},
    "olmo2": {},  # Its key norm spans all heads.
}
KV_HEADS = {"deepseek_v3": 1, "gpt2": 4, "phi3": 1, "olmo2": 1}
NODES = [[0] * ranks for ranks in range(1, 6)] + [[0, 0, 1, 1, 1, 1]]  # The last rank's copy is tested.


class Ranks:
    """The ranks of one copy of the weights."""

    def __init__(self, folder, shares, dtype=torch.float32):
        self._barrier, self._terms = threading.Barrier(len(shares), timeout=60), [None] * len(shares)
        self.models = [on_meta(folder, dtype) for _ in shares]
        self.plan, checkpoint = plan_of(folder), Checkpoint(folder, self.models[0])
        for rank, (model, share) in enumerate(zip(self.models, shares, strict=True)):
            cut_model(model, self.plan, share, functools.partial(self._all_sum, rank))
            read_weights(model, checkpoint, "cpu")

    def _all_sum(self, rank, tensor):
        self._terms[rank] = tensor
        self._barrier.wait()
        total = sum(self._terms)
        self._barrier.wait()
        return total

    def logits(self):
        def run(model):
            try:
                return logits_of(model)
            except Exception:
                self._barrier.abort()
                raise

        with ThreadPoolExecutor(len(self.models)) as pool:
            first, *others = pool.map(run, self.models)
        assert all(torch.equal(first, other) for other in others)
        return first

    def fingerprint(self):
        return sum(fingerprint_of(piece[:3] for piece in owned_pieces(model)) for model in self.models) % MODULUS


def save(folder, family, shard="1GB", **changes):
    model = tiny.new_model(family, **changes)
    for weight in model.state_dict().values():
        if weight.is_floating_point() and weight.unique().numel() == 1:  # Biases and norms start out constant.
            weight += 0.2 * torch.randn_like(weight)
    model.save_pretrained(folder, max_shard_size=shard)
    return model


def on_meta(folder, dtype=torch.float32):
    config = transformers.AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        return auto_class(config).from_config(config, attn_implementation="eager", dtype=dtype)


@functools.cache
def plan_of(folder):
    return plan_cuts(on_meta(folder))


def new_on_meta(family, **changes):
    with torch.device("meta"):
        return tiny.new_model(family, **changes)


def on_one_node(ranks, kv_heads=2):
    return shares_of("node", [0] * ranks, kv_heads)


@torch.no_grad()
def logits_of(model):
    """Prefills, and then decodes a token."""
    cache = {cache_keyword(model): transformers.DynamicCache(config=model.config)}
    chunks = tiny.prompt(13, rows=2).split(12, dim=1)
    return torch.cat([model(chunk, **cache, use_cache=True).logits for chunk in chunks], dim=1)


def fingerprint_of(pieces):
    fingerprint = Fingerprint()
    for piece in pieces:
        fingerprint.add(*piece)
    return fingerprint.value()


@functools.lru_cache(maxsize=1)
def expected_of(stock):
    return logits_of(stock), fingerprint_of(stock.state_dict().items())


def assert_as_stock(ranks, stock):
    logits, fingerprint = expected_of(stock)
    torch.testing.assert_close(ranks.logits(), logits, rtol=0, atol=1e-4)
    assert ranks.fingerprint() == fingerprint


def rewrite(folder, change):
    tensors = load_file(folder / "model.safetensors")
    save_file(change({key: tensor.clone() for key, tensor in tensors.items()}), folder / "model.safetensors")


@pytest.mark.parametrize("family", CHANGES)
def test_any_number_of_ranks_gives_the_stock_logits_and_fingerprint(tmp_path, family):
    stock, kv_heads = save(tmp_path, family, "100KB", **CHANGES[family]), KV_HEADS.get(family, 2)
    for nodes in NODES:
        shares = [share for share in shares_of("node", nodes, kv_heads) if share.copy == nodes[-1]]
        ranks = Ranks(tmp_path, shares)
        assert ranks.plan.kv_heads == kv_heads
        assert_as_stock(ranks, stock)
    check_runs(stock.config, ranks.plan, on_one_node(4, kv_heads)[0])


@pytest.mark.parametrize("family", long_context.FAMILIES)
def test_long_context_families_in_uneven_and_empty_slices(tmp_path, family):
    stock = long_context.new_model(family)
    stock.save_pretrained(tmp_path)
    assert_as_stock(Ranks(tmp_path, on_one_node(5)), stock)


def test_a_mamba_mixer_stays_whole(tmp_path, monkeypatch):
    monkeypatch.setitem(ADDITIONS, "granitemoehybrid", ADDITIONS["gpt_oss"])  # Older versions have no plan for it.
    mixer = {"mamba_n_heads": 8, "mamba_n_groups": 2, "mamba_d_state": 8, "mamba_chunk_size": 8}
    stock = save(tmp_path, "granitemoehybrid", layer_types=["mamba", "attention"], **mixer)
    assert_as_stock(Ranks(tmp_path, on_one_node(3)), stock)


@pytest.mark.parametrize(
    ("family", "dtype"), [("gpt_oss", torch.float16), ("deepseek_v3", torch.bfloat16), ("gemma2", torch.bfloat16)]
)
def test_dtypes_and_buffers_are_those_of_from_pretrained(tmp_path, family, dtype):
    save(tmp_path, family)
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=dtype)
    ranks = Ranks(tmp_path, on_one_node(2, KV_HEADS.get(family, 2)), dtype)
    assert ranks.fingerprint() == fingerprint_of(stock.state_dict().items())
    torch.testing.assert_close(dict(ranks.models[1].named_buffers()), dict(stock.named_buffers()), rtol=0, atol=0)


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16, torch.float64])
def test_each_stored_dtype_is_read_exactly(tmp_path, stored):
    save(tmp_path, "qwen3_moe", **EXPERTS)
    rewrite(tmp_path, lambda tensors: {key: tensor.to(stored) for key, tensor in tensors.items()})
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype="float32", attn_implementation="eager")
    assert_as_stock(Ranks(tmp_path, on_one_node(3)), stock)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_each_of_four_ranks_holds_little_more_than_a_quarter(tmp_path, family):
    sizes = {"num_attention_heads": 8, "num_key_value_heads": 8, "intermediate_size": 64, "moe_intermediate_size": 32}
    stock = save(tmp_path, family, **CHANGES[family] | sizes)
    ranks = Ranks(tmp_path, on_one_node(4, 8))
    for model in ranks.models:
        held = sum(weight.untyped_storage().nbytes() for weight in model.parameters())
        assert held == ranks.plan.bytes_of(model.cut.share, torch.float32) < 0.3 * 4 * stock.num_parameters()
        assert model.get_input_embeddings().num_embeddings == model.config.vocab_size == stock.config.vocab_size


def test_progress_counts_up_to_the_share_and_tied_weights_stay_tied(tmp_path):
    save(tmp_path, "gemma2")
    model, share, reports = on_meta(tmp_path), on_one_node(3)[1], []
    plan, checkpoint = plan_cuts(model), Checkpoint(tmp_path, model)
    cut_model(model, plan, share, torch.clone)
    read_weights(model, checkpoint, "cpu", lambda *report: reports.append(report))
    assert reports == sorted(reports)
    assert reports[-1] == (plan.bytes_of(share, torch.float32),) * 2
    assert model.lm_head.weight is model.model.embed_tokens.weight


@pytest.mark.parametrize(
    "change",
    [
        lambda tensors: {key.removeprefix("model."): tensor for key, tensor in tensors.items()},
        lambda tensors: {key.replace("model.embed_tokens", "lm_head"): tensor for key, tensor in tensors.items()},
        lambda tensors: tensors | {"lm_head.weight": -tensors["model.embed_tokens.weight"]},
    ],
    ids=["no prefix", "only the head", "another head"],
)
def test_other_names_in_a_checkpoint_load_as_in_stock(tmp_path, change):
    save(tmp_path, "gemma2")
    rewrite(tmp_path, change)
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager")
    assert_as_stock(Ranks(tmp_path, on_one_node(2)), stock)


def test_random_weights_agree_where_ranks_keep_the_same_slice():
    models = [new_on_meta("gpt_oss") for _ in range(4)]
    plan = plan_cuts(models[0])
    for model, share in zip(models, on_one_node(4), strict=True):
        cut_model(model, plan, share, torch.clone)
        fill_randomly(model, "cpu")
        assert logits_of(model).isfinite().all()
    for model in models[1:]:
        for name, weight in models[0].named_parameters():
            same = model.cut.slices[name].ranges == models[0].cut.slices[name].ranges
            assert torch.equal(weight, model.get_parameter(name)) == same


@pytest.mark.parametrize("token", [-1, tiny.VOCABULARY])
def test_a_token_outside_the_vocabulary_raises(tmp_path, token):
    save(tmp_path, "llama")
    for model in Ranks(tmp_path, on_one_node(2)).models:
        with pytest.raises(InvalidRequest, match="outside the vocabulary"):
            model(torch.tensor([[3, token]]))


def test_calls_that_need_the_whole_model_are_refused(tmp_path):
    model = new_on_meta("llama")
    cut_model(model, plan_cuts(model), on_one_node(2)[0], torch.clone)
    for call in (
        lambda: model.save_pretrained(tmp_path),
        lambda: model.model.save_pretrained(tmp_path),
        lambda: model.resize_token_embeddings(128),
        lambda: model.load_state_dict({}),
        lambda: model.load_adapter(tmp_path),
        lambda: pickle.dumps(model),
        lambda: copy.deepcopy(model),
    ):
        with pytest.raises(InvalidRequest, match="only a share"):
            call()


@pytest.mark.parametrize("family", ["deepseek_v3", "gemma3n_text", "qwen3_next"])
def test_remembered_calls_change_no_trace(family, monkeypatch):
    model = long_context.new_model(family)
    remembering = probe.trace_of(probe.stand_in(type(model), model.config))
    monkeypatch.setattr(probe, "PURE", ())
    assert remembering == probe.trace_of(probe.stand_in(type(model), model.config))


def test_models_without_a_usable_plan_are_refused():
    with pytest.raises(CannotCut, match="no tensor-parallel plan"):
        plan_cuts(new_on_meta("opt"))
    with pytest.raises(CannotCut, match="quantised"):
        plan_cuts(new_on_meta("llama", quantization_config={"quant_method": "fp8"}))
    model = new_on_meta("llama")
    with pytest.raises(CannotCut, match="allows 2 head groups"):
        plan_cuts(model).slices(Share(parts=4, head_groups=4))
    model._tp_plan = model._tp_plan | {"model.layers.*.mlp.up_proj": "diagonal"}
    with pytest.raises(CannotCut, match="unknown style 'diagonal'"):
        plan_cuts(model)


@pytest.mark.parametrize(
    ("activation", "reason"),
    [(lambda x: x - x.mean(-1, keepdim=True), "mixes values"), (lambda x: x.view(1, -1, 48), "fails on a share")],
)
def test_code_that_needs_the_whole_width_is_refused(monkeypatch, activation, reason):
    model = new_on_meta("llama")
    mlp = type(model.model.layers[0].mlp)
    monkeypatch.setattr(mlp, "forward", lambda self, x: self.down_proj(activation(self.gate_proj(x) * self.up_proj(x))))
    plan = plan_cuts(model)
    with pytest.raises(CannotCut, match=reason):
        check_runs(model.config, plan, on_one_node(2)[0])


@pytest.mark.parametrize(
    ("key", "tensor", "message"),
    [
        ("model.norm.weight", None, "lacks 1 of its weights, such as model.norm.weight"),
        ("model.norm.weight", torch.ones(65), r"model.norm.weight in .* has the shape \(65,\)"),
        ("model.norm.weight", torch.ones(64, dtype=torch.int8), "quantised"),
        ("model.layers.1.mlp.experts.2.up_proj.weight", None, "3 tensors for .*layers.1.mlp.experts.gate_up_proj"),
        ("model.layers.1.mlp.experts.2.up_proj.weight", torch.ones(8, 64), "experts.2.up_proj.weight in"),
    ],
)
def test_a_missing_or_wrong_weight_is_named(tmp_path, key, tensor, message):
    save(tmp_path, "qwen3_moe", **EXPERTS)
    rewrite(tmp_path, lambda old: {name: value for name, value in (old | {key: tensor}).items() if value is not None})
    with pytest.raises(InvalidRequest, match=message):
        Checkpoint(tmp_path, on_meta(tmp_path))


def test_a_missing_or_damaged_file_is_named(tmp_path):
    save(tmp_path, "llama", "100KB")
    model, shard, index = on_meta(tmp_path), min(tmp_path.glob("*.safetensors")), next(tmp_path.glob("*.index.json"))
    for damage, path in (
        (lambda: shard.write_bytes(shard.read_bytes()[:-1]), shard),
        (shard.unlink, shard),
        (lambda: index.write_text(json.dumps([])), index),
    ):
        damage()
        with pytest.raises(InvalidRequest, match=path.name) as caught:
            Checkpoint(tmp_path, model)
        assert caught.type is InvalidRequest
    index.unlink()
    with pytest.raises(CannotCut, match="no safetensors"):
        Checkpoint(tmp_path, model)


def test_a_conversion_that_cannot_be_sliced_is_refused(tmp_path, monkeypatch):
    save(tmp_path, "llama")
    loading = transformers.core_model_loading
    converter = loading.WeightConverter("q_proj.weight", "q_proj.weight", [loading.Transpose()])
    monkeypatch.setattr("treedecode.models.checkpoint.get_model_conversion_mapping", lambda _: [converter])
    with pytest.raises(CannotCut, match=r"q_proj.weight is converted while loading \(Transpose\)"):
        Checkpoint(tmp_path, on_meta(tmp_path))
