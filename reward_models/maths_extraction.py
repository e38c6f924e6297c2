"""Finds the final answer in a text: the last one that is marked as such, or else the last result."""

import re
from typing import NamedTuple

MOST_ANSWERS = 50  # a longer list of values is no answer, and is not followed to its end

_DIGITS = r"(?:\d{1,3}(?:(?:,|,\\!|\{,\}|\\,|[ \u00a0\u202f])\d{3}(?!\d))++|\d++)(?:\.\d++)?|\.\d++"
_NUMBER = (
    rf"(?:\\?[$€£¥₹])?(?:{_DIGITS})(?:[eE][-+]?\d++)?(?: ?(?:\\?%|percent\b)| (?:hundred|thousand|(?:m|b|tr)illion)\b)?"
)
_ARGUMENT = r"\{(?:[^{}]|\{[^{}]{0,99}\}){0,99}\}"
_TERM = rf"(?:\d{{0,9}}(?:\\[dt]?frac{_ARGUMENT}{_ARGUMENT}|\\sqrt{_ARGUMENT}|\\pi\b|π|√\d++)|\d++ \d++/\d++|{_NUMBER})"
_OPERATOR = r" ?(?:[-+*/×^:]|\\times|\\cdot) ?"
VALUE = re.compile(
    r"(?P<formula>\$\$[^$]{1,999}+\$\$|\\\[(?:(?!\\[\[\]]).){1,999}+\\\]|\\\((?:(?!\\[()]).){1,999}+\\\))"
    r"|(?P<dollars>(?<!\\)\$(?:\\\$|[^$\n]){1,999}+\$(?!\.?\d))"
    rf"|(?<![A-Za-z\d_])(?:\$?[-−])?{_TERM}(?:\^\{{-?\d++\}}|[²³½¼¾]|{_OPERATOR}-?{_TERM})*+",
    re.DOTALL,
)
BOX_OR_BRACE = re.compile(r"(?P<box>\\(?:boxed|fbox|framebox) ?\{)|\\.|[{}]")
# GSM8K's mark, unless it begins a Markdown heading, and the phrases that announce an answer.
ANNOUNCEMENT = re.compile(
    r"(?<!#)####(?!#)(?! ?\**(?:\d+[.):]\** [A-Za-z*]|[A-Za-z]{2,}[^\n]{0,200}\n\s*\S))"
    r"|(?:\b(?:the|my|our|final|correct) |^[#* ]{0,9})answer(?: to [^.\n:]{1,60}?)?"
    r"\*{0,2}(?: (?:is|would be|should be|must be)\b| ?[:=]| ?$)"
    r"|\b(?:correct|right) (?:option|choice) is\b"
    r"|\banswer\*{0,2}(?::| is\b)(?<!this answer is)(?<!that answer is)|答案[是为：:]",
    re.IGNORECASE | re.MULTILINE,
)
_DOUBT = r"or(?! rather| not)|maybe|perhaps|possibly|alternatively|(?:could|might|may) (?:also )?be"
_FILLER = rf"{_DOUBT}|and|it|is|also|even|else"
JOINS = re.compile(rf"(?:[ ,;/&(]|\b(?:{_FILLER})\b|\b[a-z](?:_\w)? ?=)*+", re.IGNORECASE)
OFFERS_ANOTHER = re.compile(rf"\b(?:{_DOUBT})\b[^.!?\n]*$", re.IGNORECASE)
CORRECTS = re.compile(r"\b(?:no|not|wait|actually|wrong|mistake|rather)\b", re.IGNORECASE)
CHECKS = re.compile(r"\b(?:check|verify|confirm|test)(?:ing)? (?:\w+ )?$", re.IGNORECASE)
SENTENCE_END = re.compile(r"[.!?](?:\s|$)|[\n。]")


class Value(NamedTuple):
    """A number, a formula or a marked answer, and its span in the text."""

    start: int
    end: int
    text: str
    is_marked: bool = False  # by a box or by tags


def has_marked_answer(text: str) -> bool:
    return any(mark in text for mark in ("\\boxed", "\\fbox", "####", "<answer>")) or bool(ANNOUNCEMENT.search(text))


def is_worked_solution(text: str) -> bool:
    """Whether it is more than a bare answer, which may have a few words: '18 square feet', 'no real solutions'."""
    is_sentence = re.match(r"[A-Z][a-z]+,? .*\d", text, re.DOTALL) and len(_words(text)) > 1
    return has_marked_answer(text) or bool(is_sentence) or len(_words(text)) > 5


