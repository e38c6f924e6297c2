"""Each held-out prompt, once."""

from rlhf.env.text import TextEnv
from rlhf.episode import Episode, EpisodeId
from rlhf.metrics.stopwatch import Stopwatch
from rlhf.policy.policy import Policy
from rlhf.rewards.scorer import Scorer
from rlhf.rollout import rollout
from rlhf.seeding import Stream


def evaluate(
    env: TextEnv, policy: Policy, scorer: Scorer, seed: int, temperature: float | None, batch_size: int
) -> list[Episode]:
    """Collective. Every evaluation draws the same random numbers, so a change in its figures is the policy's."""
    fresh = [env.reset(row, id=EpisodeId(Stream.EVALUATION, 0, row)) for row in range(len(env))]
    played: list[Episode] = []
    for start in range(0, len(fresh), batch_size):  # no more memory than training takes
        played += rollout(
            fresh[start : start + batch_size], env, policy, scorer, seed, temperature, Stopwatch()
        ).episodes
    return played
