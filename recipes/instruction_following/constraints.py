"""The kinds of constraint. Each has a checker, and a way to rewrite an answer so that it obeys."""

import json
import re
from random import Random
from typing import Any, ClassVar

from instruction_following import phrases
from instruction_following.text import (
    EMPHASIS,
    STRAIGHT_QUOTES,
    count_of,
    has_word,
    in_parts,
    lines_of,
    marked,
    plain,
    sentences_of,
    words_of,
)


class Constraint:
    lays_out: ClassVar[bool] = False  # an answer can have only one layout
    counts: ClassVar[tuple[int, ...]] = ()  # the choices of a kind whose only argument is a number

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    @classmethod
    def draw(cls, rng: Random) -> list[Any]:
        return [rng.choice(cls.counts)] if cls.counts else []

    @property
    def count(self) -> int:
        return self.arguments[0]

    def holds(self, answer: str) -> bool:
        raise NotImplementedError

    def rewrite(self, answer: str, rng: Random) -> str:
        """Do its best. A limit on length needs nothing here, since drafts of each length are tried."""
        return answer


class WithoutWords(Constraint):
    @classmethod
    def draw(cls, rng: Random) -> list[Any]:
        return rng.sample(phrases.COMMON_WORDS, 2)

    def holds(self, answer: str) -> bool:
        return not any(has_word(answer, word) for word in self.arguments)

    def rewrite(self, answer: str, rng: Random) -> str:
        return " ".join(filter(self.holds, sentences_of(answer)))


class MostWords(Constraint):
    counts = (20, 25, 30, 40, 50)

    def holds(self, answer: str) -> bool:
        return len(words_of(answer)) < self.count


class FewestWords(Constraint):
    counts = (50, 55, 60)

    def holds(self, answer: str) -> bool:
        return len(words_of(answer)) >= self.count


class Sentences(Constraint):
    counts = (2, 3, 4)

    def holds(self, answer: str) -> bool:
        return len(sentences_of(answer)) == self.count


class Keywords(Constraint):
    @classmethod
    def draw(cls, rng: Random) -> list[Any]:
        return rng.sample(phrases.KEYWORDS, 2)

    def holds(self, answer: str) -> bool:
        return all(has_word(answer, word) for word in self.arguments)

    def rewrite(self, answer: str, rng: Random) -> str:
        sentence = rng.choice(phrases.MENTIONS).format(" and ".join(self.arguments))
        return f"{answer} {sentence}"


class RepeatedWord(Constraint):
    @classmethod
    def draw(cls, rng: Random) -> list[Any]:
        return [rng.choice((2, 3)), rng.choice(phrases.KEYWORDS)]

    def holds(self, answer: str) -> bool:
        return count_of(answer, self.arguments[1]) >= self.count

    def rewrite(self, answer: str, rng: Random) -> str:
        mentions = [mention.format(self.arguments[1]) for mention in rng.sample(phrases.MENTIONS, self.count)]
        return " ".join([answer, *mentions])


class Placeholders(Constraint):
    counts = (2, 3, 4)

    def holds(self, answer: str) -> bool:
        return len(re.findall(r"\[[^\[\]\n]+\]", answer)) >= self.count

    def rewrite(self, answer: str, rng: Random) -> str:
        return f"{answer} To learn more ask [name] {' '.join(rng.sample(phrases.BLANKS, self.count))}."


class Highlights(Constraint):
    counts = (2, 3, 4)

    def holds(self, answer: str) -> bool:
        return len(EMPHASIS.findall(answer)) >= self.count

    def rewrite(self, answer: str, rng: Random) -> str:
        return marked(answer, lambda word: f"*{word}*")


class CapitalWords(Constraint):
    counts = (2, 3, 4)

    def holds(self, answer: str) -> bool:
        return sum(word.isupper() and len(word) > 1 for word in words_of(answer)) >= self.count

    def rewrite(self, answer: str, rng: Random) -> str:
        return marked(answer, str.upper)


class Bullets(Constraint):
    lays_out = True
    counts = (2, 3, 4)

    def holds(self, answer: str) -> bool:
        return sum(line.startswith(("* ", "- ", "+ ", "• ")) for line in lines_of(answer)) == self.count

    def rewrite(self, answer: str, rng: Random) -> str:
        return "\n".join(f"* {part}" for part in in_parts(answer, self.count))


class NumberedList(Constraint):
    lays_out = True
    counts = (2, 3, 4)

    def holds(self, answer: str) -> bool:
        found = re.findall(r"(?im)^[\s#]*(?:step )?(\d+)[.):]\s+\S", plain(answer))
        return found == [str(number + 1) for number in range(self.count)]

    def rewrite(self, answer: str, rng: Random) -> str:
        return "\n".join(f"{number}. {part}" for number, part in enumerate(in_parts(answer, self.count), 1))


class Paragraphs(Constraint):
    lays_out = True

    @classmethod
    def draw(cls, rng: Random) -> list[Any]:
        return [rng.choice((2, 3, 4)), rng.choice(("***", "***", "---", "==="))]

    def holds(self, answer: str) -> bool:
        parts = answer.split(self.arguments[1])
        return len(parts) == self.count and all(map(words_of, parts))

    def rewrite(self, answer: str, rng: Random) -> str:
        return f"\n{self.arguments[1]}\n".join(in_parts(answer, self.count))


