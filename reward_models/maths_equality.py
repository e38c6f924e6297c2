"""Decides whether two answers are equal. Numbers, choices and words are compared here, and formulas by math-verify."""

import re
from fractions import Fraction
from functools import lru_cache

from reward_models import maths_symbolic

LONGEST_ANSWER = 2000  # characters

_TEXT = r"\\(?:text(?:bf|it|rm|normal)?|mbox|math(?:rm|bf)|boldsymbol|operatorname) ?\{([^{}]*)\}"
_TYPESET_UNIT = r"\\(?:text|mathrm|mbox) ?\{ *(?!(?:[ei]|[ap]m|or) *\})[A-Za-z]{1,2} *\}(?:\^\{?-?\d\}?)?"
# In this order, each pattern is replaced in both answers.
REWRITES = [
    (r"\\\\(?=[A-Za-z]{3})", r"\\"),  # a command that was escaped twice
    (r"\\?[$€£¥₹]|(?<!\\)\\[()\[\]]|\\(?:left|right|displaystyle)(?![a-z])|^\*+|\*+(?=\.?$)|`", ""),
    (r"(?<=\d)(?:,\\! ?|\{,\}|\\,|[\u00a0\u202f])(?=\d{3}(?!\d))", ""),
    (r"(?<!\\)\\[,;:! ]|\\q?quad|~", " "),
    (r"\\[dt]frac", r"\\frac"),
    (r"\^ ?\{? ?\\circ(?:(?<=\{\\circ) ?\})?(?: ?[CF]$)?|°[CF]?|\\degree", ""),
    (r"\\%", "%"),
    (r"[−–]", "-"),
    (r"(?<=\d) ?x ?(?=10\^)|×", r" \\times "),
    (r"π|(?<![\\A-Za-z])pi\b", r"\\pi "),
    (r"∞", r"\\infty "),
    (r"√(\w+)", r"\\sqrt{\1}"),
    (r"(?:√|(?<!\\)sqrt)\(([^()]*)\)", r"\\sqrt{\1}"),
    (r"\*\*", "^"),
    ("²", "^2"),
    ("³", "^3"),
    ("½", r"\\frac{1}{2}"),
    ("¼", r"\\frac{1}{4}"),
    ("¾", r"\\frac{3}{4}"),
    (r"(?<![\d.])(\d+) (\d+)/(\d+)", r"\1\\frac{\2}{\3}"),
    (r"(?<=[\d.])[eE]\+?(-?\d+)\b", r" \\times 10^{\1}"),
    # A short unit is told from a product of variables by being typeset as text.
    (rf"(?<=[\d}}]) *{_TYPESET_UNIT}(?: *(?:\\cdot|/)? *{_TYPESET_UNIT})*\.?$", " units"),
    (r"\\(?:text|mathrm|mbox) ?\{([^{}]*)\}", r" \1 "),
    (_TEXT, r"\1"),
    (r"\s+", " "),
    (r"^ | ?[.。,]? ?$", ""),
    (r" ?percent\b", "%"),
    (r"(?<=\S),? (?:or|and) ", ", "),
]
# Words that change a value or put it in doubt, and so are no unit.
_NO_UNIT = r"(?:or|not|maybe|perhaps|plus|minus|squared|cubed|factorial|sin|cos|tan|log|ln|[ap]m|[ap]\.m)\b"
_SHORT_UNITS = r"(?:[cdkmn]m|[km]g|m[lLs]|ft|in|yd|mi|lb|oz|hr|sq|cu|Hz|eV|Pa|k[JWN])\b"
_UNIT_WORD = rf"(?!{_NO_UNIT})(?:(?:[A-Za-z]{{3,}}|{_SHORT_UNITS})\.?|[\u3400-\u9fff]+)"
UNIT = re.compile(
    rf"(?:(?<=[\d}}%])|(?<=\\pi))(?: {_UNIT_WORD}| [mgsLNJVWK]\b|[ckm]m|k[gm]|m[gl]|[\u3400-\u9fff]+)"
    rf"(?: ?\^\{{?-?\d\}}?| ?/ ?[A-Za-z]+|[ -]{_UNIT_WORD}| (?:an?|of|to|at|on)(?= [A-Za-z]))*+$"
)
SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
WORDS = re.compile(r"[^\W\d_]{2,}(?:,? [^\W\d_]+)*")
CHOICE = re.compile(r"\(([A-J])\)[.:]? ?(.*)|([A-J])(?:[.:)] ?(.*))?")
NUMBER = re.compile(
    r"(?P<sign>[-+]?) ?(?:(?P<decimal>\d+\.?\d*|\.\d+)(?: ?(?:\\times|\\cdot|\*) ?10\^\{?(?P<power>-?\d{1,3})\}?)?"
    r"|(?:\\frac\{(?=\d+\}\{)|(?=\d+/))(?P<above>\d+)(?:\}\{|/)(?P<below>[1-9]\d*)\}?)"
)


