"""Token ids in, token ids out. Draws from softmax(logits / T) and nothing else."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rlhf.batch import by_side
from rlhf.config.model import PolicySettings
from rlhf.errors import UsageError
from rlhf.inference.decoders import Decoder
from rlhf.inference.inference_weights import InferenceWeights
from rlhf.inference.memory_footprint import MemoryFootprint
from rlhf.inference.multi_turn_cache import KVCache, ResumingDecoder
from rlhf.models.log_probs import chosen, distribution
from rlhf.models.network import Head, Network
from rlhf.runtime.memory import GB

# Reading tokens stalls a GPU, so it decodes this many between looks. What a row draws past its end is thrown away.
GPU_STEPS_PER_SYNC = 16


@dataclass
class Turn:
    tokens: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    hidden_states: list[Tensor] = field(default_factory=list)  # pieces [steps, H]; joined, a row for each token
    distributions: list[Tensor] = field(default_factory=list)  # if they were kept, log-probs [V] for each token


def sampler_budget(settings: PolicySettings, device_bytes: int) -> int:
    return int(settings.sampler_memory_gb * GB) if settings.sampler_memory_gb else device_bytes // 5


def refuse_crossing(switch: int, prompt_lengths: Iterable[int], new_tokens: int) -> None:
    """No single forward pass has the log-probs of a completion that was sampled on both sides of LongRoPE's switch."""
    if length := next((length for length in prompt_lengths if length <= switch < length + new_tokens), None):
        raise UsageError(
            f"A prompt of {length} tokens could grow past {switch} (original_max_position_embeddings) with its "
            f"{new_tokens} new ones, and there this model's LongRoPE reads all earlier tokens anew. "
            f"Keep max_prompt_tokens + max_new_tokens within {switch}."
        )


class Sampler:
    resumes = False  # whether it may keep an episode's cache between turns

    def __init__(
        self,
        network: Network,
        decoder: type[Decoder],
        footprint: MemoryFootprint,
        budget: int,
        copies: InferenceWeights | None,
    ) -> None:
        self.network, self.decoder, self.footprint, self.copies = network, decoder, footprint, copies
        self.budget = budget - (copies.size if copies else 0)
        self.steps_per_sync = 1 if network.device.type == "cpu" else GPU_STEPS_PER_SYNC

    @torch.no_grad()
    def sample(
        self,
        contexts: Sequence[Sequence[int]],
        generators: Sequence[np.random.Generator] | None,
        ends: Callable[[Sequence[int], Sequence[int]], object],
        max_tokens: int,
        temperature: float,
        kv_caches: Sequence[KVCache] | None = None,
        keeps_distributions: bool = False,
    ) -> list[Turn]:
        """A turn for each context, until `ends(context, turn)` is true. Without generators, it is greedy.

        Each of `kv_caches` is used up, and filled again for the turn to come, as far as half of the budget goes.
        Distributions are kept only if all fit a quarter of it.
        """
        head, kv_caches = (
            self.network.head(bool(self.copies and self.copies.of_head)),
            kv_caches if self.resumes else None,
        )
        kept = keeps_distributions * self.footprint.distributions(len(contexts) * max_tokens, self.budget)
        if switch := self.network.longrope_switch:
            refuse_crossing(switch, map(len, contexts), max_tokens)
        turns: dict[int, Turn] = {}
        with self.copies.in_use() if self.copies else nullcontext():
            for rows in self._waves([len(context) for context in contexts], max_tokens, kv_caches, self.budget - kept):
                own = [contexts[row] for row in rows], None if generators is None else [generators[row] for row in rows]
                own_pasts = kv_caches and [kv_caches[row] for row in rows]
                room = (
                    self.budget // 2 - sum(past.size for past in kv_caches or ()) + sum(p.size for p in own_pasts or ())
                )
                wave = self._sample_together(head, *own, ends, max_tokens, temperature, own_pasts, room, kept > 0)
                turns.update(zip(rows, wave, strict=True))
        return [turns[row] for row in range(len(contexts))]

    def _waves(
        self, lengths: Sequence[int], max_tokens: int, kv_caches: Sequence[KVCache] | None, budget: int
    ) -> list[list[int]]:
        """A row without a past would make the rest of its wave read everything again."""
        waves: list[list[int]] = []
        for remembers in (True, False):
            alike = [row for row in range(len(lengths)) if bool(kv_caches and kv_caches[row].layers) == remembers]
            for rows in by_side(lengths, alike, self.network.longrope_switch):
                for wave in self.footprint.waves(
                    [lengths[row] for row in rows], max_tokens, budget // 2 if kv_caches else budget
                ):
                    waves.append([rows[place] for place in wave])
        return waves

    def _sample_together(
        self,
        head: Head,
        contexts: Sequence[Sequence[int]],
        generators: Sequence[np.random.Generator] | None,
        ends: Callable[[Sequence[int], Sequence[int]], object],
        max_tokens: int,
        temperature: float,
        kv_caches: Sequence[KVCache] | None,
        room: int,
        keeps_distributions: bool,
    ) -> list[Turn]:
        """`room` is the bytes that the new pasts may take."""
        device, width = self.network.device, max(map(len, contexts))
        decoder = ResumingDecoder(self.network) if kv_caches else self.decoder(self.network)
        hidden_states = _start_each_context_once(decoder, contexts, kv_caches)
        turns = [Turn() for _ in contexts]
        live = list(range(len(contexts)))
        tokens: Tensor | None = None
        kept = torch.empty(0, len(live))
        for drawn in range(0, max_tokens, self.steps_per_sync):
            steps, records = min(self.steps_per_sync, max_tokens - drawn), []
            noise = None if generators is None else self._noise([generators[row] for row in live], steps)
            for step in range(steps):
                if tokens is not None:
                    hidden_states = decoder.decode(tokens)
                log_probs = distribution(head, hidden_states, temperature)
                tokens = log_probs.argmax(-1) if noise is None else draw(log_probs, noise[:, step])
                records.append((tokens, chosen(log_probs, tokens), hidden_states))
                if keeps_distributions:  # in one piece: many would leave gaps in a CPU's heap
                    kept = kept if len(kept) else log_probs.new_empty(max_tokens, *log_probs.shape)
                    kept[drawn + step, : len(live)] = log_probs

            new_tokens, new_log_probs, new_features = (torch.stack(record, 1) for record in zip(*records, strict=True))
            going = []
            for place, (ids, logs) in enumerate(zip(new_tokens.tolist(), new_log_probs.tolist(), strict=True)):
                turn, before = turns[live[place]], drawn
                for token in ids:
                    turn.tokens.append(token)
                    if ends(contexts[live[place]], turn.tokens):
                        break
                else:
                    going.append(place)
                turn.log_probs += logs[: len(turn.tokens) - before]
                turn.hidden_states.append(new_features[place, : len(turn.tokens) - before])
                turn.distributions += kept[before : len(turn.tokens), place].unbind()
            for place in sorted({*range(len(live))} - {*going}) if kv_caches else ():
                row, known = live[place], len(contexts[live[place]])
                past = cast(ResumingDecoder, decoder).past(place, width - known, known + len(turns[row].tokens) - 1)
                if kv_caches and past.size <= room:
                    kv_caches[row].layers, room = past.layers, room - past.size
            if not going:
                break
            if len(going) < len(live):
                going = _with_fewest_moves(going)
                rows = torch.tensor(going, device=device)
                decoder.keep(rows)
                tokens, live = new_tokens[rows, -1], [live[place] for place in going]
        return turns

    def _noise(self, generators: Sequence[np.random.Generator], steps: int) -> Tensor:
        """[B, steps, 2, ⌈√V⌉]. Drawn on the host, so that an episode is the same on every device."""
        side = math.isqrt(self.network.vocabulary_size - 1) + 1
        noise = np.stack([generator.gumbel(size=(steps, 2, side)) for generator in generators])
        return torch.from_numpy(noise).float().to(self.network.device)


