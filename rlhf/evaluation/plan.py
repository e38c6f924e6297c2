"""One evaluation: which episodes are played. That never depends on who plays them."""

import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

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


class Executor(Protocol):
    """The processes that do an evaluation's work, as the one that directs it sees them."""

    @property
    def names(self) -> MetricNames: ...

    def roll_out(
        self, iteration: int, name: str, numbers: Sequence[int], budget: int | None
    ) -> list[EvaluationBatch]: ...

    def run_evaluators(self, iteration: int, which: Sequence[int]) -> list[Metrics]: ...


@dataclass(frozen=True)
class InProcessExecutor:
    """This process, and any others that `ask` reaches."""

    runner: EvaluationRunner
    evaluators: Sequence[Evaluator]
    ask: Callable[..., Any]

    @property
    def names(self) -> MetricNames:
        return self.runner.names

    def roll_out(self, iteration: int, name: str, numbers: Sequence[int], budget: int | None) -> list[EvaluationBatch]:
        return [self.ask("roll_out", iteration, name, numbers, budget)]

    def run_evaluators(self, iteration: int, which: Sequence[int]) -> list[Metrics]:
        return [run_evaluator(self.evaluators[i], HeldOutPolicy(self.runner, self.ask, iteration, i)) for i in which]


@dataclass
class Measurement:
    names: MetricNames
    trials: list[Trial] = field(default_factory=list)
    callback_outputs: list[CallbackOutput] = field(default_factory=list)
    custom: list[Metrics] = field(default_factory=list)  # from each evaluator
    seconds: float = 0.0

    def metrics(self, baseline: RowScores, settings: EvaluationSettings, anchor: RowScores | None = None) -> Metrics:
        """Without the prefix `eval/`. Where the baseline has no rewards, the merit is relative to `anchor`."""
        line = evaluation_metrics(self.trials, self.names, baseline, settings) if settings.built_in else {}
        if settings.built_in:
            earlier = baseline if baseline.get("reward") else anchor or {}
            line["reward/merit"] = Pairing(self.trials, "reward", earlier).merit()
        for added in self.custom:
            line = joined(line, added, "An evaluator returned")
        return without_nan(line)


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
        has_time: Callable[[], bool] | None,
    ) -> Measurement:
        """Collective. Users' evaluators run on the main process alone, so they may do as they like."""
        runtime = runner.spec.policy.runtime
        return runtime.run_from_main(
            lambda ask: self.measure(InProcessExecutor(runner, evaluators, ask), iteration, has_time), runner.call
        )

    def measure(self, executor: Executor, iteration: int, has_time: Callable[[], bool] | None) -> Measurement:
        """`has_time` is for the duration `auto`. Without it, that is each prompt once."""
        settings, started, found = self.settings, time.perf_counter(), Measurement(executor.names)
        found.custom = executor.run_evaluators(iteration, range(len(settings.evaluators)))

        def roll_out(name: str, numbers: Sequence[int], budget: int | None = None) -> int:
            """Returns the tokens that it took."""
            shares, env = executor.roll_out(iteration, name, sorted(numbers), budget), self.envs[name]
            episodes = [episode for share in shares for episode in share.episodes]
            found.trials += [Trial(name, env.prompts[e.prompt_index], e, env.has_environment) for e in episodes]
            found.callback_outputs += [answer for share in shares for answer in share.callback_outputs]
            return sum(sum(episode.is_action) for episode in episodes)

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
        order = list(self.envs)
        found.trials.sort(key=lambda trial: (order.index(trial.held_out), trial.episode.id))
        found.seconds = time.perf_counter() - started
        return found

    def _numbers(self, name: str, start: int, count: int) -> list[int]:
        """Of pass after pass over the set. Their order is shuffled, since a file is often sorted by topic."""
        size = len(self.envs[name])
        rows = generator(self.seed, Stream.HELD_OUT_ORDER).permutation(size)
        return [place // size * size + int(rows[place % size]) for place in range(start, start + count)]

    def _for_tokens(self, roll_out: Callable[..., int], name: str, left: int) -> None:
        """As many episodes at once as are sure to fit. When none is, one at a time, with what is left as its budget."""
        env, begun, barren = self.envs[name], 0, 0
        longest = env.max_new_tokens * env.max_turns
        while left and barren < len(env):  # an environment may fail before the first token, on every row
            count = max(left // longest, 1)
            taken = roll_out(name, self._numbers(name, begun, count), left if left < longest else None)
            left, begun, barren = left - taken, begun + count, 0 if taken else barren + count

    def _while_there_is_time(self, roll_out: Callable[..., int], has_time: Callable[[], bool]) -> None:
        """In small rounds, since the training may have to wait for the last one."""
        begun, count = 0, max(self.batch_size // 4, 1) * max(self.settings.worker_count, 1)
        # A greedy episode would only repeat itself.
        limits = {name: len(env) if self.settings.greedy else sys.maxsize for name, env in self.envs.items()}
        while begun == 0 or (begun < max(limits.values()) and has_time()):
            for name in (name for name in limits if begun < limits[name]):
                roll_out(name, self._numbers(name, begun, min(count, limits[name] - begun)))
            begun += count
