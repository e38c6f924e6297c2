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
from rlhf.metrics.summary import Metrics, summarise, without_nan
from rlhf.rewards.shaping import assign_rewards
from rlhf.rollout import Rollout, rollout
from rlhf.training import checkpoints
from rlhf.training.experience import fresh_episodes, with_values
from rlhf.training.health import Health
from rlhf.training.learner import Learner
from rlhf.training.samples import Sample, before_and_after, samples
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
        self._parts = parts = set_up(config)
        self.config, self.model, self.tokenizer = parts.config, parts.policy.model, parts.policy.tokenizer
        self.iteration = 0  # how many are done
        self._runtime, self._folder = parts.policy.runtime, parts.folder
        self._algorithm, self._kl = PPO(self.config), KLController(self.config.kl)
        self._learner = Learner(parts.policy, self._algorithm, self.config)
        self._health = Health(self.config.invalid_reward_patience, self._runtime.precision)
        self._last_logged = -1
        # All that a resume needs. The data's position, the schedule and all randomness follow from the iteration.
        self._stateful: dict[str, checkpoints.Stateful] = {
            "optimizer": self._learner.optimizer,
            "learner": self._learner,
            "kl": self._kl,
            "health": self._health,
            "value_features": parts.policy.module.value_head.features,
            "value_returns": parts.policy.module.value_head.returns,
        }
        if parts.checkpoint:
            self._resume(parts.checkpoint)

    def run(self) -> Result:
        for _ in self:
            pass
        metrics = self._runtime.on_main(lambda: self._folder.read("metrics.jsonl"))
        before, after = (
            {key: value for line in metrics if line["iteration"] == at for key, value in line.items() if "eval/" in key}
            for at in (0, self.iteration)
        )
        if self.config.progress and self._runtime.is_main:
            pairs = before_and_after(self._folder.read("samples.jsonl"), self.iteration)
            console.print_result(before, after, pairs, f"The trained model is in {self._folder.model}")
        return Result(self._folder.path, before, after, metrics, self.model, self.tokenizer)

    def __iter__(self) -> Iterator[Metrics]:
        config, visible = self.config, self.config.progress and self._runtime.is_main
        try:
            with console.progress(self.iteration, config.iterations, visible) as show:
                if self._last_logged < 0 and config.evaluation.every:
                    show(self._log(*self._evaluate()))
                while self.iteration < config.iterations:
                    metrics, episodes = self._train_one_iteration()
                    stop = self._health.observe(episodes, metrics)
                    logged = samples(self.iteration, "train", self._parts.env.prompts, episodes)
                    if self._is_due(config.evaluation.every):
                        held_out_metrics, held_out_samples = self._evaluate()
                        metrics, logged = metrics | held_out_metrics, logged + held_out_samples
                    show(metrics := self._log(metrics, logged))
                    self._save_or_stop(stop)
                    yield metrics
        finally:
            self._folder.close()

    def _train_one_iteration(self) -> tuple[Metrics, list[Episode]]:
        config, policy, iteration = self.config, self._parts.policy, self.iteration + 1
        stopwatch, kl_coef, batch = Stopwatch(), self._kl.coef, None
        with stopwatch.time("iteration"):
            with self._checkpoint_on_mistake(), policy.acting():
                episodes, own = self._play(fresh_episodes(self._parts.env, iteration, config), stopwatch)
                if kept := assign_rewards(episodes, config):
                    batch = self._algorithm.penalised(Batch.of(kept), kl_coef)
                    batch = with_values(batch, kept, own, policy, config.gamma)
            del own  # its features are as large as a layer's activations
            with stopwatch.time("update"):
                updated = self._learner.update(batch and self._algorithm.with_advantages(batch), iteration, kl_coef)
            metrics = summarise(episodes, self._parts.scorer.names)
            if updated["policy/grad_norm"] is not None and (kl := metrics["kl/mean"]) is not None:
                self._kl.update(kl, len(episodes))  # only when the policy could answer the last change
        self.iteration = iteration
        return metrics | {"kl/coef": kl_coef} | updated | stopwatch.metrics, episodes

    def _play(self, episodes: list[Episode], stopwatch: Stopwatch) -> tuple[list[Episode], Rollout]:
        """Every process's finished episodes, and this one's share with its features."""
        parts, own = self._parts, Rollout([], [])

        def play() -> list[Episode]:
            nonlocal own
            share, config = self._runtime.share(episodes), self.config
            own = rollout(share, parts.env, parts.policy, parts.scorer, config.seed, config.temperature, stopwatch)
            return list(own.episodes)

        return [episode for share in self._runtime.gather(play) for episode in share], own

    def _evaluate(self) -> tuple[Metrics, list[Sample]]:
        config, parts, stopwatch = self.config, self._parts, Stopwatch()
        temperature = None if config.evaluation.greedy else config.temperature
        with stopwatch.time("evaluation"):
            episodes = evaluate(parts.eval_env, parts.policy, parts.scorer, config.seed, temperature, config.batch_size)
        self._health.report_failures(episodes)
        metrics = {f"eval/{key}": value for key, value in summarise(episodes, parts.scorer.names).items()}
        return metrics | stopwatch.metrics, samples(self.iteration, "eval", parts.eval_env.prompts, episodes)

    def _is_due(self, every: int) -> bool:
        return every > 0 and (self.iteration % every == 0 or self.iteration == self.config.iterations)

    def _log(self, metrics: Metrics, logged: list[Sample]) -> Metrics:
        line = without_nan({"iteration": self.iteration} | metrics)

        def write() -> None:
            self._folder.open(self._last_logged)
            self._folder.append("samples.jsonl", logged)
            self._folder.append("metrics.jsonl", [line])

        self._runtime.on_main(write)
        if self._last_logged < 0:
            log.info(f"Run folder: {self._folder.path} ({self._runtime})")
        self._last_logged = self.iteration
        return line

    def _save_or_stop(self, stop: str | None) -> None:
        finished = self.iteration == self.config.iterations
        if finished and self._learner.policy_steps == 0:
            raise TrainingError(
                f"The run made no update, so no model was saved. {stop or ''} "
                f"See reward/invalid and update/skipped in {self._folder.path / 'metrics.jsonl'}."
            )
        if finished:  # before its checkpoint, which is what marks a run as finished
            write = self._parts.policy.writer()
            self._runtime.on_main(lambda: self._folder.save_model(write))
        if stop or self._is_due(self.config.checkpoint.every):
            self._save_checkpoint()
        if stop:
            raise TrainingError(f"{stop} Mend the reward, and resume with output '{self._folder.path}'.")

    @contextmanager
    def _checkpoint_on_mistake(self) -> Iterator[None]:
        """A reward's mistake reaches every process before anything has changed, so no iteration need be lost."""
        try:
            yield
        except UsageError:
            if self.iteration > 0:
                self._save_checkpoint()
            raise

    def _save_checkpoint(self) -> None:
        state = {"iteration": self.iteration, "fingerprints": self._parts.fingerprints}
        state |= {name: part.state_dict() for name, part in self._stateful.items()}

        def write() -> None:
            self._folder.open(self._last_logged)
            checkpoints.save(self._folder.checkpoints, self.iteration, state, self.config.checkpoint.keep)

        self._runtime.on_main(write)

    def _resume(self, checkpoint: Path) -> None:
        state, run = checkpoints.load(checkpoint), self._folder.path
        for name, fingerprint in self._parts.fingerprints.items():
            if state["fingerprints"][name] != fingerprint:
                raise UsageError(
                    f"'{run}' holds a run that started from other {name}. Choose another output or, to resume, "
                    "give the same as then. A loaded model is trained in place, so load it afresh."
                )
        if state["iteration"] > self.config.iterations:
            raise UsageError(f"'{run}' has done {state['iteration']} iterations. Raise iterations, or change output.")
        for name, part in self._stateful.items():
            part.load_state_dict(state[name])
        self.iteration = self._last_logged = state["iteration"]
        finished = self.iteration == self.config.iterations
        log.info(f"Resuming after iteration {self.iteration}" + (": the run is finished." if finished else "."))
