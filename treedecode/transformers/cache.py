"""The cache that transformers sees. It holds one `Sequence` for each row of its batch."""

import collections
import contextlib
import copy
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from ..api.sequence import Sequence
from ..api.store import Store
from ..cache import footprint
from ..cache.footprint import CHUNK_TOKENS
from ..engine.partition import Partition
from ..errors import CacheFull, InvalidRequest
from . import attention
from .identity import identify
from .padding import PADDING, UNKNOWN, BatchAttention, leading_padding, padding_mask
from .ranks import Ranks
from .recurrent_layers import State
from .resuming import Resuming
from .tensorless_cache import FixedLengthCache, TensorlessCache
from .traits import Traits

Prefill = Callable[["ShardedCache", np.ndarray], Iterable[Any]]


def common_prefix(first: np.ndarray, second: np.ndarray) -> int:
    """Counts the leading columns in which two tables of token ids agree."""
    count = min(first.shape[-1], second.shape[-1])
    differs = np.atleast_2d((first[..., :count] != second[..., :count]) | (first[..., :count] == UNKNOWN)).any(axis=0)
    return int(differs.argmax()) if differs.any() else count


class ShardedCache(TensorlessCache):
    """Get one from `attach`. `sequences` holds a `Sequence` for each row, which leaves out the row's left padding."""

    def __init__(self, model: Any, store: Store, traits: Traits, geometry: dict[str, Any], prefill: Prefill) -> None:
        super().__init__(layers=traits.recurrence.layers(None))
        self.model, self.store, self.traits, self.ranks, self._prefill = model, store, traits, Ranks(store), prefill
        self.model_identity: dict[str, Any] | None = None  # The model was this when it began to fill the cache.
        self.partition: Partition | None = getattr(model, "partition", None)
        self.sequences = [(self.partition or store).create(**geometry)]  # With cut weights they have this rank's heads.
        head_groups = self.partition.mesh.head_groups if self.partition else 1
        self.resuming = Resuming(traits, store, self.sequences[0]._geometry.with_heads(lambda n: n * head_groups))
        self.matched = 0  # The last prompt began with so many known tokens, although fewer may have been kept.
        self.tokens = np.empty((1, 0), np.int32)  # These are the cached token ids, as [row, slot].
        self.repeats_prompt = False  # If set, the next call may begin with the tokens that are already cached.
        # This lets a cache take the start of a prompt from a named document.
        self.recall: Callable[[ShardedCache, np.ndarray], object] | None = None
        self._grown = np.empty(0)  # `tokens` is this for as long as only `adding` has changed it.
        self._dirty = False  # If set, a failed call may have left extra tokens in the sequences.

    @property
    def length(self) -> int:
        """Counts padding too. During a call of the model, it is the length before that call."""
        return self.tokens.shape[1]

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.length

    def __repr__(self) -> str:
        return f"ShardedCache({len(self.sequences)} row(s) of {self.length} slots)"

    def __deepcopy__(self, memo: dict[int, Any]) -> "ShardedCache":
        twin = copy.copy(self)
        twin.sequences = [self.resuming.fork(seq) for seq in self.sequences]
        twin._grown = np.empty(0)
        return twin

    def holding(self, seq: Sequence, tokens: np.ndarray) -> "ShardedCache":
        """Returns a cache for the same model whose only row is `seq`, which holds these tokens."""
        other = copy.copy(self)
        other.sequences, other.tokens, other._grown, other._dirty = [seq], tokens[None], np.empty(0), False
        other.matched = 0
        return other

    def empty_twin(self) -> "ShardedCache":
        """Returns a cache of the same geometry that has its own slots for recurrent states."""
        twin = ShardedCache(self.model, self.store, self.traits, self.geometry, self._prefill)
        twin.model_identity = self.model_identity
        return twin

    def new_sequence(self, **changes: Any) -> Sequence:
        return (self.partition or self.store).create(**self.geometry | changes)

    @property
    def geometry(self) -> dict[str, Any]:
        """A document of an earlier release may have another than the model's traits say."""
        return self.sequences[0]._geometry.as_dict()

    @property
    def is_latent(self) -> bool:  # type: ignore[override]
        return bool(self.sequences) and self.sequences[0].values_in_keys

    def stand_in(self, length: int, state: State | None = None) -> FixedLengthCache:
        return self.traits.stand_in(length, self.is_latent, state)

    def bytes_per_rank(self, tokens: int, at_once: int = CHUNK_TOKENS) -> int:
        """Returns the most that a rank needs for a row of so many tokens, apart from its marks."""
        return footprint.bytes_per_rank(self.sequences[0]._geometry, self._shards, tokens, at_once)

    def free_bytes(self) -> int:
        """Returns the room on the fullest rank."""
        return min(rank["capacity_bytes"] - rank["used_bytes"] for rank in self.store.stats()["ranks"])

    def mark_rows(self, is_stop: bool) -> None:
        """Marks the rows that are due. That only saves time, so it leaves room for a named document's last marks."""
        for seq in self.sequences:
            if self.resuming.is_due(seq, is_stop) and self.free_bytes() >= 3 * self._mark_bytes:
                with contextlib.suppress(CacheFull):  # Another client may have been quicker.
                    self.resuming.mark(seq)

    @functools.cached_property
    def _mark_bytes(self) -> int:
        """The most that a mark takes on a rank."""
        states, geometry = self.resuming.states, self.sequences[0]._geometry
        windows = footprint.mark_bytes(geometry, 0) // self._shards + self.bytes_per_rank(1) if geometry.retain else 0
        return windows + footprint.bytes_per_rank(states.geometry, self._store_ranks, states.tokens, 0)

    @property
    def _shards(self) -> int:
        return self.partition.shards.size if self.partition else self._store_ranks

    @functools.cached_property
    def _store_ranks(self) -> int:
        return len(self.store.stats()["ranks"])

    def __enter__(self) -> "ShardedCache":
        return self

    def __exit__(self, *exception: object) -> None:
        self.free()

    def free(self) -> None:
        """Gives the memory back to the store, which otherwise holds it until it closes."""
        while self.sequences:
            self.sequences.pop().free()
        self.tokens = np.empty((0, 0), np.int32)

    def stored_rows(self, tokens: np.ndarray) -> list[np.ndarray]:
        """Returns the slots that each row's sequence has."""
        if self.traits.runs_by_rows:
            return [row[row != PADDING] for row in tokens]
        return [row[count:] for row, count in zip(tokens, leading_padding(tokens != PADDING), strict=True)]

    def truncate(self, slots: int) -> None:
        """A row that has to go back further, to a mark, runs the model again on the tokens in between."""
        if slots >= self.length and not self._dirty:
            return
        rows = dict(zip(self.sequences, self.stored_rows(self.tokens[:, :slots]), strict=True))
        starts = {seq: self.resuming.nearest_in_place(seq, len(row)) for seq, row in rows.items()}
        if any(UNKNOWN in row[starts[seq] :] for seq, row in rows.items()):
            raise InvalidRequest(
                f"going back to {slots} tokens needs the token ids since the last copy of the model's windows or "
                "recurrent state, and other inputs were given: reset() the cache"
            )
        self._dirty, self.tokens = True, self.tokens[:, :slots]
        for seq, row in rows.items():
            self.resuming.truncate(seq, starts[seq])
            if starts[seq] < len(row):
                collections.deque(self._prefill(self.holding(seq, row[: starts[seq]]), row[None]), maxlen=0)
        self._dirty = False

    def select_rows(self, rows: list[int]) -> None:
        """Rebuilds the batch from these rows. A row may repeat, and its copies then share their pages."""
        sequences: list[Sequence] = []
        for row in rows:
            seq = self.sequences[row]
            sequences.append(self.resuming.fork(seq) if seq in sequences else seq)
        dropped = [seq for seq in self.sequences if seq not in sequences]
        self.sequences, self.tokens = sequences, self.tokens[rows]
        for seq in dropped:
            seq.free()

    def _check_open(self) -> None:
        if not self.sequences:
            raise InvalidRequest("this cache has been freed: attach another")

    def match_prefix(self, tokens: np.ndarray) -> None:
        """Keeps only the prefix that the cache shares with a batch of prompts, and nothing if the model has changed.

        The last token of a prompt is never kept, because the model must be called on it to give the next logits.
        """
        self._check_open()
        self._dirty = True  # An interrupted graph replay or resume also leaves extra tokens.
        identity = identify(self.model)
        if any(self.ranks.gather(identity != self.model_identity)):
            self.reset()
            self.model_identity = identity
        shared = [[common_prefix(row, prompt) for row in self.tokens] for prompt in tokens[:, :-1]]
        self.select_rows([int(np.argmax(counts)) for counts in shared])
        self.matched = kept = min(map(max, shared))
        if len(tokens) == 1 and PADDING not in tokens:  # The caller's prefill can show its progress, and add marks.
            kept = self.resuming.nearest_in_place(self.sequences[0], kept)
        self.truncate(0 if self.traits.crosses_switch(kept, tokens.shape[1]) else kept)

    def drop_padding(self, wanted: np.ndarray) -> None:
        """Keeps only the row that has the most of the `wanted` tokens after its left padding."""
        self._check_open()
        self.truncate(self.length)
        rows = self.stored_rows(self.tokens)
        best = int(np.argmax([common_prefix(row, wanted) for row in rows]))
        self.select_rows([best])
        self.tokens = rows[best][None]

    @contextlib.contextmanager
    def growing_rows(self, tokens: np.ndarray) -> Iterator[None]:
        """The block extends each row's sequence on its own, so that the batch then holds these tokens."""
        self._dirty = True
        yield
        self.tokens, self._dirty = tokens, False

    def begin_call(self, tokens: np.ndarray, visible: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        """Checks a call of the model on `tokens`. Returns the ids of all slots after it, and its mask over them."""
        self._check_open()
        self.ranks.check_same(tokens)
        self.model_identity = self.model_identity or identify(self.model)
        self.truncate(self.length)
        if not self.length and self.sequences[0].retain and UNKNOWN in tokens:
            self._keep_whole_windows()
        if len(tokens) != len(self.sequences):
            if self.length:
                raise InvalidRequest(f"the cache holds a batch of {len(self.sequences)}, not {len(tokens)}: reset() it")
            self.select_rows([0] * len(tokens))
        shape = len(tokens), self.length + tokens.shape[1]
        visible = np.ones(shape, bool) if visible is None else visible
        if visible.shape != shape:
            raise InvalidRequest(
                f"attention_mask must cover the cached tokens and the new: {list(shape)}, not {list(visible.shape)}"
            )
        all_tokens = np.hstack([self.tokens, tokens])
        if (visible & (all_tokens == PADDING)).any():
            raise InvalidRequest("attention_mask shows tokens that were padding before: pass the same mask again")
        if (visible != (all_tokens != PADDING)).any():  # The ids alone no longer explain the new keys.
            if self.traits.runs_by_rows:
                raise InvalidRequest("attention_mask hides tokens that this model has already seen: reset() the cache")
            all_tokens[:, self.length :][tokens != PADDING] = UNKNOWN
        return all_tokens, visible

    def _keep_whole_windows(self) -> None:
        """Keys that token ids do not explain could not be made again after a `crop`."""
        seq = self.new_sequence(retain=None)
        self.free()
        self.sequences, self.tokens = [seq], np.empty((1, 0), np.int32)

    def extend(
        self,
        tokens: np.ndarray,
        visible: np.ndarray | None,
        call: Callable[[], Any],
        attend: attention.Attend | None = None,
    ) -> Any:
        """Runs `call`, which calls the model on `tokens`. `visible` is its attention mask over all slots."""
        all_tokens, visible = self.begin_call(tokens, visible)
        skipped = leading_padding(all_tokens != PADDING)
        if self.traits.runs_by_rows:  # Such a model is given no padding, and its sequences hold none.
            visible = np.ones_like(visible)
        masks = [padding_mask(row[count:], self.model.device) for row, count in zip(visible, skipped, strict=True)]
        pad_counts = np.maximum(skipped - self.length, 0).tolist()
        attend = attend or BatchAttention(self.store, self.sequences, pad_counts, masks)
        with self.growing_rows(all_tokens), self._recurrent_layers():
            return attention.run_with(self.model, attend, call)

    @contextlib.contextmanager
    def _recurrent_layers(self) -> Iterator[None]:
        if not self.traits.recurrence:
            yield
            return
        idle = self.layers
        try:
            with self.resuming.states.running(self.sequences, is_first=not self.length) as self.layers:
                yield
        finally:
            self.layers = idle

    @contextlib.contextmanager
    def adding(self, token: int) -> Iterator[None]:
        """Records a token that the block adds to the only row. The history is copied only when its room runs out."""
        self._check_open()
        self.truncate(length := self.length)
        self._dirty = True
        yield
        room: Any = self._grown.base if self.tokens is self._grown else None
        if room is None or room.shape[1] == length:
            room = np.hstack([self.tokens, np.empty((1, length + 1), np.int32)])
        room[0, length] = token
        self.tokens = self._grown = room[:, : length + 1]
        self._dirty = False

    def crop(self, tokens_to_remove: Any) -> None:
        """A negative count removes so many slots, and a positive one keeps so many."""
        if count := int(tokens_to_remove):
            self.truncate(count if count > 0 else max(self.length + count, 0))

    def reset(self) -> None:
        self.truncate(0)
        self.model_identity = None

    def reorder_cache(self, beam_idx: Any) -> None:
        self.select_rows(beam_idx.tolist())

    def batch_select_indices(self, indices: Any) -> None:
        self.select_rows(torch.arange(len(self.sequences))[torch.as_tensor(indices).cpu()].tolist())

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.select_rows(np.arange(len(self.sequences)).repeat(repeats).tolist())