@lru_cache(maxsize=4096)  # the completions of a group often agree
def is_equal(truth: str, answer: str) -> bool:
    if max(len(truth), len(answer)) > LONGEST_ANSWER:
        return truth == answer
    has_text_command = "\\text" in truth + answer
    true_letter, truth = _as_choice(_normalised(truth))
    answer_letter, answer = _as_choice(_normalised(answer))
    if true_letter and answer_letter:
        return true_letter == answer_letter
    if not truth or not answer:  # a letter may be in lower case, where it looks like a variable
        return bool(truth or answer) and (true_letter or truth).lower() == (answer_letter or answer).strip("()").lower()
    if truth.replace(", ", ",") == answer.replace(", ", ","):
        return True
    if WORDS.fullmatch(truth) and truth.casefold() == answer.casefold():
        return True
    is_a_product = not has_text_command and re.fullmatch(r"(?!no)[a-z]{2}", truth)  # such as xy
    if WORDS.fullmatch(truth) and WORDS.fullmatch(answer) and not is_a_product:
        # math-verify would multiply their letters, and so find 'east' equal to 'seat'.
        return sorted(truth.casefold().split(", ")) == sorted(answer.casefold().split(", "))
    if all(re.fullmatch(r"\w+_\{?\d+\}?|\d\d?:[0-5]\d", text) for text in (truth, answer)):
        # math-verify would drop the base of a number, and read a time of day as a ratio.
        return re.sub("^0|[{}]", "", truth) == re.sub("^0|[{}]", "", answer)
    return _is_same_value(_without_units(truth), _without_units(answer))


def _normalised(text: str) -> str:
    for pattern, replacement in REWRITES:
        text = re.sub(pattern, replacement, text)
    return text


def _as_choice(text: str) -> tuple[str, str]:
    """Splits a multiple-choice answer such as '(C) 26' into its letter and its value. Either may be empty."""
    match = CHOICE.fullmatch(text)
    value = (match[2] or match[4] or "") if match else ""
    if not match or re.search(r"\([A-J]\)|(?:^|, )[A-J]\b", value):
        return "", text
    return match[1] or match[3], value


def _without_units(text: str) -> str:
    """Removes units and thousands separators, and writes a word such as 'million' as a power of ten."""
    text = re.sub(rf"(?<=\d) +({'|'.join(SCALES)})\b", lambda word: rf" \times 10^{{{SCALES[word[1]]}}}", text)
    text = ", ".join(UNIT.sub("", part) for part in text.split(", ")).strip()
    if grouped := re.fullmatch(r"([^,()\[\]]*?(?<![\d.]))([1-9]\d{0,2}(?:[, ]\d{3})+)((?!\d)[^,]*)", text):
        text = grouped[1] + re.sub("[, ]", "", grouped[2]) + grouped[3]
    return re.sub(r"(?<=\d) (?=\d)", ", ", text)  # otherwise math-verify would read '7 7' as one number


def _is_same_value(truth: str, answer: str) -> bool:
    if "=" in answer and "=" not in truth and not re.search("[,;<>]", answer):
        answer = _without_units(answer.rpartition("=")[2].strip())
    # 25% is 0.25, and is also the answer 25 to a question that asks for a percentage.
    if truth.endswith("%") != answer.endswith("%"):
        fractions = [rf"{text[:-1]} \times 10^{{-2}}" if text.endswith("%") else text for text in (truth, answer)]
        if _is_same_number(*fractions):
            return True
    return _is_same_number(truth.replace("%", "").strip(), answer.replace("%", "").strip())


def _is_same_number(truth: str, answer: str) -> bool:
    true_number = _number(truth)
    answer_number = _number(answer)
    if true_number is None or answer_number is None:
        return bool(answer) and (truth == answer or maths_symbolic.is_equal(truth, answer))
    return true_number == answer_number or (
        "." in truth + answer and maths_symbolic.is_close(true_number, answer_number)
    )


def _number(text: str) -> Fraction | None:
    match = NUMBER.fullmatch(text)
    if not match:
        return None
    if match["decimal"]:
        value = Fraction(match["decimal"]) * Fraction(10) ** int(match["power"] or 0)
    else:
        value = Fraction(int(match["above"]), int(match["below"]))
    return -value if match["sign"] == "-" else value
