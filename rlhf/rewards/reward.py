"""This runs one reward, and validates its result for each case: a finite number, None (not applicable) or a failure."""

import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import nullcontext, suppress
from itertools import chain
from math import ceil
from typing import Any, NamedTuple

from rlhf.episode import Failure, Span
from rlhf.errors import UsageError
from rlhf.metrics.summary import finite
from rlhf.rewards.conventions import Case, Signature, TrainerState
from rlhf.rewards.timeouts import Returned, RewardCall
from rlhf.utils.daemon_executor import thread_map

LARGEST_SCORE = 1e18  # its square must be finite in fp32
SCORE_KEYS = ("rewards", "score", "reward")  # in a dict: OpenRLHF's, verl's, and the obvious one
DENSE_KEYS = ("spans", "steps")


class Outcome(NamedTuple):
    score: float | Failure | None
    extras: Mapping[str, float] = {}  # other metrics that the reward returned or logged
    spans: Sequence[Span] = ()  # their scores are part of `score`


class StartedCall(NamedTuple):
    cases: Sequence[Case]
    future: Future[list[Outcome] | Failure]


class Reward:
    """`run` makes one call. Unless `in_background`, calls are on the main thread, whose signals some graders need."""

    def __init__(
        self,
        signature: Signature,
        run: Callable[[RewardCall], Returned | Failure],
        concurrency: int,
        in_background: bool,
    ) -> None:
        self.signature = signature
        self.run = run
        self.concurrency = concurrency
        self.in_background = in_background
        # The rollouts of several iterations may be under way, each with threads of its own.
        self._places = threading.Semaphore(concurrency) if in_background else nullcontext()
        self.name = signature.name
        self.entry = signature.entry
        self.as_messages = bool(self.entry.messages)
        if abs(self.entry.weight) > LARGEST_SCORE:
            raise UsageError(
                f"The reward '{self.name}' has the weight {self.entry.weight:g}, and a weighted score must be within "
                f"±{LARGEST_SCORE:g}. Lower the weight."
            )

    def batch_size(self, count: int) -> int:
        """How many of so many cases go into one call."""
        return 1 if self.signature.convention.is_single else ceil(count / (self.entry.concurrency or 1))

    def score_batch(self, batch: Sequence[Case], state: TrainerState) -> list[Outcome] | Failure:
        with self._places:
            result = self.run(self.signature.call(batch, self.as_messages, state))
        return self._with_name(result) if isinstance(result, Failure) else self._parse(result, batch)

    def __call__(
        self, cases: Sequence[Case], state: TrainerState, wanted: threading.Event, started: Sequence[StartedCall] = ()
    ) -> list[Outcome]:
        """`started` are calls that are under way already. If there are any, they hold all the cases."""

        def score_batch(batch: Sequence[Case]) -> list[Outcome] | Failure:
            if not wanted.is_set():  # the caller has stopped waiting for this reward
                raise CancelledError
            return self.score_batch(batch, state)

        def score_alone(case: Case) -> Outcome:
            result = score_batch([case])
            return Outcome(result) if isinstance(result, Failure) else result[0]

        if started:
            batches = [call.cases for call in started]
            results = [call.future.result() for call in started]
        else:
            size = self.batch_size(len(cases))
            batches = [cases[start : start + size] for start in range(0, len(cases), size)]
            results = thread_map(score_batch, batches, self.concurrency)
        outcomes: list[Outcome] = []
        for batch, result in zip(batches, results, strict=True):
            if not isinstance(result, Failure):
                outcomes += result
            elif result.blameless or len(batch) == 1:
                outcomes += [Outcome(result)] * len(batch)
            else:  # one bad completion must not spoil the rest, nor hide among them
                outcomes += thread_map(score_alone, batch, self.concurrency)
        return outcomes

    def _with_name(self, failure: Failure) -> Failure:
        return Failure(f"'{self.name}' {failure.cause}", failure.blameless)

    def _parse(self, returned: Returned, cases: Sequence[Case]) -> list[Outcome]:
        convention = self.signature.convention
        count = len(cases)
        value = returned.value if convention.is_single else _dense_rows(returned.value, count)
        scores, extras = (value, {}) if convention.is_single and _dense_parts(value) else self._split_score(value)
        if convention.is_single and not (convention.in_lists and isinstance(scores, list)):
            scores = [scores]
        if not isinstance(scores, list) or len(scores) != count:
            description = f"{len(scores)} scores" if isinstance(scores, list) else f"{returned.value!r:.60}"
            raise UsageError(
                f"The reward '{self.name}' returned {description} for {count} completions. "
                "Return a list with a number, or None, for each completion, or call its argument 'completion'."
            )
        outcomes = []
        for row, result in enumerate(scores):
            dense = _dense_parts(result)
            has_only_spans = dense and not result.keys() & SCORE_KEYS
            score, row_metrics = self._split_score(result | {"score": 0} if has_only_spans else result)
            # Of the whole batch's metrics, a list of the batch's length has a value for each row.
            metrics = {
                key: value[row] if isinstance(value, list) and len(value) == count else value
                for key, value in (returned.logged | extras).items()
            }
            outcome = Outcome(self._checked_score(score), numbers_of(metrics | row_metrics))
            outcomes.append(self._with_spans(outcome, dense, cases[row]) if dense else outcome)
        return outcomes

    def _with_spans(self, outcome: Outcome, dense: Mapping[str, Any], case: Case) -> Outcome:
        if not isinstance(outcome.score, float):
            return outcome
        for key, items in dense.items():
            if key not in DENSE_KEYS or not isinstance(items, list):
                raise UsageError(
                    f"The reward '{self.name}' returned {items!r:.60} under '{key}'. Return a list, under 'spans' or "
                    "'steps'."
                )
        spans = []
        for item in chain(*dense.values()):
            match item:
                case [int(start), int(location), value] if 0 <= start <= location <= len(case.completion):  # a span
                    pass
                case [str(location), value]:  # a step
                    pass
                case _:
                    raise UsageError(
                        f"The reward '{self.name}' returned {item!r:.60} for a completion of {len(case.completion)} "
                        "characters. Make each of 'spans' (start, end, score), and each of 'steps' (text, score)."
                    )
            if isinstance(score := self._checked_score(value), Failure):
                return Outcome(score, outcome.extras)
            if score is not None:
                spans.append(Span(self.name, location, score))
        return Outcome(outcome.score + sum(span.score for span in spans), outcome.extras, spans)

    @staticmethod
    def _split_score(result: Any) -> tuple[Any, dict[str, Any]]:
        """The score in a result, and the other metrics that a dict holds beside it."""
        if isinstance(result, dict):
            for key in SCORE_KEYS:
                if key in result:
                    metrics = {
                        name: value for name, value in result.items() if name not in (key, "scores", "extra_logs")
                    }
                    logs = result.get("extra_logs")
                    return result[key], metrics | logs if isinstance(logs, dict) else metrics
        return result, {}

    def _checked_score(self, value: Any) -> float | Failure | None:
        if value is None or isinstance(value, Failure):
            return value and self._with_name(value)
        try:
            score = finite(value)
        except TypeError:
            raise UsageError(
                f"The reward '{self.name}' returned {value!r:.60} as a score. "
                "Make each score one number, None, or a dict with a 'score', 'spans' or 'steps'."
            ) from None
        if score is None or abs(score) > LARGEST_SCORE:
            return Failure(f"'{self.name}' returned {value!r:.30}")
        if abs(self.entry.weight * score) > LARGEST_SCORE:
            return Failure(f"'{self.name}' returned {score:g}, which times its weight is beyond ±{LARGEST_SCORE:g}")
        return float(score)


