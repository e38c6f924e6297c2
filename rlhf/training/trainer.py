"""The loop."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rlhf.algorithms.kl import KLController
from rlhf.algorithms.ppo import PPO
from rlhf.batch import Batch
from rlhf.config import Config, merged
from rlhf.episode import Episode
from rlhf.errors import TrainingError, UsageError
from rlhf.evaluation.held_out import evaluate
from rlhf.metrics import console
from rlhf.metrics.stopwatch import Stopwatch
from rlhf.metrics.summary import Metrics, summarise
from rlhf.policy.saving import model_writer
from rlhf.rewards.shaping import assign_rewards
from rlhf.rollout import Rollout, rollout
from rlhf.training.checkpoints import Stateful
from rlhf.training.experience import fresh_episodes, with_values
from rlhf.training.health import Health, RewardFailing
from rlhf.training.journal import Journal
from rlhf.training.keeper import Keeper
from rlhf.training.learner import Learner
from rlhf.training.setup import set_up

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
        self._parts = parts = set_up(config)
        self.config, self.model, self.tokenizer = parts.config, parts.policy.model, parts.policy.tokenizer
        self.iteration = 0  # how many are done
        self._runtime, self._folder = parts.policy.runtime, parts.folder
        self._algorithm, self._kl = PPO(self.config), KLController(self.config.kl)
        self._learner = Learner(parts.policy, self._algorithm, self.config)
        self._health = Health(self.config.invalid_reward_patience, self._runtime.precision)
        self._journal = Journal(self._folder, self._runtime)
        self._mid_update = False
        # All that a resume needs. The data's position, the schedule and all randomness follow from the iteration.
        stateful: dict[str, Stateful] = {
            "optimizer": self._learner.optimizer,
            "learner": self._learner,
            "kl": self._kl,
            "health": self._health,
            "value_features": parts.policy.module.value_head.features,
            "value_returns": parts.policy.module.value_head.returns,
        }
        self._keeper = Keeper(stateful, parts)
        if parts.checkpoint:
            self.iteration = self._journal.last_written = self._keeper.restore(parts.checkpoint)

    def run(self) -> Result:
        for _ in self:
            pass
        before, after = self._journal.evaluation(0), self._journal.evaluation(self.iteration)
        pairs = self._journal.before_and_after()
        if self.config.progress and self._runtime.is_main:
            console.print_result(before, after, pairs, f"The trained model is in {self._folder.model}")
        return Result(self._folder.path, before, after, self._journal.lines(), self.model, self.tokenizer)

    def __iter__(self) -> Iterator[Metrics]:
        config, visible = self.config, self.config.progress and self._runtime.is_main
        with self._keeping_the_work(), console.progress(self.iteration, config.iterations, visible) as show:
            if self._journal.last_written < 0 and config.evaluation.every:
                self._evaluate()
                show(self._journal.write(0))
            if self.iteration == config.iterations:
                self._finish()
            while self.iteration < config.iterations:
                stop = self._train_one_iteration()
                if self._is_due(config.evaluation.every):
                    self._evaluate()
                show(metrics := self._journal.write(self.iteration))
                if stop:
                    raise RewardFailing(f"{stop} Mend the reward, and resume with output '{self._folder.path}'.")
                if self._is_due(config.checkpoint.every):
                    self._keeper.save(self.iteration)
                if self.iteration == config.iterations:
                    self._finish()
                yield metrics

    def _train_one_iteration(self) -> str | None:
        """Returns why the run must stop, if it must."""
        config, policy, iteration = self.config, self._parts.policy, self.iteration + 1
        stopwatch, kl_coef, batch = Stopwatch(), self._kl.coef, None
        with stopwatch.time("iteration"):
            with policy.acting():
                episodes, own = self._play(fresh_episodes(self._parts.env, iteration, config), stopwatch)
                self._mid_update = True
                if kept := assign_rewards(episodes, config):
                    # Until the policy moves, its log-ratio is mere rounding, which whitening would blow up.
                    batch = self._algorithm.penalised(Batch.of(kept), kl_coef if self._learner.has_moved else 0)
                    batch = with_values(batch, kept, own, policy, config.gamma)
            del own  # its features are as large as a layer's activations
            with stopwatch.time("update"):
                updated = self._learner.update(batch and self._algorithm.with_advantages(batch), iteration, kl_coef)
            metrics = summarise(episodes, self._parts.scorer.names) | {"kl/coef": kl_coef} | updated
            if metrics["policy/grad_norm"] and (kl := metrics["kl/mean"]) is not None:
                self._kl.update(kl, len(episodes))  # only when the policy could answer the last change
        self._journal.add(metrics | stopwatch.metrics, "train", self._parts.env.prompts, episodes)
        stop = self._health.observe(episodes, metrics)
        self.iteration, self._mid_update = iteration, False
        return stop

    def _play(self, episodes: list[Episode], stopwatch: Stopwatch) -> tuple[list[Episode], Rollout]:
        """Every process's finished episodes, and this one's share with its features."""
        parts, own = self._parts, Rollout([], [])

        def play() -> list[Episode]:
            nonlocal own
            share, config = self._runtime.share(episodes), self.config
            own = rollout(share, parts.env, parts.policy, parts.scorer, config.seed, config.temperature, stopwatch)
            return list(own.episodes)

        return [episode for share in self._runtime.gather(play) for episode in share], own

    def _evaluate(self) -> None:
        config, parts, stopwatch = self.config, self._parts, Stopwatch()
        temperature = None if config.evaluation.greedy else config.temperature
        with stopwatch.time("evaluation"):
            episodes = evaluate(parts.eval_env, parts.policy, parts.scorer, config.seed, temperature, config.batch_size)
        self._health.report_failures(episodes)
        metrics = {f"eval/{key}": value for key, value in summarise(episodes, parts.scorer.names).items()}
        self._journal.add(metrics | stopwatch.metrics, "eval", parts.eval_env.prompts, episodes)

    def _is_due(self, every: int) -> bool:
        return every > 0 and (self.iteration % every == 0 or self.iteration == self.config.iterations)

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
        if self._runtime.on_main(self._folder.model_iteration) != self.iteration:
            write = model_writer(self._parts.policy, self._parts.env.stop_ids)
            self._runtime.on_main(lambda: self._folder.save_model(self.iteration, write))

    @contextmanager
    def _keeping_the_work(self) -> Iterator[None]:
        """Save a checkpoint when the run is stopped between updates, if every process is sure to be here."""
        try:
            yield
        except (Exception, KeyboardInterrupt) as error:
            reward_failed = isinstance(error, UsageError | RewardFailing)
            if (reward_failed or self._runtime.size == 1) and self.iteration > 0 and not self._mid_update:
                self._journal.write(self.iteration)
                self._keeper.save(self.iteration, reward_failed)
                log.info(f"Saved a checkpoint after iteration {self.iteration} in {self._folder.path}")
            raise
        finally:
            self._folder.close()
