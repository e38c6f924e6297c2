"""Warns about the ways in which RL fails silently: invalid or constant rewards, degenerating text, bad gradients."""

import logging
import math
from collections import Counter
from collections.abc import Mapping, Sequence

from rlhf.episode import Episode, Failure
from rlhf.errors import TrainingError
from rlhf.metrics.degradation import MIN_EPISODES, TEXT_METRICS, degradation_warnings
from rlhf.metrics.summary import Metrics
from rlhf.rewards.shaping import RewardedEpisode, is_flat
from rlhf.session.truncation import LONGEST_NOTICE, cut
from rlhf.storage.migrations import State

log = logging.getLogger(__name__)

PATIENCE = 3  # how many iterations in a row must show a symptom before a warning
MOST_CAUSES_SHOWN = 5
SAVED_ATTRIBUTES = ("invalid_streak", "constant_streak", "flat_streak", "usual_cause")  # also a checkpoint's keys


class RewardFailing(TrainingError):
    """Too many rewards were invalid. It is raised on every rank at once, between iterations."""

    rlhf_stopped_cleanly = True


class HealthMonitor:
    def __init__(self, invalid_reward_patience: int | None = None, ratio_error_limit: float = math.inf) -> None:
        self.patience = invalid_reward_patience
        self.ratio_error_limit = ratio_error_limit
        self.invalid_streak = self.constant_streak = self.flat_streak = 0
        self.usual_cause = ""
        self.unwritten: list[str] = []  # warnings that are not in warnings.jsonl yet
        self._warned_topics: set[str] = set()
        self._first_text_metrics: dict[str, Metrics] = {}  # by split
        self._symptom_streaks: dict[str, int] = {}
        self._reported_causes: set[str] = set()

    def _report_failures(self, episodes: Sequence[Episode]) -> None:
        causes = _causes(episodes)
        causes.update(
            f"the judge {cut(score.cause, LONGEST_NOTICE)}"
            for episode in episodes
            for score in episode.scores.judges.values()
            if isinstance(score, Failure)
        )
        for cause, count in causes.most_common():
            if cause not in self._reported_causes and len(self._reported_causes) < MOST_CAUSES_SHOWN:
                self._reported_causes.add(cause)
                log.warning(f"{count} of {len(episodes)} episodes have no valid reward: {cause}")

    def observe_episodes(self, episodes: Sequence[Episode]) -> None:
        """Checks all the episodes that a training iteration has sampled."""
        self._report_failures(episodes)
        if crashes := [error.text for episode in episodes for error in episode.dialogue.tool_errors if error.is_crash]:
            self.warn({"tool": f"A tool failed, and the policy was shown this: {crashes[0]} tools/errors counts such."})
        scores = [episode.score for episode in episodes if episode.score is not None]
        self.constant_streak = self.constant_streak + 1 if len(scores) > 1 and len(set(scores)) == 1 else 0
        if self.constant_streak == PATIENCE:
            self._warn_once(
                f"Every completion has had the same reward for {PATIENCE} iterations, so there is "
                "nothing to learn from. Read samples.jsonl, and check the reward: for conversations, it gets "
                "messages and not strings."
            )
        self.invalid_streak = self.invalid_streak + 1 if 2 * len(scores) < len(episodes) else 0
        self.usual_cause = _causes(episodes).most_common(1)[0][0] if self.invalid_streak else ""

    def observe_groups(self, groups: Sequence[Sequence[RewardedEpisode]], uses_group_baseline: bool) -> None:
        """Checks the groups that an iteration trains on."""
        has_no_signal = uses_group_baseline and any(len(group) > 1 for group in groups) and all(map(is_flat, groups))
        self.flat_streak = self.flat_streak + 1 if has_no_signal and not self.constant_streak else 0
        if self.flat_streak == PATIENCE:
            self._warn_once(
                f"For {PATIENCE} iterations the rewards have been equal within every group, so there "
                "is nothing to learn from. Raise group_size, temperature or resample_rounds, or give partial credit."
            )

    def observe_text(self, metrics: Metrics) -> None:
        """Checks a training iteration's metrics. A symptom of degeneration must last, since one batch may be odd."""
        if not metrics["reward/invalid"] and (metrics["episodes"] or 0) >= MIN_EPISODES:
            for key, value in metrics.items():
                if key.startswith("reward/part/") and value is None:
                    self._warn_once(
                        f"The reward '{key.split('/', 2)[2]}' returned None for a whole batch. "
                        "Check the columns that it reads."
                    )
        symptoms = self._symptoms("train", metrics)
        self._symptom_streaks = {key: self._symptom_streaks.get(key, 0) + 1 for key in symptoms}
        self.warn({key: text for key, text in symptoms.items() if self._symptom_streaks[key] >= PATIENCE})

    def observe_evaluation(self, metrics: Metrics, episodes: Sequence[Episode]) -> None:
        self._report_failures(episodes)
        self.warn(self._symptoms("eval", metrics))

    def _symptoms(self, split: str, metrics: Metrics) -> dict[str, str]:
        """Returns a warning for each way in which the text has degenerated since the split's first batch."""
        first = self._first_text_metrics.setdefault(split, {key: metrics[key] for key in TEXT_METRICS})
        return degradation_warnings(first, metrics)

    def observe_update(self, metrics: Metrics) -> str | None:
        """Checks an update's metrics. Returns the reason why the run must stop, or None."""
        if metrics["update/skipped"]:
            self._warn_once("A gradient was not finite, so its step was skipped. update/skipped counts such steps.")
        # Stale episodes differ from the learner's policy by design.
        if not metrics.get("rollout/staleness") and (metrics.get("policy/ratio_error") or 0) > self.ratio_error_limit:
            self._warn_once(
                f"The engine and the learner differ by over {self.ratio_error_limit} nats a token "
                "(policy/ratio_error), which biases the update. Try precision 'fp32', or shorter sequences. With your "
                "own engine, see that update_weights copies every weight, and test it with rlhf.check_engine."
            )
        if self.patience is None or self.invalid_streak < self.patience:
            return None
        self.invalid_streak = 0  # so that a resumed run gets its full patience
        streak = f"{self.patience} iterations in a row"
        return f"Over half of the episodes had no valid reward for {streak}: {self.usual_cause}."

    def _warn_once(self, message: str) -> None:
        self.warn({message: message})

    def warn(self, by_topic: Mapping[str, str]) -> None:
        """Logs each message, unless the run has already warned about its topic."""
        for topic, message in by_topic.items():
            if topic not in self._warned_topics:
                self._warned_topics.add(topic)
                self.unwritten.append(cut(message, 2 * LONGEST_NOTICE))
                log.warning(self.unwritten[-1])

    def state_dict(self) -> State:
        warnings = [sorted(self._warned_topics), self.unwritten, self._first_text_metrics, self._symptom_streaks]
        return {name: getattr(self, name) for name in SAVED_ATTRIBUTES} | {"warnings": warnings}

    def load_state_dict(self, state: State) -> None:
        for name in SAVED_ATTRIBUTES:
            setattr(self, name, state[name])
        topics, self.unwritten, self._first_text_metrics, self._symptom_streaks = state["warnings"]
        self._warned_topics = set(topics)


def _causes(episodes: Sequence[Episode]) -> Counter[str]:
    return Counter(cut(episode.failure.cause, LONGEST_NOTICE) for episode in episodes if episode.failure)