def _dense_parts(result: Any) -> dict[str, Any]:
    """The entries that are meant as spans or steps, including wrong ones, which are refused later.

    A verl function may use these keys for a count, or for texts without scores. Those are only metrics.
    """

    def is_meant(key: str, value: Any) -> bool:
        if not isinstance(value, list):
            return key in DENSE_KEYS and isinstance(value, dict | set)
        if key in DENSE_KEYS:
            return not value or not all(isinstance(item, str) for item in value)
        return f"{key}s" in DENSE_KEYS and any(isinstance(item, list) for item in value)

    return {key: value for key, value in result.items() if is_meant(key, value)} if isinstance(result, dict) else {}


def _dense_rows(result: Any, count: int) -> Any:
    """Turns a batch's dict of lists into a dict for each completion, if it holds spans or steps."""
    if not _dense_parts(result):
        return result
    columns = {key: values if isinstance(values, list) else [values] * count for key, values in result.items()}
    if any(len(values) != count for values in columns.values()):
        return None  # the caller refuses this, as it does any result of the wrong length
    return [{key: values[row] for key, values in columns.items()} for row in range(count)]


def numbers_of(metrics: Mapping[str, Any]) -> dict[str, float]:
    """The metrics that are finite numbers."""
    numbers = {}
    for key, value in metrics.items():
        with suppress(TypeError):  # verl's functions also return the answer that they found
            if (number := finite(value)) is not None and abs(number) <= LARGEST_SCORE:
                numbers[str(key)] = float(number)
    return numbers
