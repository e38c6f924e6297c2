"""This turns a run's evaluations into records of its log, and compares only those that were measured alike."""

import json
from typing import Any

from rlhf.evaluation.plan import Measurement
from rlhf.evaluation.reward_hacking import EvaluationHistory
from rlhf.evaluation.setup import EvaluationSetup
from rlhf.hooks.loading import resolve, stored_entry
from rlhf.metrics.changes import EPISODES, EVALUATORS, JUDGES, MARK, PASS_SCORE, REWARD
from rlhf.metrics.summary import prefixed
from rlhf.redaction import masked
from rlhf.session.fingerprints import entry_digest
from rlhf.session.reward_edits import affected_metrics
from rlhf.session.run_logger import Record
from rlhf.session.samples import samples_of
from rlhf.session.session import RunSession
from rlhf.utils.code_identity import CodeFingerprint


class EvaluationResults:
    """Collective: every rank must call the constructor, `record_of` and `note_edits`."""

    def __init__(self, setup: EvaluationSetup, overlap: int, session: RunSession) -> None:
        """`overlap` is how many held-out prompts are also trained on."""
        self.setup = setup
        self.overlap = overlap
        self.session = session
        self.settings = setup.config.evaluation
        self._history = EvaluationHistory()
        self._evaluators = session.runtime.on_main(self._evaluator_digests)
        self._changed_settings: list[str] = []  # a resume may change these freely, but old scores then do not compare

    def record_of(self, iteration: int, measurement: Measurement) -> Record:
        session = self.session
        history = self._history
        session.health.unwritten.extend(measurement.notices)
        # An evaluator's metrics may be refused. Inside an attempt, the run can still be saved after that.
        metrics = session.runtime.attempt_locally(
            lambda: measurement.metrics(history.baseline, self.settings, history.anchor)
        )
        if self.settings.built_in:
            metrics["overlap"] = self.overlap
            session.health.observe_evaluation(metrics, [trial.episode for trial in measurement.trials])
            session.health.warn(
                history.add(iteration, measurement.trials, measurement.names, session.is_first(iteration))
            )
        metrics |= {what + MARK: after for what, after in history.changes.items()}
        session.callbacks.merge(measurement.callback_outputs, evaluating=True)
        samples = []
        for name in self.setup.plan.envs:
            episodes = [trial.episode for trial in measurement.trials if trial.held_out == name]
            samples += samples_of(episodes, "eval", self.setup.source.tokenizer, name)
        return Record(prefixed("eval", metrics) | {"time/evaluation": measurement.seconds}, samples)

    def note_edits(self, edited: list[str], reward_names: list[str]) -> None:
        """On a resume, make sure that nothing measured so far is compared with what edited code will measure.

        `edited` are the names of the fingerprints that have changed.
        """
        session = self.session
        done, steps = session.position
        affected = {name: affected_metrics(name, reward_names) for name in edited}
        by_edits = list(dict.fromkeys(what for metrics in affected.values() for what in metrics))
        changes = [*by_edits, *self._changed_settings]
        if session.last_evaluation >= 0:
            for what in changes:
                self._history.change(what, min(session.last_evaluation, done))
        if REWARD in changes or EPISODES in changes:
            session.early_stopping.reset_reward_progress()
            session.checkpoints.scores.reset(session.checkpoints.existing())
        scored = done if steps is None else done + 1  # an unfinished update keeps the scores that it has
        session.record(Record({what + MARK: scored for what in by_edits if what != JUDGES}))
        if by_edits:
            text = (
                f"After iteration {scored}, {' and '.join(filter(affected.get, edited))} changed. Scores from before "
                "and after that are not compared. `rlhf evaluate RUN` measures the gain anew."
            )
            session.health.warn({text: text})

    def _evaluator_digests(self) -> list[str]:
        digests = []
        for entry in self.settings.evaluators:
            code = CodeFingerprint(resolve(entry.spec, "evaluator"))
            self.session.folder.on_close.append(code.run_has_ended)
            digests.append(entry_digest(masked(stored_entry(entry)), code.digest))
        return digests

    def state_dict(self) -> dict[str, Any]:
        scores = json.dumps(vars(self._history))
        return {"scores": scores, "evaluators": self._evaluators, "pass_score": self.settings.pass_score}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._history = EvaluationHistory(**json.loads(state["scores"]))
        if state["pass_score"] not in ("unknown", self.settings.pass_score):
            self._changed_settings.append(PASS_SCORE)
        if not set(state["evaluators"]) <= set(self._evaluators):  # one more evaluator changes nothing
            self._changed_settings += [EVALUATORS] if self.settings.built_in else [EVALUATORS, REWARD]
