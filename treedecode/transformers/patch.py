"""`attach` patches a model's `forward` and `generate`, so that they accept a sharded cache."""

import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any

from transformers import GenerationMixin, LogitsProcessorList

from .. import checks
from ..api.geometry import MAX_TOKENS
from ..api.store import Store
from ..cache.footprint import CHUNK_TOKENS
from ..engine.engine import Engine
from ..errors import InvalidRequest
from . import attention, forward
from .cache import ShardedCache
from .compatibility import check_loaded, traits_of, unwrap
from .padded_batch import prefill_batch
from .ranks import Ranks
from .trial import check_against_stock, needs_trial


def attach(model: Any, store: Store, *, cache_dtype: Any = None, whole_windows: bool = False) -> ShardedCache:
    """Returns an empty cache in `store`, to pass to the model or its `generate` as `past_key_values`.

    `cache_dtype` defaults to the model's. With `whole_windows`, windowed layers drop no tokens. Without such a cache
    the model works as before.
    """
    if not isinstance(store, Store):
        raise InvalidRequest(f"store must be a Client or an Engine, not {type(store).__name__}")
    check_loaded(model := unwrap(model))
    if hasattr(model, "partition") and model.partition.engine is not store:
        raise InvalidRequest("this model's weights are cut over the ranks of another engine: attach it to that one")
    traits = traits_of(model)
    if isinstance(store, Engine) and store.device != "cpu" and str(model.device) not in ("cpu", store.device):
        raise InvalidRequest(
            f"the model is on {model.device}, and this rank uses {store.device}: model.to(store.device)"
        )
    patches = {"forward": forward.sharded_forward, "generate": _sharded_generate}
    if hasattr(model.config, "original_max_position_embeddings"):
        patches["prepare_inputs_for_generation"] = _prepare_inputs
    for name, sharded in patches.items():
        if not isinstance(stock := getattr(model, name), _PatchedMethod):
            setattr(model, name, _PatchedMethod(model, stock, sharded))
    if needs_trial(model, Ranks(store)):
        with ShardedCache(model, store, traits, traits.geometry, forward.prefill) as cache:
            check_against_stock(cache)
    geometry = traits.geometry | ({} if cache_dtype is None else {"dtype": cache_dtype})
    if checks.flag("whole_windows", whole_windows):
        geometry["retain"] = None
    return ShardedCache(model, store, traits, geometry, forward.prefill)


class _PatchedMethod:
    """Calls `sharded` if one of the arguments is a sharded cache, and else the stock method."""

    def __init__(self, model: Any, stock: Callable[..., Any], sharded: Callable[..., Any]) -> None:
        functools.update_wrapper(self, stock, updated=())
        self._model, self._stock, self._sharded = model, stock, sharded

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle or copy of the model gets the stock method back, so it loads without treedecode."""
        return operator.getitem, ([self._stock], 0)

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        caches = [value for value in (*arguments, *keywords.values()) if isinstance(value, ShardedCache)]
        if not caches:
            return self._stock(*arguments, **keywords)
        if caches[0].model is not self._model:
            raise InvalidRequest("this cache belongs to another model: attach one to this model")
        if len(caches) > 1:
            raise InvalidRequest("pass only one sharded cache")
        if arguments:
            signature = inspect.signature(self._stock)
            signature.bind(*arguments, **keywords)  # This raises TypeError if an argument is extra or given twice.
            keywords = dict(zip(signature.parameters, arguments, strict=False)) | keywords
        # The cache is taken out, because the name of its argument depends on the version of transformers.
        given = {name: value for name, value in keywords.items() if value is not caches[0]}
        return self._sharded(self._stock, caches[0], given)


def _prepare_inputs(_: Callable[..., Any], cache: ShardedCache, given: dict[str, Any]) -> Any:
    """Phi's own method drops the cache where its RoPE switches. Ours makes the keys again by itself."""
    model = cache.model
    return GenerationMixin.prepare_inputs_for_generation(model, **given, **{attention.cache_keyword(model): cache})


def _sharded_generate(stock: Callable[..., Any], cache: ShardedCache, given: dict[str, Any]) -> Any:
    """Stock `generate` assumes that the cache matches the prompt and the batch size, so this first adjusts it."""
    model = cache.model

    def setting(name: str) -> Any:
        configured = (getattr(c, name, None) for c in (given.get("generation_config"), model.generation_config))
        return given[name] if name in given else next((value for value in configured if value is not None), None)

    ids = next((given[name] for name in ("inputs", "input_ids") if given.get(name) is not None), None)
    _check_settings(cache, setting, 0 if ids is None else ids.shape[1])
    visible = forward.visible_slots(given.get("attention_mask"))
    if ids is not None and visible is None:
        visible = _inferred_mask(ids, setting)
    copies = max(setting("num_beams") or 1, setting("num_return_sequences") or 1)
    if ids is not None and visible is not None and visible.shape[1] > ids.shape[1]:  # Only new tokens were passed.
        cache.batch_repeat_interleave(max(len(ids) * copies // max(len(cache.sequences), 1), 1))
    elif (
        ids is None
        or not forward.depends_on_ids_only(given)
        or "position_ids" in given
        or cache.traits.first_position  # `generate` counts from zero all the same.
        or setting("output_hidden_states")
    ):
        cache.reset()
    else:
        tokens = forward.mark_padding(ids.cpu().numpy(), visible)
        cache.ranks.check_same(tokens)
        prefill_batch(cache, tokens, setting("prefill_chunk_size") or CHUNK_TOKENS)
        cache.batch_repeat_interleave(copies)
        cache.repeats_prompt = cache.length > 0
    if cache.length:
        given["prefill_chunk_size"] = None
    if cache.ranks.size > 1:  # With the same scores and random numbers, all ranks choose rank 0's tokens.
        agree = lambda input_ids, scores: cache.ranks.broadcast_tensor(scores)  # noqa: E731
        given["logits_processor"] = LogitsProcessorList([*(given.get("logits_processor") or ()), agree])
    try:
        with cache.ranks.shared_random_state(model.device):
            return stock(**given, **{attention.cache_keyword(model): cache})
    finally:
        cache.repeats_prompt = False


def _inferred_mask(ids: Any, setting: Callable[[str], Any]) -> Any:
    """Without a mask, `generate` treats the pad token as padding unless it is also an end-of-sequence token."""
    padding, ends = setting("pad_token_id"), setting("eos_token_id")
    if padding is None or padding in (ends if isinstance(ends, list) else [ends]):
        return None
    return forward.visible_slots(ids != padding)


def _check_settings(cache: ShardedCache, setting: Callable[[str], Any], prompt_tokens: int) -> None:
    refusals = {
        "output_attentions": "is not available: use Sequence.weights",
        "token_healing": "changes the prompt after it has been cached: heal it first",
        "assistant_early_exit": "would leave the last layers behind",
    }
    if cache.ranks.size > 1:
        refusals["max_time"] = "would stop the ranks at different tokens"
    if cache.traits.crosses_switch(prompt_tokens, prompt_tokens + (setting("max_new_tokens") or MAX_TOKENS)):
        reason = f"would draft across {cache.traits.rope_switch} tokens, where this model's RoPE changes"
        refusals |= dict.fromkeys(("assistant_model", "prompt_lookup_num_tokens"), reason)
    for name, reason in refusals.items():
        if setting(name):
            raise InvalidRequest(f"with a sharded cache, {name} {reason}")
    if setting("use_cache") is False:
        raise InvalidRequest("use_cache is off in the arguments or the model's generation_config: pass use_cache=True")
