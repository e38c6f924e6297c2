"""A model that samples, and is compared with a reference."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, cast

import torch
from torch import Tensor, nn

from rlhf.algorithms.kl import entropy, kl_and_entropy
from rlhf.batch import Batch
from rlhf.config.model import PolicySettings
from rlhf.episode import Episode
from rlhf.errors import UsageError
from rlhf.inference.inference_weights import InferenceWeights
from rlhf.inference.memory_footprint import MemoryFootprint
from rlhf.inference.sampler import Sampler, sampler_budget
from rlhf.models import model_utils, pretrained
from rlhf.models.loading import ModelSource
from rlhf.models.log_probs import chosen, chunk_rows, distribution
from rlhf.models.network import Backbone, Head, Network, fuse_activations
from rlhf.models.parity_checks import STEPS, can_copy, can_resume, fastest_exact
from rlhf.runtime import memory
from rlhf.runtime.processes import Runtime

PROBE_TEXT = "Some plain words, to see how the model reads them: 1, 2 and 3."


class Policy:
    """As it is here, it is never trained, and its reference is `baseline`. Without one, it has no KL."""

    baseline: "Policy | None" = None

    def __init__(self, source: ModelSource, micro_batch_tokens: int | None, runtime: Runtime) -> None:
        self.runtime, self.tokenizer = runtime, source.tokenizer
        self.micro_batch_tokens = runtime.pass_tokens(micro_batch_tokens)
        self.model: Any = self._load(source)
        budget = sampler_budget(cast(PolicySettings, source.settings), memory.capacity(runtime.device))
        with self.for_inference(), pretrained.quiet():
            self.network, decoder = fastest_exact(self.model, probe(source))
            copies = InferenceWeights(self.network.model, runtime.dtype, runtime.device.type, budget)
            exact = copies if not copies.size or can_copy(self.network, copies, probe(source)) else None
            self.sampler = Sampler(self.network, decoder, MemoryFootprint.of(self.model, runtime.dtype), budget, exact)
            if getattr(source.settings, "has_turns", False):
                self.sampler.resumes = can_resume(self.model, self.network, decoder, probe(source))

    def _load(self, source: ModelSource) -> Any:
        model = source.load(self.runtime.dtype, self.runtime.device)
        self.fingerprint = model_utils.fingerprint(model)
        fuse_activations(model)
        checked_network(model)
        return nn.Module.to(model, self.runtime.device).eval()  # transformers' own `to` refuses some quantised models

    # Each of these two is collective on entry. Inside, each process may do as much or as little as it has to.

    @contextmanager
    def for_inference(self) -> Iterator[None]:
        """For `sampler`."""
        with torch.no_grad(), self.runtime.autocast():
            yield

    def comparing(self, with_reference: bool = True) -> AbstractContextManager[None]:
        """For `compare_with_reference`."""
        return self.for_inference()

    def _as_reference(self) -> AbstractContextManager[None]:
        """Around each use of what `_reference` gave."""
        return nullcontext()

    def _reference(self, own_head: Head) -> tuple[Network, Head] | None:
        return (self.baseline.network, self.baseline.network.head()) if self.baseline else None

    def compare_with_reference(
        self,
        episodes: Sequence[Episode],
        hidden_states: list[Tensor],
        temperature: float,
        with_reference: bool = True,
        distributions: Sequence[list[Tensor]] = (),
    ) -> None:
        """Fill in reference log-probs, exact KLs and entropies.

        The sampler's `hidden_states` spare the policy a pass, and its `distributions`, if it has kept them, the head too.
        """
        head = self.network.head()
        reference, reference_head = (self._reference(head) if with_reference else None) or (None, head)
        rows_at_once = max(chunk_rows(self.network) // 8, 1)  # several tensors of that size are alive together
        for rows, batch in self._micro_batches(reference or self.network, episodes):
            own_features = reference_features = torch.cat([hidden_states[row] for row in rows])
            if reference:
                with self._as_reference():
                    reference_features = reference.action_hidden_states(batch)
            inputs = (own_features, reference_features, batch.tokens.gather(1, batch.positions)[batch.mask])
            results, kept = [], [table for row in rows for table in distributions[row]] if distributions else []
            for own, other, taken in zip(*(tensor.split(rows_at_once) for tensor in inputs), strict=True):
                known, kept = kept[: len(own)], kept[len(own) :]
                log_p = torch.stack(known) if known else distribution(head, own, temperature)
                if not reference:
                    results.append(entropy(log_p).expand(3, -1))
                    continue
                with self._as_reference():
                    log_q = distribution(reference_head, other, temperature)
                results.append(torch.stack([chosen(log_q, taken), *kl_and_entropy(log_p, log_q)]))
            table = torch.cat(results, dim=1).cpu().split([len(hidden_states[row]) for row in rows], dim=1)
            for row, figures in zip(rows, table, strict=True):
                log_probs, kls, episodes[row].entropies = figures.tolist()
                if reference:
                    episodes[row].reference_log_probs, episodes[row].kls = log_probs, kls

    def _micro_batches(self, trunk: Backbone, episodes: Sequence[Episode]) -> Iterator[tuple[list[int], Batch]]:
        acted = [row for row, episode in enumerate(episodes) if any(episode.is_action)]
        if acted:
            batch = Batch.of([episodes[row] for row in acted])
            for places in trunk.micro_batches(batch, self.micro_batch_tokens, range(len(acted))):
                yield [acted[place] for place in places], batch.select(places, self.runtime.device)


def probe(source: ModelSource) -> list[int]:
    ids = source.tokenizer.encode(PROBE_TEXT, add_special_tokens=False) or [0]
    switch = pretrained.longrope_switch(source.config)  # the checks add a few tokens, and must stay below it
    length = max(min(24, source.context_length or 24, switch - STEPS if switch else 24), STEPS + 2)
    return (ids * length)[:length]


def checked_network(model: Any) -> Network:
    network = Network(model)
    if network.output_layer is None:
        raise UsageError(
            f"The model, a {type(model).__name__}, has no output layer. Load it with AutoModelForCausalLM."
        )
    return network
