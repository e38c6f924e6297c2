"""A run's evaluations: who does them, and what follows from each result."""

import json
import logging
import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from rlhf.evaluation.plan import Measurement
from rlhf.evaluation.reward_hacking import History
from rlhf.hooks.loading import stored_entry
from rlhf.metrics.changes import EPISODES, EVALUATORS, MARK, PASS_SCORE, REWARD
from rlhf.metrics.summary import Metrics
from rlhf.rl.setup import RunSetup
from rlhf.session.callback_handler import CallbackHandler
from rlhf.session.fingerprints import entry_digest
from rlhf.session.health import HealthMonitor
from rlhf.session.samples import Sample, samples_of
from rlhf.storage.best_checkpoint import CheckpointScores, reward_merit
from rlhf.utils import specs
from rlhf.utils.code_identity import UsersCode
from rlhf.utils.daemon_executor import in_background
from rlhf.utils.redaction import masked

log = logging.getLogger(__name__)

Findings = tuple[Metrics, list[Sample]]


class EvaluationScheduler:
    """Every method but `close` is collective. The workers have at most one evaluation at a time."""

    def __init__(self, parts: RunSetup, host: CallbackHandler, health: HealthMonitor) -> None:
        self.parts, self.host, self.health, self.runtime = parts, host, health, parts.policy.runtime
        self.settings, self.plan = parts.config.evaluation, parts.inputs.stage.plan
        self.last = -1  # the last iteration whose evaluation is finished
        self.pending: int | None = None  # the one that the workers are to evaluate, or are evaluating
        self.merits = CheckpointScores()
        self._history = History()
        # A resume may change these freely, but what they measured before is then no longer comparable.
        self._evaluators = self.runtime.on_main(self._evaluator_digests)
        self._stored_evaluators: list[str] = []
        self._stored_pass_score = self.settings.pass_score
        self._result: Future[Measurement] | None = None
        self._step_is_over = threading.Event()

    def evaluate(self, iteration: int, step_seconds: float | None, snapshot: Path | None) -> Findings:
        """While the training waits. `snapshot` is for workers, and `step_seconds` for the duration `auto`."""
        host, deadline = self.host, time.monotonic() + (step_seconds or 0)
        has_time = None if step_seconds is None else lambda: time.monotonic() < deadline
        with host.undone_on_error():
            host.fire("on_evaluation_start", iteration)
            host.stop_if_asked()
            if self.settings.worker_count:
                self._hand_over(iteration, snapshot, has_time)
                found = self._outcome(wait=True)
            else:
                evaluators = self.parts.inputs.stage.hooks.evaluators
                with host.leaving_no_trace():
                    found = self.plan.measure_here(self.parts.player, evaluators, iteration, has_time)
            assert found is not None
            return self._digest(iteration, found, None)

    def begin(self, iteration: int) -> None:
        """Save a checkpoint after this, and give it to `resume`."""
        self.host.fire("on_evaluation_start", iteration)
        self.pending = iteration

    def resume(self, snapshot: Path | None, beside_a_step: bool) -> None:
        """Set the workers to the pending evaluation, unless they are at it."""
        if self.pending is not None and self._result is None:
            over = self._step_is_over = threading.Event()
            self._hand_over(self.pending, snapshot, (lambda: not over.is_set()) if beside_a_step else None)

    def collect(self, wait: bool) -> Findings | None:
        """The pending evaluation's findings, if it is finished. Call it after each training step."""
        if self.pending is None:
            return None
        self._step_is_over.set()
        began = time.perf_counter()
        if (found := self._outcome(wait)) is None:
            return None
        findings, self.pending = self._digest(self.pending, found, time.perf_counter() - began), None
        return findings

    def give_up(self, iteration: int, why: str) -> None:
        """Forget a pending evaluation. That of `iteration`, whose weights are at hand, can be made again."""
        if self.pending not in (None, iteration):
            self.health.warn(
                {f"lost {self.pending}": f"The evaluation of iteration {self.pending} is left out: {why}."}
            )
        self.pending = None

    def own_changes(self) -> list[str]:
        """What differs from the loaded checkpoint in the evaluation's settings. One more evaluator changes nothing."""
        changes = [PASS_SCORE] if self._stored_pass_score != self.settings.pass_score else []
        if not set(self._stored_evaluators) <= set(self._evaluators):
            changes += [EVALUATORS] if self.settings.built_in else [EVALUATORS, REWARD]
        return changes

    def note_changes(self, changes: Collection[str], done: int) -> None:
        """From now on, compare none of these with an evaluation that has been made."""
        for what in changes if self.last >= 0 else ():
            self._history.change(what, min(self.last, done))  # that of an unfinished iteration is made again
        if REWARD in changes or EPISODES in changes:
            self.host.stopper.forget_the_reward()

    def _evaluator_digests(self) -> list[str]:
        entries = self.settings.evaluators
        loaded = (specs.load(e.spec, "evaluator") if isinstance(e.spec, str) else e.spec for e in entries)
        code = list(map(UsersCode, loaded))
        self.parts.folder.on_close += [own.run_has_ended for own in code]
        return [entry_digest(masked(stored_entry(e)), own.digest) for e, own in zip(entries, code, strict=True)]

    @property
    def is_at_work(self) -> bool:
        return self._result is not None

    def close(self) -> None:
        self._result = None
        if self.parts.crew:
            self.parts.crew.close()

    def _hand_over(self, iteration: int, snapshot: Path | None, has_time: Callable[[], bool] | None) -> None:
        self._result = Future()
        if self.parts.crew:  # on the main process
            workers = self.parts.crew.workers()

            def direct() -> Measurement:
                workers.wait_until_ready()
                workers.snapshot = snapshot
                return self.plan.measure(workers, iteration, has_time)

            self._result = in_background(direct)

    def _outcome(self, wait: bool) -> Measurement | None:
        result, crew = self._result, self.parts.crew

        def look() -> tuple[Measurement, list[str]] | None:
            if crew is None or result is None or not (wait or result.done()):
                return None
            return result.result(), crew.workers().notices

        if (outcome := self.runtime.attempt(look)[0]) is None:
            return None
        self.health.unwritten += outcome[1]
        if crew:
            crew.workers().notices.clear()
        self._result = None
        return outcome[0]

    def _digest(self, iteration: int, found: Measurement, waited: float | None) -> Findings:
        made: list[Metrics] = []  # in an attempt, since an evaluator's figures may be refused
        history = self._history
        self.runtime.attempt(lambda: made.append(found.metrics(history.baseline, self.settings, history.anchor)))
        figures, episodes = made[0], [trial.episode for trial in found.trials]
        if self.settings.built_in:
            figures["overlap"] = self.parts.inputs.overlap
            self.health.observe_evaluation(figures, episodes)
            self.health.warn(self._history.add(iteration, found.trials, found.names))
        figures |= {what + MARK: after for what, after in self._history.changes.items()}
        self.host.hear(found.heard, evaluating=True)
        line = {f"eval/{key}": value for key, value in figures.items()} | {"time/evaluation": found.seconds}
        line |= {} if waited is None else {"time/evaluation_wait": waited}
        line = self.host.finish_line("on_evaluation_end", iteration, line)
        self.host.stopper.observe_evaluation(iteration, line)
        self.merits.note(iteration, reward_merit(line))
        self.last = iteration
        by_set = ((name, [t.episode for t in found.trials if t.held_out == name]) for name in self.plan.envs)
        tokenizer = self.parts.policy.tokenizer
        return line, [sample for name, own in by_set for sample in samples_of(own, "eval", tokenizer, name)]

    def state_dict(self) -> dict[str, Any]:
        state = {"last": self.last, "pending": self.pending, "scores": json.dumps(vars(self._history))}
        return state | {"evaluators": self._evaluators, "pass_score": self.settings.pass_score}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.last, self.pending = state["last"], state["pending"]
        self._history = History(**json.loads(state["scores"]))
        self._stored_evaluators = state.get("evaluators", [])
        self._stored_pass_score = state.get("pass_score", self.settings.pass_score)