def final_answers(text: str, in_words: bool) -> list[str]:
    """The final answer, with any others that are offered beside it. `in_words` lets it be a word, such as 'even'."""
    text = re.sub(r"<<[^<>\n]*>>", "", text)  # GSM8K's notes for a calculator
    text = re.sub(r"\\boxed ([^\s${]+)", r"\\boxed{\1}", text)
    tags = re.finditer(r"<answer>((?:(?!</?answer>).)*+)</answer>", text, re.DOTALL)
    if tagged := [Value(*tag.span(), tag[1], is_marked=True) for tag in tags]:
        contents = _with_alternatives(text, tagged, len(tagged) - 1)
        return [answer for content in contents for answer in final_answers(content, in_words) or [""]]
    boxes = _boxes(text)
    if boxes is None:
        return []
    values = _values(text, boxes)
    for mark in reversed(list(ANNOUNCEMENT.finditer(text, boxes[-1].end if boxes else 0))[-MOST_ANSWERS:]):
        if boxes and not _replaces_a_box(text, mark):
            continue
        announced = _announced_answer(text, mark.end(), values, in_words and not boxes)
        if announced is not None:
            return announced
    if boxes:
        return _with_alternatives(text, values, values.index(boxes[-1]))
    return _last_result(text, values, in_words)


def _boxes(text: str) -> list[Value] | None:
    """The non-empty boxes, in the order in which they close. None if the text is truncated inside one."""
    boxes: list[Value] = []
    opened: list[re.Match[str]] = []
    for token in BOX_OR_BRACE.finditer(text):
        if token[0].endswith("{") and token[0] != r"\{":
            opened.append(token)
        elif token[0] == "}" and opened:
            opening = opened.pop()
            holds_a_box = boxes and boxes[-1].start > opening.start()
            if opening["box"] and not holds_a_box:
                content = text[opening.end() : token.start()].strip()
                if content:
                    boxes.append(Value(opening.start(), token.end(), content, is_marked=True))
    is_truncated = any(token["box"] and not (boxes and boxes[-1].start > token.start()) for token in opened)
    return None if is_truncated else boxes


def _values(text: str, boxes: list[Value]) -> list[Value]:
    """The boxes, and the formulas and numbers between them."""
    values = []
    position = 0
    for box in [*boxes, None]:
        while match := VALUE.search(text, position, box.start if box else len(text)):
            if match["dollars"] and _words(match[0]):  # two amounts of money, with a sentence between them
                position = match.start() + 1
                continue
            position = match.end()
            if re.search(r"\d|\\[a-z]{2}|[-+=π]", match[0]):  # a lone variable is no result
                values.append(Value(*match.span(), match[0]))
        if box:
            values.append(box)
            position = box.end
    return values


def _words(text: str) -> list[str]:
    """The words of prose. Two letters are usually a product, such as ab."""
    outside_commands = re.sub(r"\\(?:text\w*|mbox|mathrm|operatorname|begin|end) ?\{[^{}]*\}|\\[A-Za-z]+", " ", text)
    words = re.findall(r"[A-Za-z]{3,}|\b(?:or|is|of|to|in|so|So|if|It|no|No)\b|[\u3400-\u9fff]+", outside_commands)
    return [word for word in words if word not in ("sqrt", "sin", "cos", "tan", "log", "exp")]


def _replaces_a_box(text: str, mark: re.Match[str]) -> bool:
    """Whether an announcement after the last box overrides that box.

    It does only if its sentence has nothing but values, since a check of the answer or a remark on it has numbers too.
    """
    if CHECKS.search(text, max(mark.start() - 20, 0), mark.start()):
        return False
    rest = text[mark.end() :].lstrip(" \t\r\n:*")
    first = VALUE.match(rest)
    stop = SENTENCE_END.search(rest, first.end() if first else 0)
    sentence = rest[: stop.start()] if stop else rest
    is_a_sum = re.search(r"\d[^=a-z]{0,20}=", sentence)
    return not is_a_sum and bool(JOINS.fullmatch(re.sub(r"[\s$*)]", " ", VALUE.sub(" ", sentence))))


def _announced_answer(text: str, start: int, values: list[Value], in_words: bool) -> list[str] | None:
    """The answer in the sentence that goes on from `start`. None if it has none, as in 'the answer is right'."""
    start = len(text) - len(text[start:].lstrip(" \t\r\n:*"))
    inside = [value for value in values if value.end > start]
    is_formula = inside and inside[0].start == start and inside[0].text.startswith(("$$", "\\["))
    stop = SENTENCE_END.search(text, inside[0].end if is_formula else start)
    end = stop.start() if stop else len(text)
    sentence = text[start:end].strip()
    inside = [value for value in inside if value.start < end]
    if in_words and (letter := _choice(text[start:].partition("\n")[0])):
        earlier = re.finditer(r"(?i:answer)(?: is|:) \(?([A-J])\b", text[max(start - 40, 0) : start])
        is_corrected = CORRECTS.search(text, max(start - 40, 0), start)
        return [letter] if is_corrected else [*(each[1] for each in earlier), letter]
    if re.search(r"\w", sentence) and not _words(sentence) and not (inside and _is_number(sentence, inside[0])):
        return [sentence]
    if not inside:
        return [sentence] if in_words and sentence else None
    if re.search(r"\b(?:not|never|than|between)\b", text[start : inside[0].start]):
        return []
    # In 'the answer is 2 boxes * 7 = 14', the first number only begins a sum.
    is_a_sum = len(inside) > 1 and re.fullmatch(r"[A-Za-z ]*[-+*/×=][ \\$]*| x ", text[inside[0].end : inside[1].start])
    results = [value for value in inside if is_a_sum and _follows_equals(text, value)]
    return _with_alternatives(text, values, values.index(results[-1] if results else inside[0]))


