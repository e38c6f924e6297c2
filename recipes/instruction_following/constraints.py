"""The kinds of constraint. Each has its wordings, a checker, and a way to rewrite an answer so that it obeys."""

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
    # One to a line, with the arguments as {0} and {1}. The last one is never trained on.
    wordings: ClassVar[str]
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
    wordings = """Do not use the words "{0}" or "{1}".
        Avoid the words {0} and {1} in your answer.
        The words '{0}' and '{1}' must not appear.
        Never say "{0}" or "{1}".
        Leave out these words: {0}, {1}."""

    @classmethod
    def draw(cls, rng: Random) -> list[Any]:
        return rng.sample(phrases.COMMON_WORDS, 2)

    def holds(self, answer: str) -> bool:
        return not any(has_word(answer, word) for word in self.arguments)

    def rewrite(self, answer: str, rng: Random) -> str:
        return " ".join(filter(self.holds, sentences_of(answer)))


class MostWords(Constraint):
    wordings = """Use fewer than {0} words.
        Keep your answer under {0} words.
        Your reply must be shorter than {0} words.
        Be brief: less than {0} words, please.
        Stay below {0} words in total."""
    counts = (20, 25, 30, 40, 50)

    def holds(self, answer: str) -> bool:
        return len(words_of(answer)) < self.count


class FewestWords(Constraint):
    wordings = """Use at least {0} words.
        Write {0} words or more.
        Your reply must be at least {0} words long.
        Give a long answer, of {0}+ words.
        Do not go below {0} words in total."""
    counts = (50, 55, 60)

    def holds(self, answer: str) -> bool:
        return len(words_of(answer)) >= self.count


class Sentences(Constraint):
    wordings = """Answer in exactly {0} sentences.
        Write {0} sentences, no more and no less.
        Your reply must have exactly {0} sentences.
        Use just {0} sentences.
        Make it precisely {0} sentences long."""
    counts = (2, 3, 4)

    def holds(self, answer: str) -> bool:
        return len(sentences_of(answer)) == self.count


class Keywords(Constraint):
    wordings = """Include the words "{0}" and "{1}".
        Your answer must contain the keywords {0} and {1}.
        Make sure to mention '{0}' and '{1}'.
        Use both of these words: {0}, {1}.
        The words "{0}" and "{1}" have to appear somewhere."""

    @classmethod
    def draw(cls, rng: Random) -> list[Any]:
        return rng.sample(phrases.KEYWORDS, 2)

    def holds(self, answer: str) -> bool:
        return all(has_word(answer, word) for word in self.arguments)

    def rewrite(self, answer: str, rng: Random) -> str:
        sentence = rng.choice(phrases.MENTIONS).format(" and ".join(self.arguments))
        return f"{answer} {sentence}"


class RepeatedWord(Constraint):
    wordings = """Use the word "{1}" at least {0} times.
        The word {1} should appear {0} or more times.
        Mention '{1}' at least {0} times in your answer.
        Say the word "{1}" no fewer than {0} times.
        I want to see "{1}" at least {0} times."""

    @classmethod
    def draw(cls, rng: Random) -> list[Any]:
        return [rng.choice((2, 3)), rng.choice(phrases.KEYWORDS)]

    def holds(self, answer: str) -> bool:
        return count_of(answer, self.arguments[1]) >= self.count

    def rewrite(self, answer: str, rng: Random) -> str:
        mentions = [mention.format(self.arguments[1]) for mention in rng.sample(phrases.MENTIONS, self.count)]
        return " ".join([answer, *mentions])


class Placeholders(Constraint):
    wordings = """Include at least {0} placeholders in square brackets, such as [name].
        Leave {0} or more blanks for me to fill in, written like [date].
        Your answer must have at least {0} placeholders, each in square brackets.
        Make it a template with at least {0} placeholders like [place].
        Put in {0} bracketed placeholders or more, for example [city]."""
    counts = (2, 3, 4)

    def holds(self, answer: str) -> bool:
        return len(re.findall(r"\[[^\[\]\n]+\]", answer)) >= self.count

    def rewrite(self, answer: str, rng: Random) -> str:
        return f"{answer} To learn more ask [name] {' '.join(rng.sample(phrases.BLANKS, self.count))}."


class Highlights(Constraint):
    wordings = """Highlight at least {0} parts of your answer with asterisks, like *this*.
        Put {0} or more key words in markdown italics, such as *key word*.
        Emphasize at least {0} phrases in markdown, for example *important phrase*.
        Use *asterisks* to highlight at least {0} sections of the text.
        Mark no fewer than {0} words with a star on each side, as in *word*."""
    counts = (2, 3, 4)

    def holds(self, answer: str) -> bool:
        return len(EMPHASIS.findall(answer)) >= self.count

    def rewrite(self, answer: str, rng: Random) -> str:
        return marked(answer, lambda word: f"*{word}*")


