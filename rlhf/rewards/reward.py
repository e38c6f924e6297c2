"""One reward: for each case a finite number, None (it does not apply), or a failure."""

import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from itertools import chain
from typing import Any, NamedTuple

from rlhf.config.rewards import RewardEntry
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
    extras: Mapping[str, float] = {}  # other figures that the reward gave
    spans: Sequence[Span] = ()  # their scores are part of `score`


class Reward:
    """`run` makes one call. Unless `in_background`, all are on the main thread, whose signals some graders need."""

    def __init__(
        self, signature: Signature, run: Callable[[RewardCall], Returned | Failure], at_once: int, in_background: bool
    ) -> None:
        self.signature, self.run, self.at_once, self.in_background = signature, run, at_once, in_background
        self.name: str = signature.name
        self.entry: RewardEntry = signature.entry
        self.as_messages = bool(self.entry.messages)
        if abs(self.entry.weight) > LARGEST_SCORE:
            raise UsageError(
                f"The reward '{self.name}' has the weight {self.entry.weight:g}, and a weighted score must be within "
                f"±{LARGEST_SCORE:g}. Lower the weight."
            )

    def __call__(self, cases: Sequence[Case], state: TrainerState, wanted: threading.Event) -> list[Outcome]:
        def attempt(batch: Sequence[Case]) -> list[Outcome] | Failure:
            if not wanted.is_set():  # the caller has stopped waiting for this reward
                raise CancelledError
            result = self.run(self.signature.call(batch, self.as_messages, state))
            return self._named(result) if isinstance(result, Failure) else self._outcomes(result, batch)

        def alone(case: Case) -> Outcome:
            result = attempt([case])
            return Outcome(result) if isinstance(result, Failure) else result[0]

        size = 1 if self.signature.convention.is_single else -(-len(cases) // (self.entry.concurrency or 1))
        batches = [cases[start : start + size] for start in range(0, len(cases), size)]
        outcomes: list[Outcome] = []
        for batch, result in zip(batches, thread_map(attempt, batches, self.at_once), strict=True):
            if not isinstance(result, Failure):
                outcomes += result
            elif result.blameless or len(batch) == 1:
                outcomes += [Outcome(result)] * len(batch)
            else:  # one bad completion must not spoil the rest, nor hide among them
                outcomes += thread_map(alone, batch, self.at_once)
        return outcomes

    def _named(self, failure: Failure) -> Failure:
        return Failure(f"'{self.name}' {failure.cause}", failure.blameless)

    def _outcomes(self, returned: Returned, cases: Sequence[Case]) -> list[Outcome]:
        convention, count = self.signature.convention, len(cases)
        value = returned.value if convention.is_single else _dense_rows(returned.value, count)
        scores, extras = (value, {}) if convention.is_single and _is_dense(value) else self._unpacked(value)
        if convention.is_single and not (convention.in_lists and isinstance(scores, list)):
            scores = [scores]
        if not isinstance(scores, list) or len(scores) != count:
            found = f"{len(scores)} scores" if isinstance(scores, list) else f"{returned.value!r:.60}"
            raise UsageError(
                f"The reward '{self.name}' returned {found} for {count} completions. "
                "Return a list with a number, or None, for each completion, or call its argument 'completion'."
            )
        outcomes = []
        for row, result in enumerate(scores):
            has_only_spans = _is_dense(result) and not result.keys() & SCORE_KEYS
            score, own = self._unpacked(result | {"score": 0} if has_only_spans else result)
            shared = (returned.logged | extras).items()
            figures = {key: v[row] if isinstance(v, list) and len(v) == count else v for key, v in shared} | own
            outcome = Outcome(self._score(score), numbers_of(figures))
            outcomes.append(self._with_spans(outcome, result, cases[row]) if _is_dense(result) else outcome)
        return outcomes

    def _with_spans(self, outcome: Outcome, result: Mapping[str, Any], case: Case) -> Outcome:
        if not isinstance(outcome.score, float):
            return outcome
        spans = []
        found = _dense_parts(result)
        if odd := next((key for key in found if key not in DENSE_KEYS or not isinstance(found[key], list)), None):
            raise UsageError(
                f"The reward '{self.name}' returned {found[odd]!r:.60} under '{odd}'. Return a list, under 'spans' or "
                "'steps'."
            )
        for item in chain(*found.values()):
            match item:
                case [int(start), int(place), value] if 0 <= start <= place <= len(case.completion):
                    pass
                case [str(place), value]:
                    pass
                case _:
                    raise UsageError(
                        f"The reward '{self.name}' returned {item!r:.60} for a completion of {len(case.completion)} "
                        "characters. Make each of 'spans' (start, end, score), and each of 'steps' (text, score)."
                    )
            if isinstance(score := self._score(value), Failure):
                return Outcome(score, outcome.extras)
            spans += [] if score is None else [Span(self.name, place, score)]
        return Outcome(outcome.score + sum(span.score for span in spans), outcome.extras, spans)

    @staticmethod
    def _unpacked(result: Any) -> tuple[Any, dict[str, Any]]:
        key = next((key for key in SCORE_KEYS if key in result), None) if isinstance(result, dict) else None
        if key is None:
            return result, {}
        others = {name: value for name, value in result.items() if name not in (key, "scores", "extra_logs")}
        return result[key], others | (logs if isinstance(logs := result.get("extra_logs"), dict) else {})

    def _score(self, value: Any) -> float | Failure | None:
        if value is None or isinstance(value, Failure):
            return value and self._named(value)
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
    """What is meant as spans or steps. A verl function may give a count, or texts without scores, under their names."""

    def is_meant(key: str, own: Any) -> bool:
        if not isinstance(own, list):
            return key in DENSE_KEYS and isinstance(own, dict | set)
        if key in DENSE_KEYS:
            return not own or not all(isinstance(item, str) for item in own)
        return f"{key}s" in DENSE_KEYS and any(isinstance(item, list) for item in own)

    return {key: own for key, own in result.items() if is_meant(key, own)} if isinstance(result, dict) else {}


def _is_dense(result: Any) -> bool:
    return bool(_dense_parts(result))


def _dense_rows(result: Any, count: int) -> Any:
    """A batch's dict of lists → a dict for each completion, if it holds spans or steps."""
    if not _is_dense(result):
        return result
    columns = {key: own if isinstance(own, list) else [own] * count for key, own in result.items()}
    if any(len(own) != count for own in columns.values()):
        return None  # which is refused, as any result of the wrong length
    return [{key: own[row] for key, own in columns.items()} for row in range(count)]


def numbers_of(figures: Mapping[str, Any]) -> dict[str, float]:
    numbers = {}
    for key, value in figures.items():
        with suppress(TypeError):  # verl's functions also return the answer that they found
            if (number := finite(value)) is not None and abs(number) <= LARGEST_SCORE:
                numbers[str(key)] = float(number)
    return numbers
