"""The cache that transformers sees. It holds one `Sequence` for each row of its batch."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from ..api.sequence import Sequence
from ..api.store import Store
from ..engine.partition import Partition
from ..errors import InvalidRequest
from ..kernels.abi import BLOCK_BYTES, PAGE_TOKENS
from ..kernels.layout import divide_up
from . import attention
from .identity import identify
from .ranks import Ranks
from .tensorless_cache import TensorlessCache

PADDING, UNKNOWN = -1, -2  # These stand in place of a token id.


def common_prefix(first: np.ndarray, second: np.ndarray) -> int:
    """Counts the leading columns in which two tables of token ids agree."""
    count = min(first.shape[-1], second.shape[-1])
    differs = np.atleast_2d((first[..., :count] != second[..., :count]) | (first[..., :count] == UNKNOWN)).any(axis=0)
    return int(differs.argmax()) if differs.any() else count


def leading_padding(visible: np.ndarray) -> np.ndarray:
    """Counts each row's slots of left padding."""
    return np.where(visible.any(axis=1), visible.argmax(axis=1), visible.shape[1]) if visible.size else visible.sum(1)


class ShardedCache(TensorlessCache):
    """Get one from `attach`. `sequences` holds a `Sequence` for each row, which leaves out the row's left padding."""

    def __init__(self, model: Any, store: Store, geometry: dict[str, Any]) -> None:
        super().__init__(geometry["layers"])
        self.model, self.store, self.geometry, self.ranks = model, store, geometry, Ranks(store)
        self.model_identity: dict[str, Any] | None = (
            None  # This is the model as it was when it began to fill the cache.
        )
        # With cut weights, `geometry` and the sequences have only this rank's heads.
        self.partition: Partition | None = getattr(model, "partition", None)
        self.sequences = [(self.partition or store).create(**geometry)]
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
        twin.sequences = [seq.fork() for seq in self.sequences]
        twin._grown = np.empty(0)
        return twin

    def holding(self, seq: Sequence, tokens: np.ndarray) -> "ShardedCache":
        """Returns a cache for the same model whose only row is `seq`, which holds these tokens."""
        other = copy.copy(self)
        other.sequences, other.tokens, other._grown, other._dirty = [seq], tokens[None], np.empty(0), False
        return other

    def bytes_per_rank(self, tokens: int) -> int:
        """Returns the most that a rank needs for a row of so many tokens."""
        seq = self.sequences[0]
        shards = self.partition.shards.size if self.partition else self._store_ranks
        pages = divide_up(tokens, PAGE_TOKENS * shards)
        return BLOCK_BYTES * sum(shape.layout.blocks_for(pages) for shape in seq._geometry.shapes)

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

    def truncate(self, slots: int) -> None:
        if slots < self.length or self._dirty:
            self._dirty = True
            self.tokens = self.tokens[:, :slots]
            for seq, skipped in zip(self.sequences, leading_padding(self.tokens != PADDING), strict=True):
                seq.truncate(self.length - skipped)
            self._dirty = False

    def select_rows(self, rows: list[int]) -> None:
        """Rebuilds the batch from these rows. A row may repeat, and its copies then share their pages."""
        sequences: list[Sequence] = []
        for row in rows:
            seq = self.sequences[row]
            sequences.append(seq.fork() if seq in sequences else seq)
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
        self.truncate(min(map(max, shared)))

    def drop_padding(self, wanted: np.ndarray) -> None:
        """Keeps only the row that has the most of the `wanted` tokens after its left padding."""
        self._check_open()
        self.truncate(self.length)
        rows = [row[count:] for row, count in zip(self.tokens, leading_padding(self.tokens != PADDING), strict=True)]
        best = int(np.argmax([common_prefix(row, wanted) for row in rows]))
        self.select_rows([best])
        self.tokens = rows[best][None]

    @contextlib.contextmanager
    def growing_rows(self, tokens: np.ndarray) -> Iterator[None]:
        """The block extends each row's sequence on its own, so that the batch then holds these tokens."""
        self._dirty = True
        yield
        self.tokens, self._dirty = tokens, False

    def extend(
        self,
        tokens: np.ndarray,
        visible: np.ndarray | None,
        call: Callable[[], Any],
        attend: attention.Attend | None = None,
    ) -> Any:
        """Runs `call`, which calls the model on `tokens`. `visible` is its attention mask over all slots."""
        self._check_open()
        self.ranks.check_same(tokens)
        self.model_identity = self.model_identity or identify(self.model)
        self.truncate(self.length)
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
        skipped = leading_padding(all_tokens != PADDING)
        if (visible & (all_tokens == PADDING)).any():
            raise InvalidRequest("attention_mask shows tokens that were padding before: pass the same mask again")
        if (visible != (all_tokens != PADDING)).any():  # The ids alone no longer explain the new keys.
            all_tokens[:, self.length :][tokens != PADDING] = UNKNOWN
        masks = [self._padding_mask(row[count:]) for row, count in zip(visible, skipped, strict=True)]
        pad_counts = np.maximum(skipped - self.length, 0).tolist()
        self._dirty = True
        result = attention.run_with(self.model, attend or functools.partial(self.attend, pad_counts, masks), call)
        self.tokens = all_tokens
        self._dirty = False
        return result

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

    def _padding_mask(self, visible: np.ndarray) -> Any:
        """Returns a mask that starts at the first hidden key, if there is one. Padding between turns hides keys."""
        return None if visible.all() else torch.tensor(visible[visible.argmin() :], device=self.model.device)

    def attend(
        self, pad_counts: list[int], masks: list[Any], layer: int, q: Any, k: Any, v: Any, options: dict[str, Any]
    ) -> Any:
        """`pad_counts` tells for each row how many of the new tokens are left padding."""
        tokens, masked = q.shape[1], any(mask is not None for mask in masks)
        if len(pad_counts) == 1 and not pad_counts[0] and not masked:
            return self.sequences[0].decode(q[0], k[0], v[0], layer, **options)[None]
        rows = [row for row, count in enumerate(pad_counts) if count < tokens]
        if masked:
            full = [None if masks[row] is None else masks[row].expand(tokens - pad_counts[row], -1) for row in rows]
            options = options | {"mask": full}
        qs, ks, vs = ([array[row, pad_counts[row] :] for row in rows] for array in (q, k, v))
        results = self.store.decode([self.sequences[row] for row in rows], qs, ks, vs, layer, **options)
        out = q.new_zeros((*q.shape[:3], v.shape[3]))
        for row, result in zip(rows, results, strict=True):
            out[row, pad_counts[row] :] = result
        return out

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
