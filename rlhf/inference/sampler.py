"""The sampler is the local engine's decoding loop. It draws from softmax(logits / T) and from nothing else."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rlhf.chat.completions import CompletionDecoder
from rlhf.chat.markup import Markup
from rlhf.config.model import PolicySettings
from rlhf.errors import UsageError
from rlhf.inference import parity_checks
from rlhf.inference.decoders import Decoder
from rlhf.inference.engine import Completion, FinishReason, Request
from rlhf.inference.inference_weights import InferenceWeights
from rlhf.inference.memory_footprint import MemoryFootprint
from rlhf.inference.multi_turn_cache import KVCache, ResumingDecoder
from rlhf.inference.stop_strings import ends_with_stop_string
from rlhf.models.log_probs import distribution, gather_log_probs
from rlhf.models.network import Head
from rlhf.models.policy import Policy
from rlhf.runtime.memory import GB
from rlhf.utils.row_splitting import split_at_length

# Reading tokens stalls a GPU, so it decodes this many between reads. What a row draws past its end is thrown away.
GPU_STEPS_PER_SYNC = 16


@dataclass
class _Row:
    """A request, and what has been sampled for it so far."""

    request: Request
    kv_cache: KVCache | None  # the prefill empties it, and it is filled again for the request's next turn
    generator: np.random.Generator
    finish_reason: FinishReason | None = None
    tokens: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    hidden_states: list[Tensor] = field(default_factory=list)  # chunks [steps, H]
    distributions: list[Tensor] = field(default_factory=list)  # if they are kept, log-probs [V] for each token


def sampler_budget(settings: PolicySettings, device_bytes: int) -> int:
    """The bytes that sampling may use."""
    return int(settings.sampler_memory_gb * GB) if settings.sampler_memory_gb else device_bytes // 5


def refuse_crossing_longrope_switch(switch: int, prompt_lengths: Iterable[int], new_tokens: int) -> None:
    """No single forward pass has the log-probs of a completion that was sampled on both sides of LongRoPE's switch."""
    for length in prompt_lengths:
        if length <= switch < length + new_tokens:
            raise UsageError(
                f"A prompt of {length} tokens could grow past {switch} (original_max_position_embeddings) with its "
                f"{new_tokens} new ones, and there this model's LongRoPE reads all earlier tokens anew. "
                f"Keep max_prompt_tokens + max_new_tokens within {switch}."
            )


