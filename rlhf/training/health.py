"""RL fails silently. This says so in words when it is failing."""

import logging
from collections import Counter
from collections.abc import Sequence
from typing import Any

from rlhf.episode import Episode
from rlhf.errors import TrainingError
from rlhf.metrics.summary import Metrics

log = logging.getLogger(__name__)

CONSTANT_REWARD_PATIENCE = 3
MOST_CAUSES_SHOWN = 5


class RewardFailing(TrainingError):
    """Raised on every process at once, between iterations."""


class Health:
    def __init__(self, invalid_reward_patience: int | None, precision: str) -> None:
        self.patience = invalid_reward_patience
        self.ratio_error_limit = 1e-3 if precision == "fp32" else 0.1
        self.invalid_streak = self.constant_streak = 0
        self.usual_cause = ""
        self._said: set[str] = set()
        self._causes: set[str] = set()

    def report_failures(self, episodes: Sequence[Episode]) -> None:
        for cause, count in _causes(episodes).most_common():
            if cause not in self._causes and len(self._causes) < MOST_CAUSES_SHOWN:
                self._causes.add(cause)
                log.warning(f"{count} of {len(episodes)} episodes have no valid reward: {cause}")

    def observe_episodes(self, episodes: Sequence[Episode]) -> None:
        """Of a training iteration."""
        self.report_failures(episodes)
        scores = [episode.score for episode in episodes if episode.score is not None]
        self.constant_streak = self.constant_streak + 1 if len(scores) > 1 and len(set(scores)) == 1 else 0
        if self.constant_streak == CONSTANT_REWARD_PATIENCE:
            self._once(
                f"Every completion has had the same reward for {CONSTANT_REWARD_PATIENCE} iterations, so there is "
                "nothing to learn from. Read samples.jsonl, and check the reward: for conversations, it gets "
                "messages and not strings."
            )
        self.invalid_streak = self.invalid_streak + 1 if 2 * len(scores) < len(episodes) else 0
        self.usual_cause = _causes(episodes).most_common(1)[0][0] if self.invalid_streak else ""

    def observe_update(self, metrics: Metrics) -> str | None:
        """Returns why the run must stop, if it must."""
        if metrics["update/skipped"]:
            self._once("A gradient was not finite, so its step was skipped. update/skipped counts such steps.")
        if (metrics["policy/ratio_error"] or 0) > self.ratio_error_limit:
            self._once(
                f"The sampler and the learner differ by over {self.ratio_error_limit} nats a token "
                "(policy/ratio_error), which biases PPO. Try precision 'fp32', or shorter sequences."
            )
        if self.patience is None or self.invalid_streak < self.patience:
            return None
        self.invalid_streak = 0  # so that a resumed run gets its full patience
        streak = f"{self.patience} iterations in a row"
        return f"Over half of the episodes had no valid reward for {streak}: {self.usual_cause}."

    def _once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            log.warning(message)

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("invalid_streak", "constant_streak", "usual_cause")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.invalid_streak, self.constant_streak = state["invalid_streak"], state["constant_streak"]
        self.usual_cause = state["usual_cause"]


def _causes(episodes: Sequence[Episode]) -> Counter[str]:
    return Counter(episode.failure.cause for episode in episodes if episode.failure)
