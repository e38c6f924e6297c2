"""This checks that an engine with weights of its own samples from the learner's policy, and names the cause if not.

Stale episodes differ from the learner's policy by design, so they cannot show that. Instead, after each update the
engine draws single tokens after a few fixed prompts, and those are compared with the learner's whole distributions.
P is the prompts, N the draws and V the vocabulary.
"""

import math
from collections.abc import Iterable, Sequence
from itertools import product

import torch
from torch import Tensor

from rlhf.episode import Episode, EpisodeId
from rlhf.errors import TrainingError
from rlhf.inference.engine import Completion, Engine, Request, rounding_error
from rlhf.metrics.summary import mean
from rlhf.models.log_probs import distribution
from rlhf.models.policy import Policy
from rlhf.rollout.coroutines import Coroutine

TEXT = (
    "The ferry left the harbour a little after seven, when the fog had lifted from the river. Most of the passengers "
    "stayed below with their coffee, but two children stood at the rail and counted the boats. An old man told them "
    "that he had made the same crossing every week for forty years, and that no two mornings had ever been alike."
)
# The prompts are beginnings of that text. The longer ones fill blocks of a prefix cache, and so would meet stale ones.
PROMPT_TOKENS = range(9, 73, 9)
DRAWS = 8  # for each prompt
TEMPERATURE = 1.5  # not 1, which would hide raw log-probs, and high, so that a top-k cuts off much of the mass
BY_CHANCE = 1e-9  # how often a sound engine's draws may be taken for truncated ones
CLOSER = 4  # another policy explains an error if it leaves only this fraction of it
STEADY_TOKENS = 64  # the mean error of fewer gets more room, since one token may round badly
NOISE = 1e-4  # nats, below which an error needs no explanation


def longest_prompt(context_length: int | None, longrope_switch: int | None) -> int:
    limits = [limit - 1 for limit in (context_length, longrope_switch) if limit]
    return min([max(PROMPT_TOKENS), *limits])


