"""RL fails silently. This says so in words when it is failing."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from rlhf.episode import Episode, Failure
from rlhf.errors import TrainingError
from rlhf.metrics.degradation import FEWEST_EPISODES, TEXT_METRICS, degradation_warnings
from rlhf.metrics.summary import Metrics
from rlhf.rewards.shaping import RewardedEpisode, is_flat
from rlhf.session.truncation import LONGEST_NOTICE, cut

log = logging.getLogger(__name__)

CONSTANT_REWARD_PATIENCE = ROT_PATIENCE = 3
MOST_CAUSES_SHOWN = 5


class RewardFailing(TrainingError):
    """Raised on every process at once, between iterations."""

    rlhf_stopped_cleanly = True


class HealthMonitor:
    def __init__(self, invalid_reward_patience: int | None, precision: str) -> None:
        self.patience = invalid_reward_patience
        self.ratio_error_limit = 1e-3 if precision == "fp32" else 0.1
        self.invalid_streak = self.constant_streak = self.flat_streak = 0
        self.usual_cause = ""
        self.unwritten: list[str] = []  # warnings that are not in warnings.jsonl yet
        self._said: set[str] = set()
        self._first_text: dict[str, Metrics] = {}  # by split
        self._rot_streaks: dict[str, int] = {}
        self._causes: set[str] = set()

    def report_failures(self, episodes: Sequence[Episode]) -> None:
        failures = (
            found for episode in episodes for found in episode.scores.judges.values() if isinstance(found, Failure)
        )
        of_judges = (f"the judge {cut(failure.cause, LONGEST_NOTICE)}" for failure in failures)
        for cause, count in (_causes(episodes) + Counter(of_judges)).most_common():
            if cause not in self._causes and len(self._causes) < MOST_CAUSES_SHOWN:
                self._causes.add(cause)
                log.warning(f"{count} of {len(episodes)} episodes have no valid reward: {cause}")

    def observe_episodes(self, episodes: Sequence[Episode]) -> None:
        """Of a training iteration."""
        self.report_failures(episodes)
        if crash := next(
            (error for episode in episodes for error in episode.dialogue.tool_errors if error.is_crash), None
        ):
            self.warn({"tool": f"A tool failed, and the policy was shown this: {crash.text} tools/errors counts such."})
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

    def observe_groups(self, groups: Sequence[Sequence[RewardedEpisode]], learns_only_within_them: bool) -> None:
        """Of the episodes that an iteration trains on."""
        is_idle = learns_only_within_them and any(len(group) > 1 for group in groups) and all(map(is_flat, groups))
        self.flat_streak = self.flat_streak + 1 if is_idle and not self.constant_streak else 0
        if self.flat_streak == CONSTANT_REWARD_PATIENCE:
            self._once(
                f"For {CONSTANT_REWARD_PATIENCE} iterations the rewards have been equal within every group, so there "
                "is nothing to learn from. Raise group_size, temperature or resample_rounds, or give partial credit."
            )

    def observe_text(self, metrics: Metrics) -> None:
        """Of a training iteration. One batch may be odd by chance."""
        idle = (key for key in metrics if key.startswith("reward/part/") and metrics[key] is None)
        for key in idle if not metrics["reward/invalid"] and (metrics["episodes"] or 0) >= FEWEST_EPISODES else ():
            self._once(
                f"The reward '{key.split('/', 2)[2]}' returned None for a whole batch. Check the columns that it reads."
            )
        first = self._first_text.setdefault("train", {key: metrics[key] for key in TEXT_METRICS})
        symptoms = degradation_warnings(first, metrics)
        self._rot_streaks = {key: self._rot_streaks.get(key, 0) + 1 for key in symptoms}
        self.warn({key: text for key, text in symptoms.items() if self._rot_streaks[key] >= ROT_PATIENCE})

    def observe_evaluation(self, metrics: Metrics, episodes: Sequence[Episode]) -> None:
        self.report_failures(episodes)
        self.warn(
            degradation_warnings(
                self._first_text.setdefault("eval", {key: metrics[key] for key in TEXT_METRICS}), metrics
            )
        )

    def observe_update(self, metrics: Metrics) -> str | None:
        """Returns why the run must stop, if it must."""
        if metrics["update/skipped"]:
            self._once("A gradient was not finite, so its step was skipped. update/skipped counts such steps.")
        if (metrics.get("policy/ratio_error") or 0) > self.ratio_error_limit:
            self._once(
                f"The sampler and the learner differ by over {self.ratio_error_limit} nats a token "
                "(policy/ratio_error), which biases the update. Try precision 'fp32', or shorter sequences."
            )
        if self.patience is None or self.invalid_streak < self.patience:
            return None
        self.invalid_streak = 0  # so that a resumed run gets its full patience
        streak = f"{self.patience} iterations in a row"
        return f"Over half of the episodes had no valid reward for {streak}: {self.usual_cause}."

    def _once(self, message: str) -> None:
        self.warn({message: message})

    def warn(self, by_topic: Mapping[str, str]) -> None:
        """Once in a run for each topic."""
        for topic, message in by_topic.items():
            if topic not in self._said:
                self._said.add(topic)
                self.unwritten.append(cut(message, 2 * LONGEST_NOTICE))
                log.warning(self.unwritten[-1])

    def state_dict(self) -> dict[str, Any]:
        state = {
            name: getattr(self, name) for name in ("invalid_streak", "constant_streak", "flat_streak", "usual_cause")
        }
        return state | {"warnings": [sorted(self._said), self.unwritten, self._first_text, self._rot_streaks]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.invalid_streak, self.constant_streak = state["invalid_streak"], state["constant_streak"]
        self.usual_cause, self.flat_streak = state["usual_cause"], state["flat_streak"]
        said, self.unwritten, self._first_text, self._rot_streaks = state["warnings"]
        self._said = set(said)


def _causes(episodes: Sequence[Episode]) -> Counter[str]:
    return Counter(cut(episode.failure.cause, LONGEST_NOTICE) for episode in episodes if episode.failure)
