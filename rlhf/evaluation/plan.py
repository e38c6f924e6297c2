"""The plan decides which episodes one evaluation samples. That never depends on which processes sample them."""

import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rlhf.config.evaluation import EvaluationSettings
from rlhf.env.connected import ConnectedEnv
from rlhf.evaluation.evaluators import Evaluator, HeldOutPolicy, run_evaluator
from rlhf.evaluation.metrics import evaluation_metrics
from rlhf.evaluation.pairing import Pairing, RowScores
from rlhf.evaluation.runner import EvaluationBatch, EvaluationRunner
from rlhf.evaluation.trials import MetricNames, Trial
from rlhf.hooks.events import CallbackOutput
from rlhf.metrics.summary import Metrics, joined, without_nan
from rlhf.utils.seeding import Stream, generator

HasTime = Callable[[], bool]  # under the duration `auto`: whether the evaluation may begin another round


# `execute(method, numbers, *arguments)` calls that method of `LocalExecutor`. A worker pool gives each worker a shard
# of `numbers`, and concatenates their results.
Execute = Callable[..., Any]


@dataclass(frozen=True)
class LocalExecutor:
    """Does an evaluation's work with the policy that this process holds, whether it is a trainer or a worker."""

    runner: EvaluationRunner
    evaluators: Sequence[Evaluator]
    call: Callable[..., Any]  # `runner.call`, on every rank that takes part

    def execute(self, method: str, *arguments: Any) -> Any:
        return getattr(self, method)(*arguments)

    def names(self) -> MetricNames:
        return self.runner.names

    def roll_out(self, numbers: Sequence[int], iteration: int, name: str, budget: int | None) -> list[EvaluationBatch]:
        return [self.call("roll_out", iteration, name, numbers, budget)]

    def run_evaluators(self, numbers: Sequence[int], iteration: int) -> list[Metrics]:
        return [run_evaluator(self.evaluators[n], HeldOutPolicy(self.runner, self.call, iteration, n)) for n in numbers]


@dataclass
class Measurement:
    """The raw results of one evaluation."""

    names: MetricNames
    evaluator_metrics: list[Metrics]
    trials: list[Trial] = field(default_factory=list)
    callback_outputs: list[CallbackOutput] = field(default_factory=list)
    seconds: float = 0.0
    notices: Sequence[str] = ()  # of workers that died

    def metrics(self, baseline: RowScores, settings: EvaluationSettings, anchor: RowScores | None = None) -> Metrics:
        """The keys lack the prefix `eval/`. Where the baseline has no rewards, the merit is relative to `anchor`."""
        metrics: Metrics = {}
        if settings.built_in:
            metrics = evaluation_metrics(self.trials, self.names, baseline, settings)
            earlier = baseline if baseline.get("reward") else anchor or {}
            metrics["reward/merit"] = Pairing(self.trials, "reward", earlier).merit()
        for added in self.evaluator_metrics:
            metrics = joined(metrics, added, "An evaluator returned")
        return without_nan(metrics)


@dataclass(frozen=True)
class EvaluationPlan:
    envs: Mapping[str, ConnectedEnv]
    settings: EvaluationSettings
    seed: int
    batch_size: int

    def measure_in_process(
        self,
        runner: EvaluationRunner,
        evaluators: Sequence[Evaluator],
        iteration: int,
        has_time: HasTime | None,
    ) -> Measurement:
        """Collective: all ranks sample. Users' evaluators run on rank 0 alone, so they may do as they like."""
        return runner.spec.policy.runtime.run_from_main(
            lambda call: self.measure(
                LocalExecutor(runner, evaluators, call).execute, runner.names, iteration, has_time
            ),
            runner.call,
        )

    def measure(self, execute: Execute, names: MetricNames, iteration: int, has_time: HasTime | None) -> Measurement:
        """Without `has_time`, the duration `auto` takes each prompt once."""
        settings = self.settings
        started = time.perf_counter()
        result = Measurement(names, execute("run_evaluators", range(len(settings.evaluators)), iteration))

        def roll_out(name: str, numbers: Sequence[int], budget: int | None = None) -> int:
            """Adds these episodes to the result, and returns how many tokens were sampled."""
            env = self.envs[name]
            tokens = 0
            for episodes, callback_outputs in execute("roll_out", sorted(numbers), iteration, name, budget):
                result.callback_outputs += callback_outputs
                for episode in episodes:
                    result.trials.append(Trial(name, env.prompts[episode.prompt_index], episode, env.has_environment))
                    tokens += sum(episode.is_action)
            return tokens

        if not settings.built_in:
            pass
        elif settings.duration == "auto" and has_time:
            self._while_there_is_time(roll_out, has_time)
        else:
            for name, env in self.envs.items():
                if not isinstance(settings.duration, int):
                    roll_out(name, range(len(env) * settings.samples))
                elif settings.unit == "episodes":
                    roll_out(name, self._numbers(name, 0, settings.duration))
                else:
                    self._for_tokens(roll_out, name, settings.duration)
        result.trials.sort(key=lambda trial: (list(self.envs).index(trial.held_out), trial.episode.id))
        result.seconds = time.perf_counter() - started
        return result

    def _numbers(self, name: str, start: int, count: int) -> list[int]:
        """Episode numbers from repeated passes over the set. They are shuffled, as a file is often sorted by topic."""
        size = len(self.envs[name])
        rows = generator(self.seed, Stream.HELD_OUT_ORDER).permutation(size)
        return [position // size * size + int(rows[position % size]) for position in range(start, start + count)]

    def _for_tokens(self, roll_out: Callable[..., int], name: str, left: int) -> None:
        """Sample as many episodes at once as are sure to fit. When none is, sample one with the rest as its budget."""
        env = self.envs[name]
        longest = env.max_new_tokens * env.max_turns
        begun = 0
        empty_streak = 0  # an environment may fail before the first token, on every row
        while left and empty_streak < len(env):
            count = max(left // longest, 1)
            tokens = roll_out(name, self._numbers(name, begun, count), left if left < longest else None)
            left -= tokens
            begun += count
            empty_streak = 0 if tokens else empty_streak + count

    def _while_there_is_time(self, roll_out: Callable[..., int], has_time: HasTime) -> None:
        """The rounds are small, since the training may have to wait for the last one."""
        count = max(self.batch_size // 4, 1) * max(self.settings.worker_count, 1)
        # A second greedy episode of a prompt would only repeat the first.
        limits = {name: len(env) if self.settings.greedy else sys.maxsize for name, env in self.envs.items()}
        for begun in range(0, max(limits.values()), count):
            if begun and not has_time():
                break
            for name, limit in limits.items():
                if begun < limit:
                    roll_out(name, self._numbers(name, begun, min(count, limit - begun)))
