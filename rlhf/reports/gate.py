"""Compares a model with its baseline on each set and reward, and decides whether it meets the user's requirements.

Keys here have no `eval/` prefix.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from rlhf.config.requirements import GAIN, NO_REGRESSION, threshold_of
from rlhf.errors import counted, suggestion
from rlhf.metrics.length_doubt import length_doubt
from rlhf.metrics.regressions import INVALID, PART, Change, Line, change_of, number, sets_in, weighted_name, weights_in
from rlhf.reports.verdict import Tone

Outcome = Literal["better", "worse", "no clear change", "not measured"]

MOST_NAMED = 4  # rewards in a headline


class Score(NamedTuple):
    """One reward, part or judge on one set."""

    label: str
    stem: str  # `reward`, `reward/part/NAME` or `judge/NAME`
    key: str  # of its mean
    is_penalty: bool
    change: Change | None
    outcome: Outcome | None  # None without a baseline


class SetResult(NamedTuple):
    name: str  # empty for a lone set, or for several together
    before: Line
    after: Line
    scores: list[Score]  # the total reward is the first
    doubts: list[str]  # whatever makes a gain here worth less than it looks

    def where(self) -> str:
        return f" on '{self.name}'" if self.name else ""


class Decision(NamedTuple):
    tone: Tone
    headline: str
    unmet: list[str]  # a sentence for each requirement that does not hold


def set_results(name: str, before: Line, after: Line, needs_all_parts: bool = False) -> list[SetResult]:
    """For one set of a suite, or for an evaluation without a suite, and then for each named set within it."""
    weights = weights_in(after)
    results = []
    for inner in ["", *sets_in(after)]:
        then, now = (within(inner, line) for line in (before, after))
        doubts = list(filter(None, [length_doubt(then, now)]))
        if overlap := now.get("overlap"):
            doubts.append(f"The model was trained on {overlap:,.0f} of these prompts, which may flatter it.")
        scores = list(_scores(then, now, weights, needs_all_parts and not inner))
        results.append(SetResult("/".join(filter(None, (name, inner))), then, now, scores, doubts))
    return results


def within(name: str, line: Line) -> Line:
    prefix = f"{name}/" if name else ""
    return {key.removeprefix(prefix): value for key, value in line.items() if key.startswith(prefix)}


def _scores(before: Line, after: Line, weights: dict[str, float], needs_all_parts: bool) -> Iterator[Score]:
    def score(label: str, stem: str, key: str, invalid: float, is_penalty: bool = False) -> Score:
        # The mean of the few episodes that are left would flatter a model that breaks its grader.
        is_broken = after.get(f"{stem}/gain") is None and invalid > 0
        change = None if is_broken else change_of(key, stem, before, after)
        return Score(label, stem, key, is_penalty, change, _outcome(change, is_penalty) if before else None)

    if "reward/mean" in after:
        yield score("reward", "reward", "reward/mean", after.get(INVALID) or 0)
    for name, weight in weights.items():
        # Any other part may apply only to other sets.
        if needs_all_parts or any(line.get(PART + name) is not None for line in (before, after)):
            yield score(f"reward {weighted_name(name, weight)}", PART + name, PART + name, 0, weight < 0)
    for match in filter(None, (re.fullmatch("(judge/(.*))/mean", key) for key in after)):
        invalid = after.get(f"{match[1]}/invalid") or 0
        if invalid or after[match[0]] is not None:
            yield score(f"judge {match[2]}", match[1], match[0], invalid)


def _outcome(change: Change | None, is_penalty: bool) -> Outcome:
    if change is None:
        return "not measured"
    if change.low <= 0 <= change.high:
        return "no clear change"
    return "better" if (change.low > 0) != is_penalty else "worse"


def decide(results: Sequence[SetResult], metrics: Line, requirements: Sequence[str]) -> Decision:
    """`metrics` are all of the model's, for the thresholds."""
    worse = _named(results, "worse")
    unmeasured = _named(results, "not measured")
    gains = [result for result in results if result.scores and result.scores[0].outcome == "better"]
    has_gain = any(not result.doubts for result in gains)
    unmet = []
    for requirement in requirements:
        if requirement not in (NO_REGRESSION, GAIN):
            unmet += missed_threshold(requirement, metrics)
        elif worse or unmeasured:
            unmet.append(f"{requirement} is required, and a score {'got worse' if worse else 'was not measured'}.")
        elif not any(result.scores for result in results):
            unmet.append(f"{requirement} is required, and there is no score to compare.")
        elif requirement == GAIN and not has_gain:
            unmet.append(f"{GAIN} is required, and {'each gain is in doubt' if gains else 'no set shows a clear one'}.")

    sentences = []
    if worse:
        sentences.append(f"Worse than the baseline: {worse}.")
    if unmeasured:
        sentences.append(f"Not measured, for too few prompts with valid scores: {unmeasured}.")
    if gains:
        better = _named([result._replace(scores=result.scores[:1]) for result in gains], "better")
        sentences.append(f"Better{'' if has_gain else ', but in doubt'}: {better}.")
    if not sentences:
        has_baseline = any(result.before for result in results)
        sentences.append("No clear change from the baseline." if has_baseline else "The model was measured alone.")
    if requirements:
        sentences.insert(0, "The model fails." if unmet else "The model passes.")
    is_good = bool(requirements) or (has_gain and not unmeasured)
    return Decision("bad" if unmet or worse else "good" if is_good else "unclear", " ".join(sentences), unmet)


def missed_threshold(requirement: str, metrics: Line) -> list[str]:
    """A sentence, unless the threshold is met. A metric that is missing meets none."""
    threshold = threshold_of(requirement)
    assert threshold
    value = metrics.get(threshold.key)
    if value is None and threshold.key in metrics and _prompts_behind(threshold.key, metrics) > 1:
        value = metrics.get(re.sub("_low$|_high$", "", threshold.key))  # values that are all equal have no interval
    if value is None:
        hint = suggestion(threshold.key, metrics.keys() - {threshold.key})
        return [f"{requirement} is required, and there is no such value.{hint}"]
    return [] if threshold.compare(value, threshold.bound) else [f"{requirement} is required, and it is {value:.6g}."]


def _prompts_behind(key: str, metrics: Line) -> float:
    """The count that stands nearest to this metric."""
    groups = key.split("/")[:-1]
    counts = (metrics.get("/".join([*groups[:depth], "prompts"])) for depth in range(len(groups), -1, -1))
    return next((count for count in counts if count is not None), 0)


def _named(results: Sequence[SetResult], outcome: Outcome) -> str:
    """The scores with this outcome. Sets that stand together are named only if none of them has it by itself."""
    found = [(result, score) for result in results for score in result.scores if score.outcome == outcome]
    inner = {(result.name.rpartition("/")[0], score.stem) for result, score in found if result.name}
    texts = [
        f"{score.label}{result.where()}" + (f" ({number(score.change.size, '+')})" if score.change else "")
        for result, score in found
        if (result.name, score.stem) not in inner
    ]
    more = len(texts) - MOST_NAMED
    return ", ".join(texts[:MOST_NAMED]) + (f", and {counted(more, 'other')}" if more > 0 else "")
