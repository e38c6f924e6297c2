"""Adds constraints to tasks, and rewrites the model's own drafts so that they obey."""

from collections.abc import Iterator, Sequence
from itertools import islice
from random import Random
from typing import Any

import rlhf
from instruction_following.constraints import TRAINED, UNSEEN, Constraint, FewestWords, MostWords, RepeatedRequest
from instruction_following.text import STRAIGHT_QUOTES, lines_of, sentences_of, words_of
from instruction_following.wordings import WORDINGS

Task = str | list[dict[str, Any]]  # text, or a conversation that ends with the task
Row = dict[str, Any]

MOST_WORDS = 80  # of a demonstration, so that an answer like it ends within max_new_tokens
ATTEMPTS = 200  # for each demonstration, on average


def text_of(task: Task) -> str:
    return task if isinstance(task, str) else task[-1]["content"]


def _posed(
    task: Task, kinds: Sequence[type[Constraint]], rng: Random, new_wording: bool
) -> tuple[Row, list[Constraint]]:
    """The task with a constraint of each kind, after it or sometimes before."""
    text = text_of(task).strip()
    constraints = []
    for kind in sorted(kinds, key=lambda kind: kind is RepeatedRequest):
        arguments = [text] if kind is RepeatedRequest else kind.draw(rng)
        *usual, last = lines_of(WORDINGS[kind.__name__])
        wording = (last if new_wording else rng.choice(usual)).format(*arguments)
        # A phrase that is to be copied must be seen to end, so it never runs into the next sentence.
        gap = rng.choice([" ", " ", "\n", "\n\n"]) if text[-1] in ".?!" and wording[-1] == "." else "\n"
        is_first = kind is not RepeatedRequest and rng.random() < 0.2
        text = gap.join([wording, text] if is_first else [text, wording])
        constraints.append(kind(*arguments))
    row = {
        "prompt": text if isinstance(task, str) else [*task[:-1], task[-1] | {"content": text}],
        "bare_task": text_of(task),
        "constraints": [{"kind": type(each).__name__, "arguments": list(each.arguments)} for each in constraints],
    }
    return row, constraints


def held_out_rows(tasks: Sequence[Task], per_kind: int) -> list[Row]:
    """Each has one constraint. Half of a trained kind's have the wording that is never trained on."""
    rng = Random(2)
    rows = []
    for number in range(per_kind):
        for kind in TRAINED + UNSEEN:
            group = "unseen kind" if kind in UNSEEN else ("trained wording", "unseen wording")[number % 2]
            row, _ = _posed(rng.choice(tasks), [kind], rng, new_wording=group != "trained wording")
            rows.append(row | {"kind": kind.__name__, "novelty": group})
    return rows


def demonstrations(drafts: Sequence[Row], count: int) -> list[Row]:
    """Rows with one to three constraints, and a `completion` that obeys them all. So no two of them conflict."""
    rows = list(islice(_demonstrations(drafts, ATTEMPTS * count), count))
    if len(rows) < count:
        raise rlhf.UsageError(
            "Too few of the model's drafts have whole sentences to rewrite. Give tasks that call for a few sentences, "
            "or raise --draft.max_new_tokens."
        )
    return rows


def _demonstrations(drafts: Sequence[Row], attempts: int) -> Iterator[Row]:
    rng = Random(0)
    for _ in range(attempts // 10):
        kinds = rng.sample(TRAINED, rng.choice([1, 1, 2, 2, 3]))
        if sum(kind.lays_out for kind in kinds) > 1:
            continue
        # Several drafts are tried, or the kinds that ask much of one would be rare.
        for draft in rng.choices(drafts, k=10):
            row, constraints = _posed(draft["prompt"], kinds, rng, new_wording=False)
            if completion := _obeying(draft["after"].translate(STRAIGHT_QUOTES), constraints, rng):
                yield row | {"completion": completion}
                break


def _obeying(draft: str, constraints: list[Constraint], rng: Random) -> str | None:
    sentences = [sentence for sentence in dict.fromkeys(sentences_of(draft)) if sentence.rstrip("\"'")[-1] in ".!?"]
    lengths = [*rng.sample([2, 3], 2), 4, 1, len(sentences)]
    # So small a model cannot count its words. It can learn to be as brief, or as thorough, as possible.
    if any(isinstance(constraint, MostWords) for constraint in constraints):
        lengths.sort()
    elif any(isinstance(constraint, FewestWords) for constraint in constraints):
        lengths.sort(reverse=True)
    for length in lengths:
        # The draft's own marks would look like obedience to a constraint that was not given.
        answer = " ".join(sentences[:length]).replace("**", "").replace('"', "")
        for constraint in sorted(constraints, key=lambda constraint: TRAINED.index(type(constraint))):
            answer = answer and constraint.rewrite(answer, rng)
        if 8 <= len(words_of(answer)) <= MOST_WORDS and all(constraint.holds(answer) for constraint in constraints):
            return answer
    return None