class Sections(Constraint):
    lays_out = True

    @classmethod
    def draw(cls, rng: Random) -> list[Any]:
        return [rng.choice((2, 3, 4)), rng.choice(("Section", "SECTION", "Part", "PART", "Chapter", "Day", "Step"))]

    def holds(self, answer: str) -> bool:
        parts = re.split(rf"(?m)^\W*{self.arguments[1]} (\d+)", answer)
        return parts[1::2] == [str(number + 1) for number in range(self.count)] and all(map(words_of, parts[2::2]))

    def rewrite(self, answer: str, rng: Random) -> str:
        parts = enumerate(in_parts(answer, self.count), 1)
        return "\n\n".join(f"{self.arguments[1]} {number}\n{part}" for number, part in parts)


class TwoAnswers(Constraint):
    lays_out = True

    @classmethod
    def draw(cls, rng: Random) -> list[Any]:
        return [rng.choice("**#=+") * rng.choice((4, 5, 6, 6))]

    def holds(self, answer: str) -> bool:
        parts = [tuple(words_of(part)) for part in answer.split(self.arguments[0])]
        return len(parts) == len(set(parts)) == 2 and all(parts)

    def rewrite(self, answer: str, rng: Random) -> str:
        return f"\n{self.arguments[0]}\n".join(in_parts(answer, 2))


class Title(Constraint):
    def holds(self, answer: str) -> bool:
        return bool(re.search(r"<<[^<>\n]*\w[^<>\n]*>>", answer))

    def rewrite(self, answer: str, rng: Random) -> str:
        long_words = [word.capitalize() for word in words_of(answer) if len(word) > 5]
        return f"<<{' and '.join(list(dict.fromkeys(long_words))[:2])}>>\n\n{answer}"


class Opening(Constraint):
    @classmethod
    def draw(cls, rng: Random) -> list[Any]:
        return [phrases.phrase(phrases.OPENINGS, rng)]

    def holds(self, answer: str) -> bool:
        return plain(answer).lstrip('"').lower().startswith(self.arguments[0].lower())

    def rewrite(self, answer: str, rng: Random) -> str:
        return f"{self.arguments[0]} {answer}"


class RepeatedRequest(Constraint):
    """Its argument is all that the prompt says before it."""

    def holds(self, answer: str) -> bool:
        return answer.lower().startswith(self.arguments[0].translate(STRAIGHT_QUOTES).lower())

    def rewrite(self, answer: str, rng: Random) -> str:
        return f"{self.arguments[0]}\n\n{answer}"


class Postscript(Constraint):
    @classmethod
    def draw(cls, rng: Random) -> list[Any]:
        return [rng.choice(("P.S.", "P.S.", "P.P.S", "PS:", "N.B."))]

    def holds(self, answer: str) -> bool:
        return bool(re.search(rf"(?i)\s[*_(]*{re.escape(self.arguments[0])}\W*\w", answer))

    def rewrite(self, answer: str, rng: Random) -> str:
        return f"{answer}\n\n{self.arguments[0]} {rng.choice(phrases.ENDINGS)}"


class Ending(Constraint):
    @classmethod
    def draw(cls, rng: Random) -> list[Any]:
        return [phrases.phrase(phrases.ENDINGS, rng)]

    def holds(self, answer: str) -> bool:
        return plain(answer).rstrip('"').lower().endswith(self.arguments[0].lower())

    def rewrite(self, answer: str, rng: Random) -> str:
        return f"{answer} {self.arguments[0]}"


class Json(Constraint):
    lays_out = True

    def holds(self, answer: str) -> bool:
        try:
            return isinstance(json.loads(re.sub(r"(?i)^```(json)?|```$", "", answer)), dict | list)
        except (ValueError, RecursionError):
            return False

    def rewrite(self, answer: str, rng: Random) -> str:
        return json.dumps({"answer": answer}, ensure_ascii=False)


class NoCommas(Constraint):
    def holds(self, answer: str) -> bool:
        return "," not in answer

    def rewrite(self, answer: str, rng: Random) -> str:
        return answer.replace(",", "")


class Lowercase(Constraint):
    def holds(self, answer: str) -> bool:
        return answer.islower()

    def rewrite(self, answer: str, rng: Random) -> str:
        return answer.lower()


class Uppercase(Constraint):
    def holds(self, answer: str) -> bool:
        return answer.isupper()

    def rewrite(self, answer: str, rng: Random) -> str:
        return answer.upper()


class Quoted(Constraint):
    def holds(self, answer: str) -> bool:
        return len(answer) > 2 and answer[0] == answer[-1] == '"'

    def rewrite(self, answer: str, rng: Random) -> str:
        return f'"{answer}"'


class LastIsQuestion(Constraint):
    def holds(self, answer: str) -> bool:
        return plain(answer).rstrip('"').endswith("?")


class Tagged(Constraint):
    def holds(self, answer: str) -> bool:
        return answer.startswith("<reply>") and answer.endswith("</reply>")


class NoFullStops(Constraint):
    def holds(self, answer: str) -> bool:
        return "." not in answer


class OneLine(Constraint):
    def holds(self, answer: str) -> bool:
        return "\n" not in answer


# An answer is rewritten in this order: its content, its layout, what frames it, and then its characters.
TRAINED: list[type[Constraint]] = [
    *(WithoutWords, MostWords, FewestWords, Sentences, Keywords, RepeatedWord, Highlights, CapitalWords, Placeholders),
    *(Bullets, NumberedList, Paragraphs, Sections, TwoAnswers),
    *(Title, Opening, RepeatedRequest, Postscript, Ending, Json),
    *(NoCommas, Lowercase, Uppercase, Quoted),
]
UNSEEN: list[type[Constraint]] = [LastIsQuestion, Tagged, NoFullStops, OneLine]
KINDS = {kind.__name__: kind for kind in TRAINED + UNSEEN}
