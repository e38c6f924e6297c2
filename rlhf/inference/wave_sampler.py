"""The fallback for a model that cannot use the paged KV cache: a wave of rows must end before the next begins."""

from collections.abc import Iterable, Sequence

from torch import Tensor

from rlhf.chat.completions import CompletionDecoder
from rlhf.errors import UsageError
from rlhf.inference.decoders import CachedDecoder, Decoder, PlainDecoder
from rlhf.inference.device_profile import MAX_ROWS
from rlhf.inference.draw import next_tokens
from rlhf.inference.engine import Request
from rlhf.inference.inference_model import InferenceModel
from rlhf.inference.row import Row
from rlhf.inference.sampler import Drawn, Sampler


def refuse_crossing_longrope_switch(switch: int, prompt_lengths: Iterable[int], new_tokens: int) -> None:
    """No single forward pass has the log-probs of a completion that was sampled on both sides of LongRoPE's switch."""
    for length in prompt_lengths:
        if length <= switch < length + new_tokens:
            raise UsageError(
                f"A prompt of {length} tokens could grow past {switch} (original_max_position_embeddings) with its "
                f"{new_tokens} new ones, and there this model's LongRoPE reads all earlier tokens anew. "
                f"Keep max_prompt_tokens + max_new_tokens within {switch}."
            )


class WaveSampler(Sampler):
    def __init__(self, model: InferenceModel, detokenizer: CompletionDecoder, budget: int) -> None:
        super().__init__(model, detokenizer, budget)
        self._waiting: list[Row] = []
        self._wave: list[Row] = []  # the decoder's rows, in its order
        self._decoder: Decoder | None = None

    def submit(self, request: Request) -> None:
        if switch := self.model.source.longrope_switch:
            refuse_crossing_longrope_switch(switch, [len(request.tokens)], request.max_tokens)
        self._waiting.append(Row(request, request.seed))

    def abort(self, id: int) -> None:
        super().abort(id)
        if any(row.request.id == id and not row.finish_reason for row in self._wave):
            self._restart()
        self._waiting = [row for row in self._waiting if row.request.id != id]

    def _current_need(self) -> tuple[int, int]:
        return len(self._wave), len(self._wave) * max(map(self._row_bytes, self._wave), default=0)

    def _restart(self) -> None:
        self._waiting += [row for row in self._wave if not row.finish_reason]
        self._wave = []
        self._decoder = None

    def _decode(self) -> bool:
        """A wave's rows are given out together, so that their next turns share a wave too."""
        if self._wave or self._waiting:
            self._advance()
        return not self._wave

    def _advance(self) -> None:
        network = self.model.network
        if self._decoder is None:
            self._take_wave()
            decoder = self._decoder = (CachedDecoder if self.model.paths.cached else PlainDecoder)(network)
            hidden_states = _prefill_each_prompt_once(decoder, self._wave)
        else:
            decoder = self._decoder
            unfinished = [index for index, row in enumerate(self._wave) if not row.finish_reason]
            if len(unfinished) < len(self._wave):
                decoder.keep(network.tensor(unfinished))
                self._wave = [self._wave[index] for index in unfinished]
            hidden_states = decoder.decode(network.tensor([row.tokens[-1] for row in self._wave]))
        wave = self._wave
        seeds, positions = network.tensor([(row.seed, row.position) for row in wave]).T
        steps: list[Drawn] = []
        for step in range(min(self.profile.steps_per_sync, *(row.remaining for row in wave))):
            if steps:
                hidden_states = decoder.decode(steps[-1].tokens)
            request = wave[0].request
            drawn = next_tokens(
                self.model.head, hidden_states, request.temperature, seeds, positions + step, request.cut
            )
            steps.append(Drawn(*drawn, hidden_states))
        self._record(wave, steps)
        if all(row.finish_reason for row in wave):
            self._restart()

    def _take_wave(self) -> None:
        """Take the longest rows that fit the budget together. One that exceeds it goes alone."""
        first = max(self._waiting, key=lambda row: row.position)
        switch = self.model.source.longrope_switch or 0
        fitting = [
            row
            for row in sorted(self._waiting, key=lambda row: -row.position)
            if row.can_share_a_step(first) and (row.position >= switch) == (first.position >= switch)
        ]
        self._wave = fitting[: min(max(self.budget // self._row_bytes(first), 1), MAX_ROWS)]
        taken = set(self._wave)
        self._waiting = [row for row in self._waiting if row not in taken]

    def _row_bytes(self, row: Row) -> int:
        return self.footprint.row_in_a_wave(row.position + 1, row.remaining)


def _prefill_each_prompt_once(decoder: Decoder, rows: Sequence[Row]) -> Tensor:
    """→ [B, H]: the hidden state after each row's context."""
    prompts: dict[tuple[int, ...], int] = {}
    indices = [prompts.setdefault(tuple(row.context), len(prompts)) for row in rows]
    hidden_states = decoder.prefill(list(prompts)).clone()  # a view would keep every position's alive
    if len(prompts) == len(rows):
        return hidden_states
    repeats = decoder.network.tensor(indices)
    decoder.keep(repeats)
    return hidden_states[repeats]