def _is_number(sentence: str, first: Value) -> bool:
    return sentence.strip("* ") == first.text


def _choice(line: str) -> str | None:
    """The letter that begins 'B) Paris' or 'option (B), since…', unless the line names a second."""
    match = re.match(r"(?:[Oo]ption |[Cc]hoice )?[$(*]*([A-J])(?:[$)*.,:]|$| (?=because|since|\())", line)
    others = set(re.findall(r"\b[A-HJ]\b(?! [a-z]{3})", line))
    return match[1] if match and others <= {match[1]} and not OFFERS_ANOTHER.search(line.rstrip(". ")) else None


def _last_result(text: str, values: list[Value], in_words: bool) -> list[str]:
    """The answer of a text that marks none: a leading yes or no, a bare line, or the last computed value."""
    line = text.strip().rpartition("\n")[2]
    is_bare = "\n" not in text.strip() and re.search(r"\w", line) and not _words(line)
    if in_words and (verdict := re.match(r"(?i)[\s*]*(yes|no|true|false)\**[,.!]", text)):
        return [verdict[1]]
    if is_bare or (in_words and not values):
        return [line]
    if not values:
        return []
    # In '9 * 2 = 18 dollars in 3 days', the result is what follows the equals sign.
    index = len(values) - 1
    while index > 0 and not _follows_equals(text, values[index]):
        between = text[values[index - 1].end : values[index].start]
        if SENTENCE_END.search(between) or re.search(r"\b(?:so|is|are|or|thus|then|and|leav\w+)\b|,", between):
            break
        index -= 1
    return _with_alternatives(text, values, index if _follows_equals(text, values[index]) else len(values) - 1)


def _follows_equals(text: str, value: Value) -> bool:
    return text[max(value.start - 6, 0) : value.start].rstrip(" $*").endswith("=")


def _with_alternatives(text: str, values: list[Value], index: int) -> list[str]:
    """The value at `index`, and those that are listed with it, as in '7 or 14'."""
    first = last = index
    while first > 0 and _are_listed(text, values[first - 1], values[first], values[index]):
        first -= 1
    while last + 1 < len(values) and _are_listed(text, values[last], values[last + 1], values[index]):
        last += 1
    if first > 0 and _is_announced_too(text, values[first - 1], values[first]):
        first -= 1
    is_denied = re.search(r"(?:\bnot|n't)(?: be)?[ $]+$", text[max(values[first].start - 12, 0) : values[first].start])
    answers = list(dict.fromkeys(value.text for value in values[first : last + 1]))
    return [] if is_denied or len(answers) > MOST_ANSWERS else answers


def _between(text: str, left: Value, right: Value) -> str:
    return re.sub(r"\\(?:text|q?quad|[\[\]() ,;])|[${}*]", " ", text[left.end : right.start])


def _are_listed(text: str, left: Value, right: Value, answer: Value) -> bool:
    """Whether two neighbouring values are items of one list of answers, to which `answer` belongs."""
    between = _between(text, left, right)
    if len(between) > 80:
        return False
    offers_another = OFFERS_ANOTHER.search(between) and not CORRECTS.search(between)
    if left.is_marked and right.is_marked:
        return bool(offers_another or _only_joins(between))
    if answer.is_marked:  # the working that leads up to a box is not an alternative to it
        return bool(left.start >= answer.start and offers_another and JOINS.fullmatch(between))
    if left.is_marked:
        return False
    # Two numbers with the same unit are alternatives. '90 minutes or 1.5 hours' is one answer.
    unit = re.match(r" [a-z]+\b", between)
    if unit and text.startswith(unit[0], right.end):
        return bool(offers_another and JOINS.fullmatch(between[unit.end() :]))
    if "=" in between or "(" in between or "." in between:
        return bool(offers_another and JOINS.fullmatch(between.lstrip(".?")))
    return bool(JOINS.fullmatch(between))


def _is_announced_too(text: str, left: Value, right: Value) -> bool:
    """Whether both are announced, as in 'The answer is 7. The answer is 14', with no word that retracts the first."""
    between = _between(text, left, right)
    if len(between) > 80 or right.is_marked or not ANNOUNCEMENT.search(between):
        return False
    is_announced = ANNOUNCEMENT.search(text[max(left.start - 20, 0) : left.start])
    return bool(is_announced) and _only_joins(between)


def _only_joins(between: str) -> bool:
    """Whether nothing is said between two answers that makes the second replace the first."""
    return bool(JOINS.fullmatch(re.sub(r"[\s.:]+", " ", ANNOUNCEMENT.sub("", between))))
