"""This writes the report of `rlhf evaluate`: the verdict, each set against the baseline, and what got worst."""

import heapq
from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

from rlhf.errors import counted
from rlhf.metrics.console import transcript
from rlhf.metrics.regressions import PART, Line, formatted, number
from rlhf.reports import html
from rlhf.reports.gate import Decision, Score, SetResult
from rlhf.reports.samples import prompt_text
from rlhf.storage.run_files import Record

MOST_PROMPTS = 10  # for each set
LONGEST_TEXT = 8000
OUTCOMES_IN_ORDER = ("worse", "not measured")  # sets with these come first
DETAILS = {
    "reward/win_rate": ("Win rate", "%"),
    "reward/win_rate_at_equal_length": ("Win rate at equal length", "%"),
    "reward/gain_at_equal_length": ("Gain at equal length", "+"),
    "kl/mean": ("KL, nats a sequence", ""),
    "length/mean": ("Length, tokens", ""),
    "text/truncated": ("Cut off", "%"),
    "reward/invalid": ("Invalid episodes", ""),
}


class Cell(NamedTuple):
    value: str
    interval: str = ""


class Answer(NamedTuple):
    label: str
    text: str


class Worsened(NamedTuple):
    loss: float
    prompt: str
    answers: list[Answer]


def page(
    model: str,
    baseline: str | None,
    decision: Decision,
    requirements: Sequence[str],
    results: Sequence[SetResult],
    rows: Sequence[Record],
    warnings: Sequence[str],
) -> bytes:
    """`rows` are the lines of results.jsonl."""
    ordered = sorted(results, key=lambda each: [all(s.outcome != o for s in each.scores) for o in OUTCOMES_IN_ORDER])
    by_set: dict[str, list[Record]] = {}
    for row in rows:
        by_set.setdefault(row.get("held_out", ""), []).append(row)
    return html.render(
        "evaluation.html",
        title=model,
        baseline=baseline,
        decision=decision,
        requirements=requirements,
        warnings=warnings,
        sets=[_section(result, by_set.get(result.name, []), len(results)) for result in ordered],
    )


def _section(result: SetResult, rows: Sequence[Record], sections: int) -> dict[str, Any]:
    before = result.before
    after = result.after
    ranked_by = next((score for score in result.scores if score.outcome == "worse"), next(iter(result.scores), None))
    worsened = list(filter(None, (_worsened(row, ranked_by) for row in rows))) if ranked_by and before else []
    details = {key: value for key, value in DETAILS.items() if after.get(key) or before.get(key)}
    return {
        "name": result.name or ("All sets" if sections > 1 else "Held-out prompts"),
        "prompts": counted(after.get("prompts") or 0, "prompt"),
        "scores": [
            (score, _cell(before, score.key), _cell(after, score.key), _change_cell(score)) for score in result.scores
        ],
        "details": [
            (label, _cell(before, key, form), _cell(after, key, form)) for key, (label, form) in details.items()
        ],
        "doubts": result.doubts,
        "ranked_by": ranked_by and ranked_by.label,
        "worsened": len(worsened),
        "worst": heapq.nlargest(MOST_PROMPTS, worsened, key=lambda each: each.loss),
    }


def _cell(line: Line, key: str, form: str = "") -> Cell:
    value, low, high = (line.get(key + end) for end in ("", "_low", "_high"))
    if value is None:
        return Cell("")
    interval = "" if low is None or high is None else f"{formatted(low, form)} to {formatted(high, form)}"
    return Cell(formatted(value, form), interval)


def _change_cell(score: Score) -> Cell:
    change = score.change
    if change is None:
        return Cell("")
    interval = f"{number(change.low, '+')} to {number(change.high, '+')}"
    return Cell(number(change.size, "+"), "on every prompt" if change.low == change.high else interval)


def _worsened(row: Record, score: Score) -> Worsened | None:
    """The baseline's best answer and the model's worst, if the prompt's mean score has fallen or was lost."""
    sign = -1 if score.is_penalty else 1

    def merit(episode: Record) -> float:
        value = _score_of(episode, score)
        return float("-inf") if value is None else sign * value

    then = [episode for episode in row.get("before", {}).get("episodes", ()) if _score_of(episode, score) is not None]
    now = [episode for episode in row.get("after", {}).get("episodes", ()) if episode["ending"] != "budget"]
    if not (then and now and (loss := fmean(map(merit, then)) - fmean(map(merit, now))) > 0):
        return None
    answers = [_answer("Baseline", max(then, key=merit), score), _answer("Model", min(now, key=merit), score)]
    return Worsened(loss, _shortened(prompt_text(row)), answers)


def _score_of(episode: Record, score: Score) -> float | None:
    if score.stem.startswith(PART):
        return episode["parts"].get(score.stem.removeprefix(PART))
    return episode["reward"] if score.stem == "reward" else episode["judges"].get(score.stem.removeprefix("judge/"))


def _answer(side: str, episode: Record, score: Score) -> Answer:
    value = _score_of(episode, score)
    notes = [side, f"no score: {episode['failure'] or 'it has failed'}" if value is None else f"score {number(value)}"]
    if episode["ending"] == "length":
        notes.append("cut off")
    return Answer(" · ".join(notes), _shortened(transcript(episode)))


def _shortened(text: str) -> str:
    return text if len(text) <= LONGEST_TEXT else f"{text[:LONGEST_TEXT]}… (results.jsonl has more)"
