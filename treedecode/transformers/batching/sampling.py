"""Chooses a token for each answer of a batch, on the model's device. Each row keeps its own settings and draws."""

from typing import Any

import numpy as np
import torch
from torch.nn.functional import pad

from ..forward import logprob_rows
from ..greedy import NOT_FINITE, greedy
from .copies import download, upload
from .generation import Generation
from .messages import Logprobs
from .runner import logprobs_of
from .scheduler import NO_TOKEN_ALLOWED

LARGEST = torch.finfo(torch.float32).max
GROUP_TOKENS = 512
COLDEST = 1e-30  # A lower temperature would be zero in float32.


class _State:
    """What the choice of one answer's next token depends on, besides its settings."""

    def __init__(self, generation: Generation, vocabulary: int, device: Any, grammars: Any) -> None:
        order, settings = generation.order, generation.order.sampling
        self.draws = np.random.default_rng([settings.seed, generation.choice])
        self.grammar = grammars.matcher(order.grammar) if order.grammar else None
        self.offsets = self.seen = None
        if settings.logit_bias or settings.presence_penalty or settings.frequency_penalty:
            offsets = np.zeros(vocabulary, np.float32)
            offsets[list(settings.logit_bias)] = list(settings.logit_bias.values())
            self.offsets = upload(offsets, device)
        if settings.repetition_penalty != 1:
            seen = np.zeros(vocabulary, bool)
            seen[generation.prompt] = True
            self.seen = upload(seen, device)
        self._settings, self._generated = settings, set[int]()

    def add(self, token: int) -> None:
        penalty = self._settings.frequency_penalty + self._settings.presence_penalty * (token not in self._generated)
        self._generated.add(token)
        if penalty and self.offsets is not None:
            self.offsets[token].sub_(penalty)
        if self.seen is not None:
            self.seen[token].fill_(True)
        if self.grammar:
            self.grammar.add(token)