class AgreementCheck:
    """After each update call `expect`, run the `coroutines`, and give their results to `judge`."""

    def __init__(self, policy: Policy, engine: Engine) -> None:
        self._policy = policy
        self._engine = engine
        longest = longest_prompt(policy.context_length, policy.network.longrope_switch)
        ids = policy.tokenizer.encode(TEXT, add_special_tokens=False) or [0]
        self._tokens = (ids * (longest + 1))[: longest + 1]
        self._lengths = sorted({min(length, longest) for length in PROMPT_TOKENS})
        self._version = 0
        # [P, V]: the learner's log-probs at T = 1, for its first version, the one before the newest, and the newest.
        self._tables: list[Tensor] = []

    @property
    def tolerance(self) -> float:
        runtime = self._policy.runtime
        return max(self._engine.tolerance, rounding_error(runtime.dtype, runtime.device.type))

    def expect(self, version: int) -> bool:
        """Collective: returns whether a check is due, and then notes what the policy now gives after the prompts."""
        self._version = version
        if self._tables and version % self._engine.updates_between_checks:
            return False
        policy = self._policy
        is_action = [position in self._lengths for position in range(len(self._tokens))]
        policy.model.eval()
        with policy.for_inference():
            (states,) = policy.hidden_states([Episode(EpisodeId(), 0, 0, self._tokens, is_action)], policy.network)
            table = distribution(policy.network.head(), states, 1).cpu()
        self._tables = [*self._tables[:1], *self._tables[1:][-1:], table]
        return True

    def coroutines(self) -> list[Coroutine]:
        """Each returns its prompt's row and its completion. The requests' ids are negative, unlike any episode's."""

        def draw(number: int, server: str, row: int) -> Coroutine:
            prompt = self._tokens[: self._lengths[row]]
            return row, (yield Request(-number, prompt, 1, TEMPERATURE, (0, self._version, number), server=server))

        draws = product(self._engine.servers, range(len(self._lengths)), range(DRAWS))
        return [draw(number, server, row) for number, (server, row, _) in enumerate(draws, 1)]

    def judge(self, draws: Sequence[tuple[int, Completion]]) -> float:
        """Returns the worst server's mean error, or raises."""
        errors = [0.0]
        for server in dict.fromkeys(completion.server for _, completion in draws):
            own = [(row, completion) for row, completion in draws if completion.server == server]
            self.check_versions((completion.first_version for _, completion in own), 0)
            errors.append(self._judge_server(server, own))
        return max(errors)

    def _judge_server(self, server: str, draws: Sequence[tuple[int, Completion]]) -> float:
        rows = torch.tensor([row for row, _ in draws])
        tokens = torch.tensor([completion.tokens[0] for _, completion in draws])
        reported = torch.tensor([completion.log_probs[0] for _, completion in draws])
        *older, newest = self._tables
        if tokens.max() >= newest.shape[1]:
            raise _disagreement(server, "it drew a token that the model does not have", ANOTHER_MODEL)

        def differences(table: Tensor, temperature: float = TEMPERATURE) -> Tensor:
            """[N]: log μ − log π, if π were this table."""
            return reported - (table / temperature).log_softmax(-1)[rows, tokens]

        excess = differences(newest)
        error = float(excess.abs().mean())

        def is_explained_by(others: Tensor) -> bool:
            return error > max(CLOSER * float(others.abs().mean()), NOISE)

        is_too_large = not error <= self.tolerance
        if is_explained_by(differences(newest, 1)):
            cause = RAW_LOG_PROBS
        elif any(is_explained_by(differences(table)) for table in older):
            cause = MISSED_UPDATE
        elif _avoids_the_tail(newest, rows, tokens) or (is_too_large and excess.min() > -error / 100):
            cause = TRUNCATED  # renormalising makes every token that is left likelier
        elif is_too_large:
            has_right_beginnings = older and is_explained_by(excess[rows == 0])
            cause = STALE_CACHE if has_right_beginnings else ANOTHER_MODEL
        else:
            return error
        raise _disagreement(server, f"its log-probs differ by {error:.2g} nats a token", cause)

    def check_versions(self, versions: Iterable[int], max_staleness: int) -> None:
        if wrong := sorted({version for version in versions if not 0 <= self._version - version <= max_staleness}):
            raise _disagreement("", f"it reports the versions {wrong}, and the learner's is {self._version}", VERSIONS)

    def check_episodes(self, episodes: Iterable[Episode]) -> None:
        """For those that only the newest version has sampled. They show errors that need long rows, or decoding."""
        stats = [episode.stats for episode in episodes]
        errors = [abs(a - b) for s in stats for a, b in zip(s.log_probs, s.sampled_log_probs, strict=True)]
        error = mean(errors) or 0
        if error > self.tolerance * math.sqrt(max(STEADY_TOKENS / max(len(errors), 1), 1)):
            raise _disagreement("", f"on the episodes, its log-probs differ by {error:.2g} nats a token", ON_EPISODES)


def _avoids_the_tail(table: Tensor, rows: Tensor, tokens: Tensor) -> bool:
    """If the likeliest tokens down to a drawn one have the mass m, N sound draws stay within it with chance ≤ mᴺ."""
    probabilities = (table / TEMPERATURE).softmax(-1)
    masses = [
        float(probabilities[row].where(probabilities[row] >= probabilities[row, token], 0).sum())
        for row, token in zip(rows, tokens, strict=True)
    ]
    return max(masses) ** len(masses) < BY_CHANCE


RAW_LOG_PROBS = (
    "They are raw log-probs, which ignore the temperature. Start vLLM with --logprobs-mode processed_logprobs."
)
MISSED_UPDATE = (
    "They are those of older weights, so it has missed an update. See that nothing between the run and the engine "
    "drops its weights, and that it knows their names. Then restart it."
)
TRUNCATED = (
    "It draws only likely tokens, as under a hidden top-k, top-p or min-p. Remove that from the engine, or from any "
    "gateway or logits processor that adds it."
)
STALE_CACHE = (
    "Only longer prompts are wrong, so it has a stale prefix cache from older weights. Start vLLM with "
    "--no-enable-prefix-caching, or see that cache_salt and /pause reach it."
)
ANOTHER_MODEL = "It seems to serve another model. Start it on the run's model, revision and precision, unquantised."
ON_EPISODES = (
    "Short prompts agree, so look for a stale prefix cache, a quantised KV cache or another RoPE scaling. If the cause "
    "is rounding, sample and train in a higher precision."
)
VERSIONS = "A completion must have the version that update_weights was given. Test it with rlhf.check_engine."


def _disagreement(server: str, symptom: str, cause: str) -> TrainingError:
    engine = f"The server {server}" if server else "The engine"
    return TrainingError(f"{engine} does not sample from the learner's policy: {symptom}. {cause}")
