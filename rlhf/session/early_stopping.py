"""Decides whether a run stops before its last iteration, and says why."""

import logging
import time

from rlhf.config.training import StopSettings
from rlhf.errors import UsageError
from rlhf.metrics.selection import held_out_reward
from rlhf.metrics.summary import Metrics
from rlhf.runtime.processes import Runtime
from rlhf.storage.migrations import State

log = logging.getLogger(__name__)

REWARD_REASON = "the held-out reward"  # every stop reason that depends on the reward starts with this


def _refuse_without_a_reward() -> None:
    raise UsageError(
        "stop_when.reward and stop_when.no_gain need a held-out reward. Return 'reward/mean' from an evaluator."
    )


class EarlyStopping:
    """Checks the `stop_when` settings. Every rank must give it the same metrics."""

    def __init__(self, limits: StopSettings, iterations: int, runtime: Runtime) -> None:
        self.limits = limits
        self.runtime = runtime
        self.reason: str | None = None
        self.tokens = 0
        self._conditions = limits.model_dump(exclude_none=True) | {"iterations": iterations}
        self._best: float | None = None
        self._without_gain = 0
        self._start_time = time.monotonic()

    def stop(self, reason: str | None) -> None:
        self.reason = self.reason or reason

    def count_tokens(self, sampled: int) -> int:
        """Adds an iteration's sampled tokens, and returns the run's total."""
        self.tokens += sampled
        return self.tokens

    def check_training(self, metrics: Metrics) -> None:
        """Collective: checks the limits after an iteration's update. It is safe to call twice for one iteration."""
        limits = self.limits
        kl = metrics["kl/mean"] or 0
        if limits.kl is not None and kl >= limits.kl:
            self.stop(f"the KL is {kl:.3g} nats, and stop_when.kl is {limits.kl:g}")
        if limits.tokens is not None and self.tokens >= limits.tokens:
            self.stop(f"{self.tokens} tokens have been sampled, and stop_when.tokens is {limits.tokens}")
        if limits.seconds is not None:
            seconds = self.runtime.on_main(self._seconds)  # the ranks' clocks may disagree
            if seconds >= limits.seconds:
                self.stop(f"the run has taken {seconds:.0f} s, and stop_when.seconds is {limits.seconds:g}")

    def check_evaluation(self, iteration: int, metrics: Metrics) -> None:
        limits = self.limits
        reward = held_out_reward(metrics)
        if "eval/reward/mean" not in metrics:
            if iteration == 0 and (limits.reward is not None or limits.no_gain):
                self.runtime.gather(_refuse_without_a_reward)
            return
        if reward is not None and (self._best is None or reward > self._best + limits.min_gain):
            self._best = reward
            self._without_gain = 0
        elif iteration:
            self._without_gain += 1
        if limits.reward is not None and reward is not None and reward >= limits.reward:
            if iteration:
                self.stop(f"{REWARD_REASON} is {reward:.3g}, and stop_when.reward is {limits.reward:g}")
            else:
                log.warning(f"The untrained model's held-out reward, {reward:.3g}, meets stop_when.reward already.")
        if limits.no_gain is not None and self._without_gain >= limits.no_gain:
            self.stop(f"{REWARD_REASON} has not gained in {self._without_gain} evaluations (stop_when.no_gain)")

    def reset_reward_progress(self) -> None:
        """Forgets the best reward, and any stop that it caused, after the reward has been changed."""
        self._best = None
        self._without_gain = 0
        if self.reason and self.reason.startswith(REWARD_REASON):
            self.reason = None

    def _seconds(self) -> float:
        return time.monotonic() - self._start_time

    def state_dict(self) -> State:
        return {
            "tokens": self.tokens,
            "seconds": self._seconds(),
            "best": self._best,
            "without_gain": self._without_gain,
            "stop": [self.reason, self._conditions],
        }

    def load_state_dict(self, state: State) -> None:
        """A run stays stopped until its iterations or limits are changed."""
        self.tokens = state["tokens"]
        self._best = state["best"]
        self._without_gain = state["without_gain"]
        self._start_time = time.monotonic() - state["seconds"]
        reason, conditions = state["stop"]
        self.reason = reason if conditions == self._conditions else None