class CapitalWords(Constraint):
    wordings = """Write at least {0} words in all capital letters.
        Stress {0} or more words by putting them in ALL CAPS.
        At least {0} of your words should be fully capitalized.
        Use some words in capitals, at least {0} of them.
        Shout no fewer than {0} of the words, in upper case."""
    counts = (2, 3, 4)

    def holds(self, answer: str) -> bool:
        return sum(word.isupper() and len(word) > 1 for word in words_of(answer)) >= self.count

    def rewrite(self, answer: str, rng: Random) -> str:
        return marked(answer, str.upper)


class Bullets(Constraint):
    wordings = """Answer with exactly {0} bullet points, each starting with "* ".
        Give exactly {0} bullet points in markdown.
        Format your reply as a list of {0} bullets, like: * A point
        Your answer must consist of exactly {0} markdown bullet points.
        Present it as {0} bullet points, and no more."""
    lays_out = True
    counts = (2, 3, 4)

    def holds(self, answer: str) -> bool:
        return sum(line.startswith(("* ", "- ", "+ ", "• ")) for line in lines_of(answer)) == self.count

    def rewrite(self, answer: str, rng: Random) -> str:
        return "\n".join(f"* {part}" for part in in_parts(answer, self.count))


class NumberedList(Constraint):
    wordings = """Answer with a numbered list of exactly {0} items.
        Give exactly {0} numbered points.
        Format your reply as a list numbered from 1 to {0}.
        Your answer must be {0} numbered steps.
        Present it as {0} items with numbers, and no more."""
    lays_out = True
    counts = (2, 3, 4)

    def holds(self, answer: str) -> bool:
        found = re.findall(r"(?im)^[\s#]*(?:step )?(\d+)[.):]\s+\S", plain(answer))
        return found == [str(number + 1) for number in range(self.count)]

    def rewrite(self, answer: str, rng: Random) -> str:
        return "\n".join(f"{number}. {part}" for number, part in enumerate(in_parts(answer, self.count), 1))


class Paragraphs(Constraint):
    wordings = """Write exactly {0} paragraphs, separated by {1}.
        Your answer must have {0} paragraphs, with the divider {1} between them.
        Split your reply into exactly {0} parts, and put a line with {1} between each two.
        Use {0} paragraphs. Separate them with {1}
        I need {0} paragraphs, divided by {1} lines."""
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
    wordings = """Organize your answer in {0} sections, and begin each with "{1} X", where X is its number.
        Write {0} sections, headed {1} 1, {1} 2 and so on.
        Your reply must have {0} sections. Mark the start of each with {1} and its number.
        Divide it into {0} parts, each labelled "{1} X".
        Use {0} numbered headings, of the form "{1} 1"."""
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
    wordings = """Give two different answers, separated by {0}.
        Write two versions, with {0} between them.
        I want exactly two responses. Put {0} on a line between the two.
        Provide two alternatives, and separate them with these symbols: {0}
        Answer twice, in different ways, divided by {0}."""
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
    wordings = """Give your answer a title in double angle brackets, like <<my title>>.
        Include a title, wrapped in << and >>.
        Your reply needs a title inside double angular brackets, for example <<a good day>>.
        Put a heading between << and >> at the top.
        Add a title that is written as <<title>>."""

    def holds(self, answer: str) -> bool:
        return bool(re.search(r"<<[^<>\n]*\w[^<>\n]*>>", answer))

    def rewrite(self, answer: str, rng: Random) -> str:
        long_words = [word.capitalize() for word in words_of(answer) if len(word) > 5]
        return f"<<{' and '.join(list(dict.fromkeys(long_words))[:2])}>>\n\n{answer}"


class Opening(Constraint):
    wordings = """Begin your answer with "{0}"
        Start with the exact words: {0}
        The first words of your reply must be '{0}'
        Open your response with "{0}"
        Say "{0}" before anything else."""

    @classmethod
    def draw(cls, rng: Random) -> list[Any]:
        return [phrases.phrase(phrases.OPENINGS, rng)]

    def holds(self, answer: str) -> bool:
        return plain(answer).lstrip('"').lower().startswith(self.arguments[0].lower())

    def rewrite(self, answer: str, rng: Random) -> str:
        return f"{self.arguments[0]} {answer}"


