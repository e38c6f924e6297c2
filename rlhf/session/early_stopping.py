"""Whether a run ends before its last iteration, and why."""

import logging
import time
from typing import Any

from rlhf.config.training import StopSettings
from rlhf.errors import UsageError
from rlhf.metrics.selection import held_out_reward
from rlhf.metrics.summary import Metrics
from rlhf.runtime.processes import Runtime

log = logging.getLogger(__name__)

OF_THE_REWARD = "the held-out reward"  # how each reason that depends on it begins


def _refuse_without_a_reward() -> None:
    raise UsageError(
        "stop_when.reward and stop_when.no_gain need a held-out reward. Return 'reward/mean' from an evaluator."
    )


class EarlyStopping:
    """Every process must show it the same figures."""

    def __init__(self, limits: StopSettings, iterations: int, runtime: Runtime) -> None:
        self.limits = limits
        self.runtime = runtime
        self.reason: str | None = None
        self.tokens = 0
        self._terms = self.limits.model_dump(exclude_none=True) | {"iterations": iterations}
        self._best: float | None = None
        self._without_gain = 0
        self._began = time.monotonic()

    def stop(self, reason: str | None) -> None:
        self.reason = self.reason or reason

    def count_tokens(self, sampled: int) -> int:
        """Returns how many the training has sampled in all."""
        self.tokens += sampled
        return self.tokens

    def observe_training(self, metrics: Metrics) -> None:
        """Collective: check the limits after an iteration's update. It may be shown the same iteration twice."""
        limits, kl = self.limits, metrics["kl/mean"] or 0
        if limits.kl is not None and kl >= limits.kl:
            self.stop(f"the KL is {kl:.3g} nats, and stop_when.kl is {limits.kl:g}")
        if limits.tokens is not None and self.tokens >= limits.tokens:
            self.stop(f"{self.tokens} tokens have been sampled, and stop_when.tokens is {limits.tokens}")
        if limits.seconds is not None and (seconds := self.runtime.on_main(self._seconds)) >= limits.seconds:
            self.stop(f"the run has taken {seconds:.0f} s, and stop_when.seconds is {limits.seconds:g}")

    def observe_evaluation(self, iteration: int, metrics: Metrics) -> None:
        limits, reward = self.limits, held_out_reward(metrics)
        if "eval/reward/mean" not in metrics:
            if iteration == 0 and (limits.reward is not None or limits.no_gain):
                self.runtime.gather(_refuse_without_a_reward)
            return
        if reward is not None and (self._best is None or reward > self._best + limits.min_gain):
            self._best, self._without_gain = reward, 0
        elif iteration:
            self._without_gain += 1
        if limits.reward is not None and reward is not None and reward >= limits.reward:
            if iteration:
                self.stop(f"{OF_THE_REWARD} is {reward:.3g}, and stop_when.reward is {limits.reward:g}")
            else:
                log.warning(f"The untrained model's held-out reward, {reward:.3g}, meets stop_when.reward already.")
        if limits.no_gain is not None and self._without_gain >= limits.no_gain:
            self.stop(f"{OF_THE_REWARD} has not gained in {self._without_gain} evaluations (stop_when.no_gain)")

    def reset_reward_progress(self) -> None:
        """It has changed, so what the old one reached says nothing."""
        self._best, self._without_gain = None, 0
        if self.reason and self.reason.startswith(OF_THE_REWARD):
            self.reason = None

    def _seconds(self) -> float:
        return time.monotonic() - self._began

    def state_dict(self) -> dict[str, Any]:
        progress = {"tokens": self.tokens, "seconds": self._seconds()}
        return progress | {"best": self._best, "without_gain": self._without_gain, "stop": [self.reason, self._terms]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A run stays stopped until its iterations or limits are changed."""
        self.tokens, self._best, self._without_gain = state["tokens"], state["best"], state["without_gain"]
        self._began = time.monotonic() - state["seconds"]
        reason, terms = state["stop"]
        self.reason = reason if terms == self._terms else None
