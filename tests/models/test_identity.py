"""A cache is never reused by a model that would have computed other keys and values."""

import copy
import logging
import shutil

import pytest
import torch
from support import DEVICES, ROOT, refused
from tiny import assert_generates_as_stock, fixture_model, new_model, prompt

import treedecode
from treedecode.transformers import Document, attach
from treedecode.transformers.fingerprint import MODULUS, Fingerprint
from treedecode.transformers.identity import identify

IDS = torch.arange(5, 45)[None]


@pytest.fixture
def engine():
    with treedecode.Engine(device="cpu", cache_size="64MiB") as engine:
        yield engine


def fingerprint(tensor, offsets=None, name="w"):
    total = Fingerprint()
    total.add(name, tensor, offsets)
    return total.value()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32, torch.int64], ids=str)
@pytest.mark.parametrize("shape", [(77,), (9000, 64), (5, 1031), (3, 4, 2048)], ids=str)
def test_the_fingerprints_of_slices_add_up(device, dtype, shape):
    on_host = (100 * torch.rand(shape, generator=torch.Generator().manual_seed(0))).to(dtype)
    whole, tensor = fingerprint(on_host), on_host.to(device)
    assert fingerprint(tensor) == whole
    for axis, size in enumerate(shape):
        for cut in (0, 1, size // 2):
            first, second = tensor.split([cut, size - cut], axis)
            offsets = [cut * (other == axis) for other in range(len(shape))]
            assert (fingerprint(first) + fingerprint(second, offsets)) % MODULUS == whole


def test_the_fingerprint_sees_each_element_and_its_place():
    tensor = torch.arange(1.0, 1025).view(32, 32)
    variants = [tensor, -tensor, 2 * tensor, tensor.T, tensor.flip(0), tensor.flip(1), tensor.view(torch.int32)]
    for index in range(1024):
        variants.append(tensor.clone())
        variants[-1].view(-1)[index] *= -1
    assert len({*map(fingerprint, variants), fingerprint(tensor, name="other")}) == len(variants) + 1
    assert fingerprint(tensor) == 0xE0DEB57959650000  # Stored documents depend on this value.


def cached_tokens(document, model):
    """Checks the logits against the stock model's, and returns how many tokens were found in the cache."""
    seen, ids = [], IDS.to(model.device)
    tokens = list(document.generate(ids, max_new_tokens=2, progress=lambda cached, _: seen.append(cached)))
    expected = model(torch.hstack([ids, ids.new_tensor([tokens[:1]])])).logits[:, -1]
    torch.testing.assert_close(document.logits, expected, rtol=0, atol=1e-3)
    return seen[0]


def ask_named(model, store):
    with Document(model, store, name="report") as document:
        return cached_tokens(document, model)


def swap_layers(model):
    first, second = (copy.deepcopy(layer.state_dict()) for layer in model.model.layers)
    model.model.layers[0].load_state_dict(second)
    model.model.layers[1].load_state_dict(first)


def double_values(model):
    for layer in model.model.layers:
        layer.self_attn.v_proj.weight.data *= 2


def load_weights(model):
    model.load_state_dict(new_model("llama", seed=1).to(model.device).state_dict(), assign=True)


def round_frequencies(model):
    model.model.rotary_emb.bfloat16().float()


def change_a_setting(model):
    model.config.rms_norm_eps = 0.1


@pytest.mark.parametrize("change", [swap_layers, double_values, load_weights, round_frequencies, change_a_setting])
def test_a_changed_model_prefills_again_or_is_refused(engine, change):
    model = new_model("llama")
    with Document(model, engine) as unnamed, Document(model, engine, name="report") as named:
        cache = attach(model, engine)
        assert_generates_as_stock(model, cache, IDS)
        assert [cached_tokens(document, model) for document in (unnamed, unnamed, named)] == [0, 39, 0]
        change(model)
        assert [cached_tokens(unnamed, model) for _ in range(2)] == [0, 39]
        assert_generates_as_stock(model, cache, IDS)
        for ask in (lambda: named.generate(IDS), lambda: ask_named(model, engine)):
            with refused(naming="different model"):
                ask()
    assert ask_named(new_model("llama"), engine) == 39


def test_adapters_and_their_state(engine):
    peft = pytest.importorskip("peft")
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=4, target_modules=["k_proj", "v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(new_model("llama"), lora, "first")
    model.add_adapter("second", lora)
    assert ask_named(model.eval(), engine) == 0
    with model.disable_adapter(), refused(naming="adapters"):
        ask_named(model, engine)
    with peft.helpers.rescale_adapter_scale(model, 0.99), refused(naming="adapters"):
        ask_named(model, engine)
    model.set_adapter("second")
    with refused(naming="adapters"):
        ask_named(model, engine)
    model.set_adapter("first")
    assert ask_named(model, engine) == 39


def test_a_cache_belongs_to_the_weights_that_filled_it(engine):
    model, other = new_model("llama"), new_model("llama", seed=1).state_dict()
    own = copy.deepcopy(model.state_dict())
    with attach(model, engine) as cache, torch.no_grad():
        for fill in (
            lambda: model(IDS, past_key_values=cache),
            lambda: model.generate(IDS, past_key_values=cache, max_new_tokens=1, output_hidden_states=True),
        ):
            model.load_state_dict(other)
            fill()
            model.load_state_dict(own)
            assert_generates_as_stock(model, cache, IDS)


class Wrapped(torch.Tensor):
    """Like the tensors of quantization libraries, this has no memory of its own."""

    @staticmethod
    def __new__(cls, inner):
        self = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        self.inner = inner
        return self

    @classmethod
    def __torch_dispatch__(cls, function, types, arguments, keywords=None):
        return cls(arguments[0].inner)


class Flattenable(Wrapped):
    def __tensor_flatten__(self):
        return ["inner"], None


@pytest.mark.filterwarnings("ignore:.*quantiz")
def test_quantized_and_sparse_weights():
    def identity_with(weight):
        model = new_model("llama")
        model.register_state_dict_post_hook(lambda module, state, *_: state.update(extra=weight))
        return identify(model)["fingerprint"]

    def packed(tensor):  # This is what torch's dynamic quantization puts into a state dict.
        return torch.quantize_per_tensor(tensor, 0.1, 0, torch.qint8), None

    for convert in (packed, torch.Tensor.to_sparse, Flattenable):
        first, again, other = (identity_with(convert(value * torch.eye(4))) for value in (1, 1, 2))
        assert first == again != other
    with refused(naming="extra, a Wrapped"):
        identity_with(Wrapped(torch.eye(4)))


def test_the_spot_check_notices_a_hook(engine):
    model = new_model("llama")
    ask_named(model, engine)
    with (
        model.model.layers[1].self_attn.v_proj.register_forward_hook(lambda module, given, out: 1.1 * out),
        refused(naming="10% from those that this model computes"),
    ):
        ask_named(model, engine)
    assert (ask_named(model, engine), engine.stats()["sequences"]) == (39, 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("cache_dtype", [None, "float8_e4m3"])
@pytest.mark.parametrize("family", ["gemma2", "gpt_oss", "deepseek_v3"])
def test_the_spot_check_allows_for_rounding(engine, family, dtype, cache_dtype):
    model, seen = new_model(family).to(dtype), []
    for _ in range(2):
        with Document(model, engine, name="report", cache_dtype=cache_dtype, chunk_tokens=7) as document:
            document.generate(prompt(30), max_new_tokens=1, progress=lambda cached, _: seen.append(cached))
    assert seen[-2:] == [29, 30]


def test_a_document_of_format_1_opens_under_its_own_model_only(tmp_path):
    shutil.copytree(ROOT / "tests" / "data" / "document-format-1", tmp_path / "state")
    swapped = fixture_model()
    swap_layers(swapped)
    with treedecode.Engine(device="cpu", cache_size="64MiB", state_dir=tmp_path / "state", restore=True) as engine:
        for model, cause in [(new_model("llama"), "other weights"), (swapped, "this model computes")]:
            with refused(naming=cause):
                ask_named(model, engine)
        assert [ask_named(fixture_model(), engine) for _ in range(2)] == [39, 39]


@pytest.mark.gpu
def test_a_graph_is_captured_again_when_the_weights_change_or_move(caplog):
    model = new_model("llama").cuda()
    with treedecode.Engine(device="cuda", cache_size="64MiB") as engine, caplog.at_level(logging.INFO):
        with Document(model, engine) as document:
            assert [cached_tokens(document, model) for _ in range(2)] == [0, 39]
            load_weights(model)
            assert cached_tokens(document, model) == 0
            old = model.lm_head.weight.data
            model.lm_head.weight.data = old.clone()
            old.zero_()
            assert cached_tokens(document, model) == 39
        assert caplog.text.count("decoding in a CUDA graph") == 3
        assert [ask_named(model, engine) for _ in range(2)] == [0, 39]
