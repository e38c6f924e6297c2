"""The loop."""

import logging
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from rlhf.algorithms.kl import KLController
from rlhf.algorithms.ppo import PPO
from rlhf.batch import Batch
from rlhf.config import Config, merged
from rlhf.errors import TrainingError, UsageError
from rlhf.evaluation.held_out import evaluate
from rlhf.metrics import console
from rlhf.metrics.stopwatch import Stopwatch
from rlhf.metrics.summary import Metrics, summarise
from rlhf.policy import saving
from rlhf.rewards.shaping import assign_rewards
from rlhf.rollout import rollout
from rlhf.runtime import interrupts, memory
from rlhf.runtime.processes import Runtime
from rlhf.training.checkpoints import Position, Stateful
from rlhf.training.experience import fresh_episodes, with_values
from rlhf.training.health import Health, RewardFailing
from rlhf.training.journal import Journal
from rlhf.training.keeper import Keeper
from rlhf.training.learner import Learner
from rlhf.training.setup import Parts, set_up

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Result:
    output: Path  # the run folder
    before: Metrics  # the `eval/` metrics of the untrained model; empty if evaluation is off
    after: Metrics  # and of the trained one
    metrics: list[Metrics] = field(repr=False)  # the lines of metrics.jsonl
    model: Any = field(repr=False)
    tokenizer: Any = field(repr=False)


def train(config: Config | None = None, /, **settings: Any) -> Result:
    """Train to the end. Give the settings of `Config` as keywords, or a `Config` and any that override it."""
    return Trainer(Config(**merged(dict(config or {}), settings))).run()