def _with_fewest_moves(places: list[int]) -> list[int]:
    """The same places, with the last ones in the gaps, so that the others' cache can stay where it is."""
    staying, last = set(places), reversed(places)
    return [place if place in staying else next(last) for place in range(len(places))]


def _start_each_context_once(
    decoder: Decoder, contexts: Sequence[Sequence[int]], kv_caches: Sequence[KVCache] | None
) -> Tensor:
    places: dict[tuple[int, ...], int] = {}
    rows = [places.setdefault(tuple(context), len(places)) for context in contexts]
    if kv_caches:
        hidden_states = cast(ResumingDecoder, decoder).prefill(
            list(places), list(dict(zip(rows, kv_caches, strict=True)).values())
        )
        for past in kv_caches:
            past.layers = []
    else:
        hidden_states = decoder.prefill(list(places))
    hidden_states = hidden_states.clone()  # a view would keep every position's alive
    if len(places) == len(contexts):
        return hidden_states
    repeats = torch.tensor(rows, device=hidden_states.device)
    decoder.keep(repeats)
    return hidden_states[repeats]


def draw(log_probs: Tensor, noise: Tensor) -> Tensor:
    """[B, V], Gumbel noise [B, 2, S] with S² ≥ V → [B]: Gumbel-max for one of S blocks, then for a token in it.

    That is exact, needs 2√V random numbers instead of V, and, unlike a search of the cumulative sum, is almost never
    changed by the rounding that comes with another batch shape.
    """
    (rows, vocabulary), side = log_probs.shape, noise.shape[-1]
    blocks = F.pad(log_probs.exp(), (0, side * side - vocabulary)).view(rows, side, side)
    block = (blocks.sum(-1).log() + noise[:, 0]).argmax(-1)
    inside = (blocks[torch.arange(rows, device=block.device), block].log() + noise[:, 1]).argmax(-1)
    return block * side + inside