class Sampler:
    def __init__(self, policy: Policy, budget: int) -> None:
        """Runs the parity checks, so make it within `policy.for_inference()`. `budget` is in bytes."""
        network = self.network = policy.network
        compute = policy.runtime.dtype
        self.decoder = parity_checks.fastest_decoder(policy)
        self.weights = InferenceWeights(network.model, compute, network.device.type, budget)
        if self.weights.size and not parity_checks.are_exact(policy, self.weights):
            self.weights = InferenceWeights(network.model, compute, network.device.type, sampler_budget=0)
        self.budget = budget - self.weights.size
        self.footprint = MemoryFootprint.of(policy.model, compute)
        self.detokenizer = CompletionDecoder(Markup(policy.tokenizer), None)
        self.steps_per_sync = 1 if network.device.type == "cpu" else GPU_STEPS_PER_SYNC

    @torch.no_grad()
    def sample(self, requests: Sequence[Request], kv_caches: Mapping[int, KVCache], version: int) -> list[Completion]:
        """Complete requests that have the same temperature and `max_tokens`.

        `kv_caches`, by request id, may take half of the budget. Distributions are kept only if all fit a quarter of it.
        """
        rows = [_Row(request, kv_caches.get(request.id), request.generator()) for request in requests]
        max_tokens = requests[0].max_tokens
        if switch := self.network.longrope_switch:
            refuse_crossing_longrope_switch(switch, (len(request.tokens) for request in requests), max_tokens)
        distribution_bytes = 0
        if requests[0].wants_distributions:
            distribution_bytes = self.footprint.distributions(len(requests) * max_tokens, self.budget)
        budget = (self.budget - distribution_bytes) // (2 if kv_caches else 1)
        head = self.network.head(self.weights.copies_head)
        with self.weights.in_use():
            for wave in self._waves(rows, max_tokens, budget):
                self._decode(head, wave, kv_caches, keeps_distributions=distribution_bytes > 0)
        return [
            Completion(
                row.request.id,
                row.tokens,
                row.log_probs,
                cast(FinishReason, row.finish_reason),
                version,
                version,
                torch.cat(row.hidden_states),
                row.distributions,
            )
            for row in rows
        ]

    def _waves(self, rows: Sequence[_Row], max_tokens: int, budget: int) -> list[list[_Row]]:
        """Group the rows into waves that are each sampled as one batch, longest prompt first, within `budget` bytes.

        A row that exceeds the budget goes alone. Rows without a KV cache go apart, since one would make the rest of its
        wave prefill everything again.
        """
        lengths = [len(row.request.tokens) for row in rows]
        waves = []
        for is_cached in (True, False):
            indices = [
                index for index, row in enumerate(rows) if bool(row.kv_cache and row.kv_cache.tokens) == is_cached
            ]
            for side in split_at_length(lengths, indices, self.network.longrope_switch):
                waiting = sorted(side, key=lambda index: -lengths[index])
                while waiting:
                    size = max(budget // self.footprint.sampling(1, lengths[waiting[0]], max_tokens), 1)
                    waves.append([rows[index] for index in waiting[:size]])
                    del waiting[:size]
        return waves

    def _decode(
        self, head: Head, running: list[_Row], kv_caches: Mapping[int, KVCache], keeps_distributions: bool
    ) -> None:
        """Sample one wave to its end. A finished row leaves the batch."""
        max_tokens = running[0].request.max_tokens
        temperature = running[0].request.temperature
        width = max(len(row.request.tokens) for row in running)
        decoder = ResumingDecoder(self.network) if kv_caches else self.decoder(self.network)
        hidden_states = _prefill_each_prompt_once(decoder, running)
        cache_room = self.budget // 2 - sum(cache.size for cache in kv_caches.values())
        tokens: Tensor | None = None
        # [steps, B, V], in one allocation, since many would fragment a CPU's heap
        distributions = torch.empty(0, len(running))
        for start in range(0, max_tokens, self.steps_per_sync):
            steps = min(self.steps_per_sync, max_tokens - start)
            noise = self._noise(running, steps) if temperature else None
            records = []
            for step in range(steps):
                if tokens is not None:
                    hidden_states = decoder.decode(tokens)
                log_probs = distribution(head, hidden_states, temperature or 1)
                tokens = log_probs.argmax(-1) if noise is None else draw(log_probs, noise[:, step])
                records.append((tokens, gather_log_probs(log_probs, tokens), hidden_states))
                if keeps_distributions:
                    if not len(distributions):
                        distributions = log_probs.new_empty(max_tokens, *log_probs.shape)
                    distributions[start + step, : len(running)] = log_probs

            new_tokens, new_log_probs, new_states = (torch.stack(record, 1) for record in zip(*records, strict=True))
            token_lists = new_tokens.tolist()
            log_prob_lists = new_log_probs.tolist()
            for index, row in enumerate(running):
                taken = self._extend(row, token_lists[index])
                row.log_probs += log_prob_lists[index][:taken]
                row.hidden_states.append(new_states[index, :taken])
                row.distributions += distributions[start : start + taken, index].unbind()
                if row.finish_reason and row.kv_cache:
                    prompt = row.request.tokens
                    padding = width - len(prompt)
                    cache = cast(ResumingDecoder, decoder).kv_cache(index, padding, prompt + row.tokens[:-1])
                    if cache.size <= cache_room:
                        vars(row.kv_cache).update(vars(cache))
                        cache_room -= cache.size
            unfinished = [index for index, row in enumerate(running) if row.finish_reason is None]
            if not unfinished:
                break
            if len(unfinished) < len(running):
                unfinished = _with_fewest_moves(unfinished)
                indices = self.network.tensor(unfinished)
                decoder.keep(indices)
                tokens = new_tokens[indices, -1]
                running = [running[index] for index in unfinished]

    def _extend(self, row: _Row, tokens: list[int]) -> int:
        """Add the tokens up to and including the one that ends the row. Returns how many that is."""
        request = row.request
        for taken, token in enumerate(tokens, 1):
            row.tokens.append(token)
            if token in request.stop_ids:
                row.finish_reason = "stop_token"
            elif ends_with_stop_string(self.detokenizer, request.tokens, row.tokens, request.stop_strings):
                row.finish_reason = "stop_string"
            elif len(row.tokens) == request.max_tokens:
                row.finish_reason = "length"
            if row.finish_reason:
                return taken
        return len(tokens)

    def _noise(self, rows: Sequence[_Row], steps: int) -> Tensor:
        """Gumbel noise [B, steps, 2, ⌈√V⌉]. It is drawn on the host, so that an episode is the same on every device."""
        side = math.isqrt(self.network.vocabulary_size - 1) + 1
        noise = np.stack([row.generator.gumbel(size=(steps, 2, side)) for row in rows])
        return torch.from_numpy(noise).float().to(self.network.device)


def _with_fewest_moves(indices: list[int]) -> list[int]:
    """The same indices, with the last ones moved into the gaps, so that the others' KV cache can stay where it is."""
    staying = set(indices)
    last = reversed(indices)
    return [index if index in staying else next(last) for index in range(len(indices))]


def _prefill_each_prompt_once(decoder: Decoder, rows: Sequence[_Row]) -> Tensor:
    """→ [B, H]: the hidden state after each row's prompt."""
    prompts: dict[tuple[int, ...], int] = {}
    indices = [prompts.setdefault(tuple(row.request.tokens), len(prompts)) for row in rows]
    if isinstance(decoder, ResumingDecoder):
        caches = [row.kv_cache or KVCache() for row in rows]
        hidden_states = decoder.prefill(list(prompts), list(dict(zip(indices, caches, strict=True)).values()))
        for cache in caches:
            cache.tokens = []
            cache.layers = []
    else:
        hidden_states = decoder.prefill(list(prompts))
    hidden_states = hidden_states.clone()  # a view would keep every position's alive
    if len(prompts) == len(rows):
        return hidden_states
    repeats = decoder.network.tensor(indices)
    decoder.keep(repeats)
    return hidden_states[repeats]


def draw(log_probs: Tensor, noise: Tensor) -> Tensor:
    """[B, V], Gumbel noise [B, 2, S] with S² ≥ V → [B]: Gumbel-max for one of S blocks, then for a token in it.

    That is exact, needs 2√V random numbers instead of V, and, unlike a search of the cumulative sum, is almost never
    changed by the rounding that comes with another batch shape.
    """
    rows, vocabulary = log_probs.shape
    side = noise.shape[-1]
    blocks = F.pad(log_probs.exp(), (0, side * side - vocabulary)).view(rows, side, side)
    block = (blocks.sum(-1).log() + noise[:, 0]).argmax(-1)
    inside = (blocks[torch.arange(rows, device=block.device), block].log() + noise[:, 1]).argmax(-1)
    return block * side + inside