class Sampler:
    """`start` only queues work behind the model's step, and `finish` waits for the result."""

    def __init__(self, grammars: Any = None, engine_device: str = "cpu") -> None:
        """Orders with a grammar need `grammars`, whose `matcher` says which tokens are allowed."""
        self._grammars, self._engine_device = grammars, engine_device
        self._batch: list[Generation] = []

    def start(self, batch: list[Generation], logits: Any) -> Any:
        """Returns the tokens on the device."""
        self._batch, self._device = batch, logits.device
        for each in batch:
            if each.sampling is None:
                each.sampling = _State(each, logits.shape[1], logits.device, self._grammars)
            else:
                each.sampling.add(each.generated[-1])
        scores = self._adjusted(logits)
        best, tokens = greedy(scores, self._engine_device)
        if rows := [row for row, each in enumerate(batch) if each.order.sampling.temperature]:
            index = self._upload(rows, np.int64)
            drawn = self._draw([batch[row] for row in rows], scores[index].float() - best[index, None])
            tokens[index] = drawn.where(tokens[index] >= 0, NOT_FINITE)
        tops = [each.order.logprobs for each in batch if each.order.logprobs is not None]
        self._logprobs = download(logprob_rows(logits, tokens.clamp(min=0), max(tops))) if tops else None
        if scores is not logits:
            tokens = tokens.where(best > -torch.inf, NO_TOKEN_ALLOWED).where(logits.amax(dim=1).isfinite(), NOT_FINITE)
        self._tokens = download(tokens)
        return tokens

    def finish(self) -> tuple[list[int], list[Logprobs | None]]:
        batch, self._batch = self._batch, []
        if not batch:
            return [], []
        if self._logprobs is None:
            return self._tokens(), [None] * len(batch)
        tops = zip(self._logprobs(), (each.order.logprobs for each in batch), strict=True)
        return self._tokens(), [None if top is None else logprobs_of(row, top) for row, top in tops]

    def _upload(self, values: Any, dtype: Any = np.float32) -> Any:
        return upload(np.asarray(values, dtype), self._device)

    def _adjusted(self, logits: Any) -> Any:
        """Applies the penalties, the bias and the masks. Returns `logits` itself if no row has any."""
        batch = list(enumerate(self._batch))
        repeats = {row: each.sampling.seen for row, each in batch if each.sampling.seen is not None}
        offsets = {row: each.sampling.offsets for row, each in batch if each.sampling.offsets is not None}
        masks = {row: mask for row, each in batch if (mask := _forbidden(each, logits.shape[1])) is not None}
        if not (repeats or offsets or masks):
            return logits
        scores = logits.to(torch.float32, copy=True)
        if repeats:
            index = self._upload(list(repeats), np.int64)
            factors = self._upload([[self._batch[row].order.sampling.repetition_penalty] for row in repeats])
            own, factors = scores[index], factors.clamp(COLDEST, LARGEST)
            penalised = torch.where(own > 0, own / factors, own * factors).clamp(-LARGEST, LARGEST)
            scores[index] = penalised.where(torch.stack(list(repeats.values())), own)
        if offsets:
            scores[self._upload(list(offsets), np.int64)] += torch.stack(list(offsets.values()))
        if masks:
            index = self._upload(list(masks), np.int64)
            scores[index] = scores[index].masked_fill(self._upload(list(masks.values()), bool), -torch.inf)
        return scores

    def _draw(self, batch: list[Generation], scores: Any) -> Any:
        """Each row's largest score is zero. The filters come in transformers' order: top-k, top-p, then min-p."""
        settings, vocabulary = [each.order.sampling for each in batch], scores.shape[1]
        counts = [min(own.top_k or vocabulary, vocabulary) for own in settings]
        table = [(max(own.temperature, COLDEST), own.top_p, own.min_p) for own in settings]
        temperature, top_p, least = self._upload(table).T[..., None]
        weights = (scores / temperature).exp()  # The largest is 1, so min-p is a bound on the weights themselves.
        if filtered := [n for n, own in zip(counts, settings, strict=True) if n < vocabulary or own.top_p < 1]:
            top_k = self._upload(counts, np.int64)[:, None]
            bound = _least_kept(weights, top_k.clamp(max=max(filtered)), top_p, max(filtered))
            least = least.maximum(bound.where((top_k < vocabulary) | (top_p < 1), 0))
        draws = self._upload([[each.sampling.draws.random()] for each in batch], np.float64)
        return _quantile(weights.where(weights >= least, 0), draws, right=True)[:, 0]


def _least_kept(weights: Any, top_k: Any, top_p: Any, most: int) -> Any:
    """Returns each row's smallest weight that passes both filters."""
    largest = weights.topk(most).values if most < weights.shape[1] else weights.sort(descending=True).values
    last = _quantile(largest.where(torch.arange(most, device=weights.device) < top_k, 0), top_p, right=False)
    return largest.gather(1, last.minimum(top_k - 1))


def _quantile(weights: Any, fractions: Any, right: bool) -> Any:
    """Returns the index at which each row's running sum reaches this fraction of its total, or with `right` passes it.

    It first finds the group, because a GPU gives one running sum over a whole row to a single thread block.
    """
    groups = pad(weights, (0, -weights.shape[1] % GROUP_TOKENS)).unflatten(1, (-1, GROUP_TOKENS))
    sums = groups.sum(dim=2, dtype=torch.float64).cumsum(dim=1)
    wanted = sums[:, -1:] * fractions
    group = torch.searchsorted(sums, wanted, right=right).clamp(max=groups.shape[1] - 1)
    own = groups.take_along_dim(group[:, :, None], dim=1)[:, 0].cumsum(dim=1, dtype=torch.float64)
    # Rounding must not carry the search past the group's last weight, on to tokens that are forbidden.
    rest = (wanted - pad(sums, (1, 0)).gather(1, group)).minimum(own[:, -1:] * (1 - 1e-15))
    return group * GROUP_TOKENS + torch.searchsorted(own, rest, right=right)


def _forbidden(generation: Generation, vocabulary: int) -> np.ndarray | None:
    order, grammar = generation.order, generation.sampling.grammar
    mask = ~grammar.allowed(vocabulary) if grammar else None
    if len(generation.generated) < order.min_tokens:
        mask = np.zeros(vocabulary, bool) if mask is None else mask
        mask[order.stop_ids] = True
    return mask
