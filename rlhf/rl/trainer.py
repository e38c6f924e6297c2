"""The loop."""

import logging
from collections.abc import Callable, Iterator
from contextlib import closing, nullcontext
from functools import partial
from typing import Any

from rlhf.algorithms.kl import KLController
from rlhf.algorithms.objective import Objective
from rlhf.config.tree import Config, merged
from rlhf.episode import Episode
from rlhf.errors import TrainingError, UsageError
from rlhf.evaluation.scheduler import EvaluationScheduler, Findings
from rlhf.hooks import state
from rlhf.hooks.events import RunContext
from rlhf.metrics import console
from rlhf.metrics.stopwatch import Stopwatch
from rlhf.metrics.summary import Metrics, mean, summarise
from rlhf.models import saving
from rlhf.rewards.shaping import by_group, is_flat
from rlhf.rl.experience import batch_of, collect
from rlhf.rl.inputs import read_inputs
from rlhf.rl.learner import Learner
from rlhf.rl.model_checks import check_after_loading, check_before_loading
from rlhf.rl.setup import RunSetup, set_up
from rlhf.rollout.runner import Rollout, rollout
from rlhf.runtime import interrupts, memory
from rlhf.runtime.processes import Runtime
from rlhf.session.callback_handler import CallbackHandler
from rlhf.session.early_stopping import EarlyStopping
from rlhf.session.health import HealthMonitor, RewardFailing
from rlhf.session.policy_keeper import PolicyKeeper, refuse_another_run
from rlhf.session.result import Result, result_of
from rlhf.session.run_logger import RunLogger
from rlhf.session.samples import samples_of
from rlhf.session.tracking import BackgroundTracker, reporting_status
from rlhf.storage import checkpoint_format
from rlhf.storage.checkpoint_format import Position, Stateful

log = logging.getLogger(__name__)

