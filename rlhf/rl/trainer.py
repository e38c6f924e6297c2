"""The loop that trains a policy from rewards. `Trainer._loop` is all of it.

An iteration samples a batch of episodes, scores them, turns the scores into advantages and takes optimiser steps.
The session looks after the rest: logs, checkpoints, signals and callbacks.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

from rlhf.algorithms.objective import Objective
from rlhf.config.tree import Config
from rlhf.errors import TrainingError, UsageError
from rlhf.evaluation.results import EvaluationResults
from rlhf.evaluation.scheduler import EvaluationScheduler
from rlhf.metrics import console
from rlhf.metrics.summary import Metrics
from rlhf.models import saving
from rlhf.rl.experience import build_batch, record_experience
from rlhf.rl.inputs import Inputs, read_inputs
from rlhf.rl.learner import Learner
from rlhf.rl.model_checks import check_before_loading
from rlhf.rl.setup import Components, set_up
from rlhf.rollout.ahead import AheadRollouts
from rlhf.rollout.rollouts import SynchronousRollouts
from rlhf.runtime.processes import Runtime
from rlhf.session import hub
from rlhf.session.result import Result
from rlhf.session.reward_edits import edited
from rlhf.session.run_logger import Record
from rlhf.session.saved_models import with_saved_models
from rlhf.session.session import Loop, RunSession
from rlhf.session.settings_file import FirstArgument, with_overrides


def train(config: FirstArgument = None, /, **settings: Any) -> Result:
    """Train to the end. Give the settings as keywords, or first a YAML file or a `Config` that they override."""
    with closing(Trainer(Config(**with_overrides(config, settings)))) as trainer:
        return trainer.run()


class Trainer:
    """Iterate over it to train one iteration at a time, and get each one's metrics. `run` does all that remain."""

    def __init__(self, config: Config) -> None:
        if not isinstance(config, Config):
            raise UsageError(f"Trainer got a {type(config).__name__}. Give it rlhf.Config(**settings).")
        runtime = Runtime(config)
        with runtime.failing_together(), runtime.loading():
            console.show_notices(runtime.is_main, config.progress)
            inputs = read_inputs(with_saved_models(config, runtime))
            check_before_loading(inputs)
            repository = runtime.on_main(lambda: hub.open_repository(config, config.output))
            self._assemble(inputs, set_up(inputs, runtime), runtime, repository)

    @property
    def iteration(self) -> int:
        """How many are done."""
        return self.session.iteration

    def run(self) -> Result:
        return self.session.run(self._loop())

    def __iter__(self) -> Iterator[Metrics]:
        return self.session.drive(self._loop())

    def close(self) -> None:
        """Close the engine and the evaluation workers of a run that is left unfinished."""
        self.evaluation.close()
        self.rollouts.close()

    def _loop(self) -> Loop:
        session = self.session
        with closing(self.evaluation) as evaluation, ExitStack() as on_exit:
            on_exit.callback(self.rollouts.drop)  # nothing samples ahead once the loop is left
            session.start()
            self.rollouts.sync_weights(version=session.iteration)  # a resumed run starts from its own weights
            self._evaluate_and_save()  # the untrained model's evaluation, or whatever a stop has left undone
            for iteration in session.iterations():
                if not self.learner.has_batch:  # a run that was stopped within an update still has one
                    self._collect(iteration)
                with session.timed("update"):
                    session.record(Record(self.learner.update(iteration)))  # the optimiser steps
                    self.rollouts.sync_weights(version=iteration)
                session.early_stopping.check_training(session.logger.metrics)
                evaluation.after_update(iteration)  # a blocking evaluation, which joins this iteration's line
                self.learner.finish_update(mean_kl=session.logger.metrics["kl/mean"])  # adapts the KL coefficient
                metrics = session.finish_iteration()
                self._evaluate_and_save()  # a parallel evaluation, and a checkpoint
                yield metrics
            self.rollouts.drop()
            self._evaluate_and_save()  # after an early stop, the final evaluation and checkpoint
            self._refuse_untrained()
            session.save_model(self._model_writer)
            self.rollouts.close()

    def _collect(self, iteration: int) -> None:
        """Give the learner the iteration's batch."""
        learner = self.learner
        with self.session.timed(), self.session.callbacks.starting("on_iteration_start", iteration):
            # Sample the episodes, score them, and get the reference's log-probs.
            experience = self.rollouts.next(iteration)
            # Add the KL penalty, the critic's values and the advantages.
            batch = build_batch(experience, self.policy, learner.objective, learner.kl_coef)
            learner.start_update(batch)
        record_experience(self.session, experience, batch, learner.objective, self._reward_names, self._prompts)

    def _evaluate_and_save(self) -> None:
        self.evaluation.between_iterations()
        self.session.save_if_due()

    def _assemble(self, inputs: Inputs, components: Components, runtime: Runtime, repository: str | None) -> None:
        self.config = components.config
        self.policy = components.policy
        self.model = self.policy.model
        self.tokenizer = self.policy.tokenizer
        self.learner = Learner(self.policy, Objective(inputs.algorithm), self.config, components.starts_at_reference)
        self.session = RunSession(components.session_setup, runtime, self.learner.steps_done, repository)
        runner = components.evaluation_runner
        make_rollouts = AheadRollouts if self.config.max_staleness else SynchronousRollouts
        self.rollouts = make_rollouts(components.rollout_spec, runner.callbacks, self.config)
        results = EvaluationResults(inputs.evaluation, inputs.overlap, self.session)
        self.evaluation = EvaluationScheduler(
            inputs.evaluation,
            runner,
            components.evaluation_workers,
            results,
            self.session,
            self.rollouts.hand_over_engine,
        )
        self._prompts = inputs.env.prompts
        self._source = inputs.evaluation.source
        self._reward_names = list(runner.names.rewards)

        checkpoints = self.session.checkpoints
        checkpoints.register(optimizer=self.learner.optimizer, learner=self.learner, kl=self.learner.kl_controller)
        checkpoints.register(evaluation=self.evaluation)
        if head := self.policy.module.value_head:
            checkpoints.register(value_hidden_states=head.hidden_states, value_returns=head.returns)
        try:
            self.session.branch()
            if state := self.session.resume():
                self.evaluation.check_snapshot()
                edits = edited(state["reward_fingerprints"], checkpoints.identity.reward_fingerprints)
                results.note_edits(edits, self._reward_names)
        except BaseException:
            self.close()
            raise

    def _refuse_untrained(self) -> None:
        if self.learner.policy_steps:
            return
        if self.iteration <= self.config.critic.warmup:
            cause = f"it was stopped within critic.warmup ({self.session.early_stopping.reason})."
        else:
            cause = (
                "no episode had a valid reward, all were masked as truncated, or no gradient was finite. "
                f"See reward/invalid, text/truncated and update/skipped in {self.config.output}/metrics.jsonl."
            )
        raise TrainingError(f"The run made no update, so no model was saved: {cause}")

    def _model_writer(self) -> Callable[[Path], None]:
        stop_ids = self.session.setup.identity.stop_ids
        return partial(saving.save, self.model, self._source, saving.gather_weights(self.model), stop_ids)
