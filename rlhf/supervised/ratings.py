"""What a row of preferences says, whatever model reads it: which answer won, by what margin, and how long each is."""

from collections.abc import Iterable
from typing import NamedTuple

from rlhf.chat.messages import as_messages, as_plain_text
from rlhf.data.labels import Labels
from rlhf.episode import Prompt
from rlhf.errors import UsageError


class Rating(NamedTuple):
    lengths: tuple[int, ...]  # in characters: of the chosen and the rejected answer, or of the one with a thumb
    target: float  # the chance that the first wins, or that the thumb is up: 1, 0, or a half for a tie
    margin: float = 0.0

    @property
    def is_thumb(self) -> bool:
        return len(self.lengths) == 1

    @property
    def is_tie(self) -> bool:
        return self.target == 0.5

    @property
    def length_gap(self) -> int | None:
        return None if self.is_thumb else self.lengths[0] - self.lengths[1]


def rating_of(row: Prompt, labels: Labels) -> Rating:
    columns = row.columns
    answers = map(as_messages, labels.answers_in(columns))
    lengths = tuple(sum(len(as_plain_text(message)) for message in answer) for answer in answers)
    if len(lengths) == 1:
        return Rating(lengths, float(columns[labels.label]))
    return Rating(lengths, 0.5) if columns["tie"] else Rating(lengths, 1.0, columns["margin"])


def refuse_one_sided(ratings: Iterable[Rating]) -> None:
    """Refuse to train on rows that set no answer above another."""
    kinds = {(rating.is_thumb, rating.target) for rating in ratings}
    if kinds == {(False, 0.5)}:
        raise UsageError("Every pair to train on is a tie. Add some that have a winner.")
    for target, name in enumerate(("down", "up")):
        if kinds == {(True, target)}:
            raise UsageError(f"Every thumb to train on is {name}. Add some of the other kind.")
