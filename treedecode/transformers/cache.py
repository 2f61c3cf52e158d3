"""The cache that transformers sees. It holds one `Sequence` for each row of its batch, and knows their token ids."""

import collections
import contextlib
import copy
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from ..api.sequence import Sequence
from ..api.store import Store
from ..engine.partition import Partition
from ..errors import InvalidRequest
from .identity import identify
from .padding import PADDING, UNKNOWN, common_prefix, leading_padding
from .ranks import Ranks
from .recurrent_layers import State
from .resuming import Resuming
from .tensorless_cache import FixedLengthCache, TensorlessCache
from .traits import Traits

Prefill = Callable[["ShardedCache", np.ndarray], Iterable[Any]]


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

    def undo_failed_call(self) -> None:
        """Drops any tokens that a failed call has left in the sequences."""
        self.truncate(self.length)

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

    def check_open(self) -> None:
        if not self.sequences:
            raise InvalidRequest("this cache has been freed: attach another")

    def match_prefix(self, tokens: np.ndarray) -> None:
        """Keeps only the prefix that the cache shares with a batch of prompts, and nothing if the model has changed.

        The last token of a prompt is never kept, because the model must be called on it to give the next logits.
        """
        self.check_open()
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
        self.check_open()
        self.undo_failed_call()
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

    def keep_whole_windows(self) -> None:
        """Makes an empty cache one whose windowed layers drop no tokens."""
        seq = self.new_sequence(retain=None)
        self.free()
        self.sequences, self.tokens = [seq], np.empty((1, 0), np.int32)

    @contextlib.contextmanager
    def adding(self, token: int) -> Iterator[None]:
        """Records a token that the block adds to the only row. The history is copied only when its room runs out."""
        self.check_open()
        self.undo_failed_call()
        length, self._dirty = self.length, True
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
