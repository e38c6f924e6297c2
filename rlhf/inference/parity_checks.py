"""At start-up, each of the local engine's fast paths must reproduce the plain forward pass, or it is not used."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from importlib.util import find_spec

import torch
from torch import Tensor

from rlhf.inference.device_profile import profile_of
from rlhf.inference.engine import Completion, Request
from rlhf.inference.inference_model import FastPaths
from rlhf.inference.sampler import Sampler
from rlhf.models import model_utils
from rlhf.models.log_probs import gather_log_probs
from rlhf.models.network import Network
from rlhf.models.parity_checks import DECODE_STEPS, mismatch, relative_error, with_nonzero_weights
from rlhf.models.policy import Policy
from rlhf.utils.row_splitting import common_length

log = logging.getLogger(__name__)

MakeSampler = Callable[[FastPaths], Sampler]

# What is said when a path fails, in the order in which they are tried.
NOTICES = {
    "paged": "{model} cannot use the paged KV cache ({reason}), so it is sampled in waves, which is slower.",
    "cached": "{model}'s own cache is not exact here ({reason}), so sampling runs without one.",
    "projections": "Copies of {model}'s layers are not exact ({reason}), so sampling runs without them.",
    "fused": "The fused form of {model}'s blocks is not exact ({reason}), so sampling runs on the plain one.",
    "kernel": "The paged attention kernel fails on {model} ({reason}), so sampling uses torch's attention.",
    "graphs": "{model}'s decode step cannot be captured ({reason}), so sampling runs without CUDA graphs.",
}


def verified_sampler(policy: Policy, make: MakeSampler) -> Sampler:
    """A sampler with every fast path that is exact on this model. Call this within the policy's `for_inference`."""
    network = policy.network
    samplers: dict[FastPaths, Sampler] = {}

    def failure(paths: FastPaths) -> str | None:
        def error() -> float:
            sampler = samplers[paths] = make(paths)
            try:
                if paths.graphs:
                    return _replay_error(sampler, samplers[replace(paths, graphs=False)], policy.probe)
                return _sampling_error(sampler, policy.probe)
            finally:
                sampler.release()

        with with_nonzero_weights(network):
            return mismatch(error, network)

    def with_path(paths: FastPaths, name: str) -> FastPaths:
        reason = failure(faster := replace(paths, **{name: True}))
        if reason:
            log.warning(NOTICES[name].format(model=type(network.model).__name__, reason=reason))
        return paths if reason else faster

    paths = FastPaths(paged=True, projections=True, fused=True, kernel=has_triton(network.device))
    if failure(paths):  # most models pass at once. For the others, the paths are added one at a time
        paths = with_path(FastPaths(), "paged")
        if not paths.paged:
            paths = with_path(paths, "cached")
        paths = with_path(paths, "projections")
        if paths.paged and paths.projections:
            paths = with_path(paths, "fused")
        if paths.paged and has_triton(network.device):
            paths = with_path(paths, "kernel")
    if paths.paged and profile_of(network.device).graphs:
        paths = with_path(paths, "graphs")
    return samplers.get(paths) or make(paths)


def has_triton(device: torch.device) -> bool:
    return device.type == "cuda" and find_spec("triton") is not None


def _complete(sampler: Sampler, requests: Sequence[Request]) -> list[Completion]:
    for request in requests:
        sampler.submit(request)
    completions: list[Completion] = []
    while len(completions) < len(requests):
        completions += sampler.step()
    return sorted(completions, key=lambda completion: completion.id)


def _sampling_error(sampler: Sampler, probe: list[int]) -> float:
    """Rows of unequal lengths, some with a common prefix, and a second turn, each against a plain pass over it."""
    long = probe[:-DECODE_STEPS]
    rows = [(probe[-1:], 1), (long, DECODE_STEPS), (long, 2), (probe[1:3], DECODE_STEPS)]
    requests = [Request(id, *row, seed_key=(id,), may_continue=True) for id, row in enumerate(rows)]
    completions = _complete(sampler, requests)
    requests.append(Request(0, probe[-1:] + completions[0].tokens + probe[:2], 1))
    completions += _complete(sampler, requests[-1:])

    network = sampler.model.source
    expected_states = []
    for request, completion in zip(requests, completions, strict=True):
        tokens = network.tensor([request.tokens + completion.tokens[:-1]])
        expected_states.append(network.hidden_states(tokens)[0, len(request.tokens) - 1 :])
    logits = sampler.model.head(_hidden_states(completions))
    drawn = network.tensor([token for completion in completions for token in completion.tokens])
    log_probs = network.tensor([value for completion in completions for value in completion.log_probs])
    sampler.release()  # so that its copy of the output layer is gone before the next is made
    error = relative_error(logits, network.head()(torch.cat(expected_states)))
    return max(error, float((gather_log_probs(logits.log_softmax(-1), drawn) - log_probs).abs().mean()) / 10)


def _replay_error(captured: Sampler, eager: Sampler, probe: list[int]) -> float:
    """Replays across the edge of a bucket, and again after new weights, against the same steps without graphs."""
    prompts = [probe[:3], probe[-1:], probe[1:3]]
    requests = [Request(id, prompt, len(probe) - 3, seed_key=(id,)) for id, prompt in enumerate(prompts)]
    found = _complete(captured, requests)
    with _halved_weights(captured.model.source):
        captured.update_weights(captured.version)
        found += _complete(captured, requests[::-1])
        captured.release()
        expected_later = _complete(eager, requests[::-1])
        eager.release()
    expected = _complete(eager, requests) + expected_later
    eager.release()
    errors = []
    for one, other in zip(found, expected, strict=True):
        # Rounding may change a token, and the rows then part. A step that is wrong shows in that token's hidden state.
        alike = common_length(one.tokens, other.tokens) + 1
        pairs = zip(_hidden_states([one])[:alike], _hidden_states([other])[:alike], strict=True)
        errors += [relative_error(state[None], expected_state[None]) for state, expected_state in pairs]
        log_probs = zip(one.log_probs[: alike - 1], other.log_probs, strict=False)
        errors += [abs(value - expected_value) / 10 for value, expected_value in log_probs]
    return float(torch.tensor(errors).max())  # Python's max could pass over a NaN


def _hidden_states(completions: Sequence[Completion]) -> Tensor:
    return torch.cat([completion.hidden_states for completion in completions if completion.hidden_states is not None])


@contextmanager
def _halved_weights(network: Network) -> Iterator[None]:
    """Changes the trained weights in place, as an optimiser does. It needs no copy, since doubling is exact."""
    halved: list[Tensor] = []
    try:
        for weight in model_utils.trained_weights(network.model):
            halved.append(weight.mul_(0.5))
        yield
    finally:
        for values in halved:
            values.mul_(2)
        torch.clear_autocast_cache()