class Trainer:
    """Iterate over it to train one iteration at a time, and get each one's metrics. `run` does all that remain."""

    def __init__(self, config: Config) -> None:
        if not isinstance(config, Config):
            raise UsageError(f"Trainer got a {type(config).__name__}. Give it rlhf.Config(**settings).")
        self._runtime = Runtime(config)
        with self._runtime.together(), self._runtime.loading():
            self._assemble(set_up(config, self._runtime))

    def _assemble(self, parts: Parts) -> None:
        self._parts, self._folder = parts, parts.folder
        self.config, self.model, self.tokenizer = parts.config, parts.policy.model, parts.policy.tokenizer
        self.iteration = 0  # how many are done
        self._algorithm, self._kl = PPO(self.config), KLController(self.config.kl)
        self._learner = Learner(parts.policy, self._algorithm, self.config)
        self._health = Health(self.config.invalid_reward_patience, self._runtime.precision)
        self._journal = Journal(self._folder, self._runtime)
        # All that a resume needs. The data's position, the schedule and all randomness follow from the iteration.
        stateful: dict[str, Stateful] = {
            "optimizer": self._learner.optimizer,
            "learner": self._learner,
            "kl": self._kl,
            "health": self._health,
            "journal": self._journal,
            "value_features": parts.policy.module.value_head.features,
            "value_returns": parts.policy.module.value_head.returns,
        }
        self._keeper = Keeper(stateful, parts)
        if parts.checkpoint:
            self.iteration = self._journal.last_written = self._keeper.restore(parts.checkpoint)

    def run(self) -> Result:
        with interrupts.caught():
            for _ in self:
                pass
        with self._runtime.together():
            before, after = self._journal.evaluation(0), self._journal.evaluation(self.iteration)
            pairs, lines = self._journal.before_and_after(), self._journal.lines()
        if self.config.progress and self._runtime.is_main:
            console.print_result(before, after, pairs, f"The trained model is in {self._folder.model}")
        return Result(self._folder.path, before, after, lines, self.model, self.tokenizer)

    def __iter__(self) -> Iterator[Metrics]:
        config, visible = self.config, self.config.progress and self._runtime.is_main
        with closing(self._folder), console.progress(self.iteration, config.iterations, visible) as show:
            with self._keeping_the_work():
                if self._journal.last_written < 0 and config.evaluation.every:
                    self._evaluate()
                    show(self._journal.write(0))
                if self.iteration == config.iterations:
                    self._finish()
            while self.iteration < config.iterations:
                with self._keeping_the_work():
                    iteration = self.iteration + 1
                    if self._learner.update is None:  # otherwise it was stopped part of the way through
                        self._collect(iteration)
                    self._update(iteration)
                    if self._is_due(config.evaluation.every, iteration):
                        self._evaluate()
                    metrics = self._conclude(iteration, show)
                    if iteration == config.iterations:
                        self._finish()
                    self._runtime.stop_if_asked()
                yield metrics

    def _collect(self, iteration: int) -> None:
        config, parts, stopwatch, batch = self.config, self._parts, Stopwatch(), None
        with stopwatch.time("iteration"):
            fresh = fresh_episodes(parts.env, iteration, config)
            played = rollout(fresh, parts.env, parts.policy, parts.scorer, config.seed, config.temperature, stopwatch)
            if kept := assign_rewards(played.episodes, config):
                # Until the policy moves, its log-ratio is mere rounding, which whitening would blow up.
                batch = self._algorithm.penalised(Batch.of(kept), self._kl.coef if self._learner.has_moved else 0)
                batch = self._algorithm.with_advantages(with_values(batch, kept, played, parts.policy, config.gamma))
            self._learner.begin(batch)
            metrics = summarise(played.episodes, parts.scorer.names) | {"kl/coef": self._kl.coef}
        self._health.observe_episodes(played.episodes)
        self._journal.add(metrics | stopwatch.metrics, "train", parts.env.prompts, played.episodes)

    def _update(self, iteration: int) -> None:
        stopwatch = Stopwatch()
        try:
            with stopwatch.time("iteration"), stopwatch.time("update"), memory.advice("update"):
                self._learner.take_steps(iteration, self._kl.coef)
        finally:
            self._journal.add_times(stopwatch)

    def _evaluate(self) -> None:
        config, parts, stopwatch = self.config, self._parts, Stopwatch()
        temperature = None if config.evaluation.greedy else config.temperature
        with stopwatch.time("evaluation"):
            episodes = evaluate(parts.eval_env, parts.policy, parts.scorer, config.seed, temperature, config.batch_size)
        self._health.report_failures(episodes)
        metrics = {f"eval/{key}": value for key, value in summarise(episodes, parts.scorer.names).items()}
        self._journal.add(metrics | stopwatch.metrics, "eval", parts.eval_env.prompts, episodes)

    def _conclude(self, iteration: int, show: Callable[[Metrics], None]) -> Metrics:
        """Count the iteration as done, log it, and save a checkpoint if one is due."""
        self._journal.metrics |= self._learner.finish(iteration)
        metrics, every = self._journal.write(iteration), self.config.checkpoint.every
        if metrics["policy/grad_norm"] and (kl := metrics["kl/mean"]) is not None:
            self._kl.update(kl, self.config.batch_size)  # only when the policy could answer the last change
        self.iteration = iteration
        show(metrics)
        if stop := self._health.observe_update(metrics):
            raise RewardFailing(f"{stop} Mend the reward, and resume with output '{self._folder.path}'.")
        if every and (self._keeper.is_best(metrics.get("eval/reward/mean")) or self._is_due(every, iteration)):
            self._keeper.save(Position(iteration))
        return metrics

    def _is_due(self, every: int, iteration: int) -> bool:
        return every > 0 and (iteration % every == 0 or iteration == self.config.iterations)

    def _finish(self) -> None:
        """Does whatever is still missing, so a run that was stopped at its very end can be finished later."""
        if self._learner.policy_steps == 0:
            raise TrainingError(
                "The run made no update, so no model was saved: no episode had a valid reward, or no gradient was "
                f"finite. See reward/invalid and update/skipped in {self._folder.path / 'metrics.jsonl'}."
            )
        if self.config.evaluation.every and not self._journal.evaluation(self.iteration):
            self._evaluate()
            self._journal.write(self.iteration)
        self._keeper.prune(self.iteration)
        if self._runtime.on_main(self._folder.model_iteration) != self.iteration:
            write = partial(
                saving.save, self.model, self.tokenizer, saving.whole_weights(self.model), self._parts.env.stop_ids
            )
            self._runtime.on_main(lambda: self._folder.save_model(self.iteration, write))

    @contextmanager
    def _keeping_the_work(self) -> Iterator[None]:
        """Save a checkpoint when a signal or an error stops the run, if every process has come to the same point."""
        with interrupts.caught(), self._runtime.together():
            try:
                yield
            except BaseException as error:
                update = self._learner.update
                position = Position(self.iteration, len(update.steps) if update else None)
                can_save = self._runtime.stopped_cleanly(error) or isinstance(error, RewardFailing)
                if can_save and position != Position(0):
                    self._keeper.save(position, reward_failed=isinstance(error, UsageError | RewardFailing))
                    log.warning(f"Stopped, and saved {self._folder.checkpoints / position.name}")
                raise