Show = Callable[[Metrics], None]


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
            console.show_notices(self._runtime.is_main, config.progress)
            inputs = read_inputs(config)
            check_before_loading(inputs)
            self._assemble(set_up(config, self._runtime, inputs))

    def _assemble(self, parts: RunSetup) -> None:
        config, runtime = parts.config, self._runtime
        self._parts, self._folder = parts, parts.folder
        self.config, self.model, self.tokenizer = config, parts.policy.model, parts.policy.tokenizer
        self.iteration = 0  # how many are done
        self._has_started = self._has_ended = False
        self._objective, self._kl = Objective(parts.inputs.algorithm), KLController(config.kl)
        self._learner = Learner(parts.policy, self._objective, config)
        self._health = HealthMonitor(config.invalid_reward_patience, runtime.precision)
        sinks = [BackgroundTracker(tracker, self._folder) for tracker in parts.trackers]
        self._journal = RunLogger(self._folder, self._health, sinks, runtime)
        self._stopper = EarlyStopping(config, config.iterations, runtime)
        self._host = CallbackHandler(parts.inputs, parts.player.audience, self._stopper, runtime)
        self._examiner = EvaluationScheduler(parts, self._host, self._health)
        # All that a resume needs. The data's position, the schedule and all randomness follow from the iteration.
        stateful: dict[str, Stateful] = {
            "optimizer": self._learner.optimizer,
            "learner": self._learner,
            "kl": self._kl,
            "health": self._health,
            "journal": self._journal,
            "hooks": self._host,
            "stopping": self._stopper,
            "evaluation": self._examiner,
        }
        if head := parts.policy.module.value_head:
            stateful |= {"value_features": head.hidden_states, "value_returns": head.returns}
        self._keeper = PolicyKeeper(stateful, parts, self._host, self._examiner)
        try:
            check_after_loading(parts)
            if parts.checkpoint:
                refuse_another_run(parts, saved := checkpoint_format.load(parts.checkpoint))
                self.iteration = self._journal.last_written = self._keeper.restore(saved, config.iterations).iteration
        except BaseException:
            self._examiner.close()
            raise

    def run(self) -> Result:
        with interrupts.caught():
            for _ in self:
                pass
        stopped = self._stopper.reason if self.iteration < self.config.iterations else None
        return result_of(self.config, self._journal, self.model, self.tokenizer, stopped)

    def __iter__(self) -> Iterator[Metrics]:
        config, visible = self.config, self.config.progress and self._runtime.is_main
        progress = console.progress(self.iteration, config.iterations, visible)
        status = reporting_status(self._journal.sinks, lambda: self._has_ended)
        with closing(self._journal), status, closing(self._examiner), progress as show:
            with self._keeper.keeping_the_work(self._position):
                self._start()
                self._between_iterations(show)
            while not self._is_finished():
                with self._keeper.keeping_the_work(self._position):
                    iteration = self.iteration + 1
                    if self._learner.update is None:  # otherwise it was stopped part of the way through
                        self._collect(iteration)
                    self._update(iteration)
                    if self._is_due(config.evaluation.every, iteration) and not config.evaluation.parallel:
                        self._journal.add(*self._evaluate(iteration))
                    metrics = self._conclude(iteration, show)
                    self._between_iterations(show)
                yield metrics

    def _start(self) -> None:
        if not self._has_started:
            self._has_started = True
            self._host.fire("on_run_start", self.iteration)
            self._host.stop_if_asked()

    def _collect(self, iteration: int) -> None:
        config, game, host, stopwatch, batch = self.config, self._parts.game, self._host, Stopwatch(), None

        def play(fresh: list[Episode]) -> Rollout:
            return rollout(game, fresh, RunContext(host.audience, iteration), stopwatch)

        with host.undone_on_error(), stopwatch.time("iteration"):
            host.fire("on_iteration_start", iteration)
            host.stop_if_asked()
            played, kept = collect(play, game.env, iteration, config)
            if kept:
                kl_coef = self._learner.kl_price(self._kl.coef)
                batch = batch_of(kept, played, self._parts.policy, self._objective, kl_coef)
            self._learner.begin(batch)
            metrics = summarise(played.episodes, self._parts.player.names.rewards)
        host.hear(played.heard, evaluating=False)
        self._stopper.tokens += int(metrics["tokens"] or 0)
        self._health.observe_episodes(played.episodes)
        self._health.observe_text(metrics)
        metrics["reward/trained"] = mean(sum(episode.rewards) for episode in kept)
        if config.group_size != 1:
            metrics["reward/flat_groups"] = mean(map(is_flat, by_group(e for e in played.episodes if e.rewards)))
        self._health.observe_groups(by_group(kept), not self._objective.algorithm.needs_critic)
        metrics |= {"kl/coef": self._kl.coef, "total_tokens": self._stopper.tokens}
        advantages = (
            dict(zip((episode.id for episode in kept), batch.advantages.tolist(), strict=True)) if batch else {}
        )
        samples = samples_of(played.episodes, "train", self.tokenizer, advantages=advantages)
        self._journal.add(metrics | stopwatch.metrics, samples)

    def _update(self, iteration: int) -> None:
        stopwatch = Stopwatch()
        try:
            with stopwatch.time("iteration"), stopwatch.time("update"), memory.advice("update"):
                self._learner.take_steps(iteration, self._kl.coef)
        finally:
            self._journal.add_times(stopwatch)
        self._stopper.observe_training(self._journal.metrics)

    def _evaluate(self, iteration: int) -> Findings:
        """While the training waits."""
        lends = iteration > 0 and self.config.evaluation.worker_count
        with self._keeper.lent(iteration) if lends else nullcontext() as snapshot:
            seconds = None if self._is_last(iteration) else self._journal.metrics.get("time/iteration")
            return self._examiner.evaluate(iteration, seconds, snapshot)

    def _conclude(self, iteration: int, show: Show) -> Metrics:
        """Count the iteration as done, and log it."""
        journal = self._journal
        journal.metrics |= self._learner.finish(iteration)
        if journal.metrics["policy/grad_norm"] and (kl := journal.metrics["kl/mean"]) is not None:
            self._kl.update(kl, self.config.batch_size)  # only when the policy could answer the last change
        self.iteration, failing = iteration, self._health.observe_update(journal.metrics)
        journal.metrics = self._host.finish_line("on_iteration_end", iteration, journal.metrics)
        show(metrics := journal.write_iteration(iteration))
        if failing:
            raise RewardFailing(f"{failing} Mend that, and resume with output '{self._folder.path}'.")
        self._keeper.note_evaluation(iteration, metrics)
        return metrics

    def _between_iterations(self, show: Show) -> None:
        """Evaluate, save and finish, as far as each is due and not done. So a run can stop anywhere in this."""
        config, iteration, was_finished = self.config, self.iteration, self._is_finished()
        beside = config.evaluation.parallel and config.evaluation.every > 0
        if beside:
            self._evaluate_beside(show)
        else:
            self._examiner.give_up(iteration, "evaluation is no longer parallel")
            if self._lacks_evaluation():
                show(self._journal.write(iteration, *self._evaluate(iteration)))
        is_best = config.checkpoint.every and self._keeper.best_iteration == iteration
        if is_best or self._is_due(config.checkpoint.every, iteration) or (beside and was_finished):
            self._keeper.save_between_iterations(self._position())
        if not self._is_finished():
            self._host.stop_if_asked()
        elif was_finished:
            self._finish()
        else:  # it has been stopped just now, which makes more things due
            self._between_iterations(show)

    def _evaluate_beside(self, show: Show) -> None:
        examiner = self._examiner

        def collect(wait: bool) -> None:
            if (iteration := examiner.pending) is not None and (findings := examiner.collect(wait)):
                show(self._journal.write(iteration, *findings))

        def hand_over() -> None:
            examiner.resume(self._keeper.snapshot(), bool(examiner.pending) and not self._is_finished())

        was_at_work = examiner.is_at_work
        hand_over()
        if was_at_work or self._lacks_evaluation():
            collect(wait=self._lacks_evaluation())  # the training waits, so that snapshots cannot pile up
        if self._lacks_evaluation():
            examiner.begin(self.iteration)
            self._keeper.save_between_iterations(self._position())
            hand_over()
        if self._is_finished():
            collect(wait=True)

    def _lacks_evaluation(self) -> bool:
        begun = self.iteration in (self._examiner.last, self._examiner.pending)
        return self._learner.update is None and self._is_due(self.config.evaluation.every, self.iteration) and not begun

    def _is_due(self, every: int, iteration: int) -> bool:
        return every > 0 and (iteration % every == 0 or self._is_last(iteration))

    def _is_last(self, iteration: int) -> bool:
        return iteration == self.config.iterations or (iteration > 0 and self._stopper.reason is not None)

    def _is_finished(self) -> bool:
        return self._learner.update is None and self._is_last(self.iteration)

    def _position(self) -> Position:
        update = self._learner.update
        return Position(self.iteration, len(update.steps) if update else None)

    def _finish(self) -> None:
        """Does whatever is still missing, so a run that was stopped at its very end can be finished later."""
        if self._learner.policy_steps == 0:
            cause = (
                f"it was stopped within critic.warmup ({self._stopper.reason})."
                if self.iteration <= self.config.critic.warmup
                else "no episode had a valid reward, all were masked as truncated, or no gradient was finite. "
                f"See reward/invalid, text/truncated and update/skipped in {self._folder.path / 'metrics.jsonl'}."
            )
            raise TrainingError(f"The run made no update, so no model was saved: {cause}")
        self._keeper.prune(self.iteration)
        if self._runtime.on_main(self._folder.model_iteration) != self.iteration:
            env = self._parts.game.env
            source = self._parts.inputs.stage.source
            write = partial(saving.save, self.model, source, saving.whole_weights(self.model), env.stop_ids)
            self._runtime.on_main(lambda: self._folder.save_model(self.iteration, state.dump(env.connectors), write))
        self._host.stop_if_asked()
        if not self._has_ended:
            self._has_ended = True
            self._host.fire("on_run_end", self.iteration)
        self._host.stop_if_asked()
