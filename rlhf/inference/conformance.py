"""The conformance suite, which every engine must pass. Its expected values come from the model's own forward pass."""

import time
from dataclasses import dataclass, replace
from typing import Any, get_args

import torch
from torch import Tensor

from rlhf.errors import UsageError
from rlhf.inference.engine import Completion, Engine, FinishReason, PolicyWeights, Request

TEXT = "The engine reads these plain words, and then goes on with them."
SECONDS_TO_COMPLETE = 300  # after the last completion, before a request counts as lost
MAX_DEVIATIONS = 4  # standard deviations. A sound engine exceeds this about once in 15,000 checks


@torch.no_grad()
def check_engine(engine: Engine, model: Any, tokenizer: Any, tolerance: float = 1e-3) -> None:
    """Raise UsageError at the first rule that the engine breaks.

    `model` stands in for the learner: the engine's model, loaded in fp32, perhaps with a peft adapter. Its weights are
    changed, and put back at the end. `tolerance` is for the mean error of a completion's log-probs.
    """
    _require(isinstance(engine, Engine), "it is an instance of rlhf.Engine")
    ids = tokenizer.encode(TEXT)
    requests = [Request(id, ids[: 1 + id % 8], max_tokens=12, temperature=0.7, seed_key=(id,)) for id in range(48)]
    suite = _Suite(engine, model.eval(), tokenizer, tolerance, requests)
    trained = {weight: weight.clone() for weight in model.parameters() if weight.requires_grad}
    noise = torch.Generator().manual_seed(0)
    try:
        suite.update_weights()
        with engine.awake():
            suite.check_sampling()
            suite.check_stopping()
            # An aborted request gets no completion, and requests with different settings may share the queue.
            engine.submit(requests[0])
            engine.abort(0)
            suite.complete(requests[1], replace(requests[2], max_tokens=3, temperature=1.0))
            request = replace(requests[0], may_continue=True)
            for turn in range(3):
                if turn == 2:  # the last turn must not use the KV cache of the old weights
                    for weight in trained:
                        weight += 0.05 * torch.randn(weight.shape, generator=noise).to(weight)
                    suite.update_weights()
                (completion,) = suite.complete(request)
                request = replace(request, tokens=request.tokens + completion.tokens)
    finally:
        for weight, values in trained.items():
            weight.copy_(values)
        suite.update_weights()


def _require(condition: Any, rule: str) -> None:
    if not condition:
        raise UsageError(f"The engine breaks this rule: {rule}.")


@dataclass
class _Suite:
    engine: Engine
    model: Any
    tokenizer: Any
    tolerance: float
    requests: list[Request]
    version: int = 0

    def update_weights(self) -> None:
        self.version += 1
        self.engine.update_weights(PolicyWeights(self.model, self.engine.takes_frozen_weights), self.version)

    def expected(self, request: Request, completion: Completion) -> Tensor:
        """[tokens, V]: the log-probs from which each token should have been drawn."""
        tokens = torch.tensor([request.tokens + completion.tokens], device=self.model.device)
        logits = self.model(input_ids=tokens).logits[0, len(request.tokens) - 1 : -1].float().cpu()
        return (logits / (request.temperature or 1)).log_softmax(-1)

    def complete(self, *requests: Request) -> list[Completion]:
        """Run the requests to their end, and check the rules that hold for every completion."""
        for request in requests:
            self.engine.submit(request)
        ended: list[Completion] = []
        deadline = time.monotonic() + SECONDS_TO_COMPLETE
        while len(ended) < len(requests):
            new = self.engine.step()
            _require(isinstance(new, list), "step returns a list, which may be empty")
            _require(new or time.monotonic() < deadline, "every request completes")
            ended += new
            if new:
                deadline = time.monotonic() + SECONDS_TO_COMPLETE
        by_id = {completion.id: completion for completion in ended}
        are_the_same = sorted(completion.id for completion in ended) == sorted(request.id for request in requests)
        _require(are_the_same, "only a request that was not aborted completes, and only once")
        for request in requests:
            completion = by_id[request.id]
            got = f"(it gave {completion!r:.400})"
            are_lists = isinstance(completion.tokens, list) and isinstance(completion.log_probs, list)
            count = len(completion.tokens)
            _require(
                are_lists and 0 < count == len(completion.log_probs),
                f"tokens and log_probs are lists of one length {got}",
            )
            _require(count <= request.max_tokens, f"max_tokens is the limit, here {request.max_tokens} {got}")
            _require(completion.finish_reason in get_args(FinishReason), f"finish_reason is a {FinishReason} {got}")
            is_current = completion.first_version == completion.last_version == self.version
            _require(is_current, f"a completion has its version from update_weights, here {self.version} {got}")
            expected = self.expected(request, completion)[range(count), completion.tokens]
            error = (torch.tensor(completion.log_probs) - expected).abs().mean()
            _require(
                error < self.tolerance, f"log-probs are of softmax(logits / T) with the newest weights ({error=:.2g})"
            )
        return [by_id[request.id] for request in requests]

    def check_sampling(self) -> None:
        # A hidden top-k or top-p leaves the log-probs right, but makes the tokens likelier than chance would.
        requests = [replace(request, temperature=1.5) for request in self.requests]
        completions = self.complete(*requests)
        log_probs = torch.cat(list(map(self.expected, requests, completions))).clamp(min=-1e4)
        means = (log_probs.exp() * log_probs).sum(-1, keepdim=True)
        spread = (log_probs.exp() * (log_probs - means).square()).sum().sqrt()
        excess = sum(sum(completion.log_probs) for completion in completions) - means.sum()
        _require(excess.abs() < MAX_DEVIATIONS * spread, "tokens are drawn from the whole of softmax(logits / T)")
        _require(completions[0].tokens != completions[8].tokens, "another seed gives another completion")
        _require(self.complete(requests[3])[0].tokens == completions[3].tokens, "a seed fixes it, in any batch")
        greedy = replace(requests[7], temperature=0)
        (completion,) = self.complete(greedy)
        expected = self.expected(greedy, completion)
        shortfall = expected.amax(-1) - torch.tensor(completion.log_probs)
        _require(shortfall.mean() < self.tolerance, "a temperature of 0 is greedy")

    def check_stopping(self) -> None:
        completions = self.complete(*self.requests[:16])
        _require(
            {(len(c.tokens), c.finish_reason) for c in completions} == {(12, "length")},
            "without stop_ids and stop_strings it samples max_tokens, and gives the reason 'length'",
        )
        for request, completion in zip(self.requests, completions, strict=False):
            stop = completion.tokens[5]
            tokens = completion.tokens[: completion.tokens.index(stop) + 1]
            (stopped,) = self.complete(replace(request, stop_ids=frozenset([stop])))
            _require(
                (stopped.tokens, stopped.finish_reason) == (tokens, "stop_token"), "a stop id ends it, and is kept"
            )
            text = self.tokenizer.decode([stop], skip_special_tokens=True).strip()
            if text.isascii() and text.isalnum():
                (stopped,) = self.complete(replace(request, stop_strings=[text]))
                has_stopped = stopped.finish_reason == "stop_string" and len(stopped.tokens) <= len(tokens)
                _require(has_stopped and text in self.tokenizer.decode(stopped.tokens), "a stop string ends it")
