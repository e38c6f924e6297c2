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
    runtime = policy.runtime

    def play() -> list[Episode]:
        episodes = [env.reset(row, id=EpisodeId(Stream.EVALUATION, 0, row)) for row in runtime.share(range(len(env)))]
        at_once = -(-batch_size // runtime.size)  # no more memory than training takes
        for start in range(0, len(episodes), at_once):
            rollout(episodes[start : start + at_once], env, policy, scorer, seed, temperature, Stopwatch())
        return episodes

    with policy.acting():
        return [episode for share in runtime.gather(play) for episode in share]