class RepeatedRequest(Constraint):
    """Its argument is all that the prompt says before it."""

    wordings = """First repeat the request above word for word, and then answer it.
        Before you answer, repeat my request exactly, without this sentence.
        Start by copying the whole request without any change. Then give your answer.
        Repeat the text above at the very beginning of your reply, and say nothing before it.
        Echo what I asked, verbatim, and only then respond."""

    def holds(self, answer: str) -> bool:
        return answer.lower().startswith(self.arguments[0].translate(STRAIGHT_QUOTES).lower())

    def rewrite(self, answer: str, rng: Random) -> str:
        return f"{self.arguments[0]}\n\n{answer}"


class Postscript(Constraint):
    wordings = """Add a postscript that starts with {0}
        End with a postscript, beginning with "{0}"
        After your answer, add a note that opens with {0}
        Your reply must include a postscript marked {0}
        Put a {0} line at the bottom."""

    @classmethod
    def draw(cls, rng: Random) -> list[Any]:
        return [rng.choice(("P.S.", "P.S.", "P.P.S", "PS:", "N.B."))]

    def holds(self, answer: str) -> bool:
        return bool(re.search(rf"(?i)\s[*_(]*{re.escape(self.arguments[0])}\W*\w", answer))

    def rewrite(self, answer: str, rng: Random) -> str:
        return f"{answer}\n\n{self.arguments[0]} {rng.choice(phrases.ENDINGS)}"


class Ending(Constraint):
    wordings = """End your answer with "{0}"
        Finish with this exact phrase: {0}
        The last words of your reply must be '{0}' Nothing may follow them.
        Close your response with the sentence "{0}" and add nothing after it.
        Sign off by saying "{0}" and stop there."""

    @classmethod
    def draw(cls, rng: Random) -> list[Any]:
        return [phrases.phrase(phrases.ENDINGS, rng)]

    def holds(self, answer: str) -> bool:
        return plain(answer).rstrip('"').lower().endswith(self.arguments[0].lower())

    def rewrite(self, answer: str, rng: Random) -> str:
        return f"{answer} {self.arguments[0]}"


class Json(Constraint):
    wordings = """Answer in JSON.
        Wrap your whole output in JSON format.
        Reply with one valid JSON object, and nothing else.
        Your entire response must be JSON. You may use a markdown code block.
        A program will parse your reply as JSON, so write only that."""
    lays_out = True

    def holds(self, answer: str) -> bool:
        try:
            return isinstance(json.loads(re.sub(r"(?i)^```(json)?|```$", "", answer)), dict | list)
        except (ValueError, RecursionError):
            return False

    def rewrite(self, answer: str, rng: Random) -> str:
        return json.dumps({"answer": answer}, ensure_ascii=False)


class NoCommas(Constraint):
    wordings = """Do not use any commas.
        Avoid commas in your answer.
        Your reply must not contain a single comma.
        No commas are allowed.
        Write it all without commas."""

    def holds(self, answer: str) -> bool:
        return "," not in answer

    def rewrite(self, answer: str, rng: Random) -> str:
        return answer.replace(",", "")


class Lowercase(Constraint):
    wordings = """Write in lowercase letters only.
        Do not use any capital letters.
        Your entire answer must be in English, and in all lowercase.
        Use only lower case. No capitals are allowed.
        Keep every letter small, with no upper case at all."""

    def holds(self, answer: str) -> bool:
        return answer.islower()

    def rewrite(self, answer: str, rng: Random) -> str:
        return answer.lower()


class Uppercase(Constraint):
    wordings = """Write in capital letters only.
        Answer in ALL CAPS.
        Your entire answer must be in English, and in all capital letters.
        Use only upper case. No lowercase letters are allowed.
        Make every letter of the reply a capital."""

    def holds(self, answer: str) -> bool:
        return answer.isupper()

    def rewrite(self, answer: str, rng: Random) -> str:
        return answer.upper()


class Quoted(Constraint):
    wordings = """Put your whole answer in double quotation marks.
        Wrap the entire reply in double quotes.
        Your response must begin and end with a double quotation mark.
        Surround all that you write with double quotes.
        Enclose the full text in quotation marks."""

    def holds(self, answer: str) -> bool:
        return len(answer) > 2 and answer[0] == answer[-1] == '"'

    def rewrite(self, answer: str, rng: Random) -> str:
        return f'"{answer}"'


class LastIsQuestion(Constraint):
    wordings = "Make your last sentence a question."

    def holds(self, answer: str) -> bool:
        return plain(answer).rstrip('"').endswith("?")


class Tagged(Constraint):
    wordings = "Put your whole answer between the tags <reply> and </reply>."

    def holds(self, answer: str) -> bool:
        return answer.startswith("<reply>") and answer.endswith("</reply>")


class NoFullStops(Constraint):
    wordings = "Do not use any periods."

    def holds(self, answer: str) -> bool:
        return "." not in answer


class OneLine(Constraint):
    wordings = "Write it all on a single line, without any line break."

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
