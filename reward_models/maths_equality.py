"""Whether two answers are the same. Numbers, choices and words are compared here, and formulas by math-verify."""

import re
from fractions import Fraction
from functools import lru_cache

from reward_models import maths_symbolic

LONGEST_ANSWER = 2000  # characters

_TEXT = r"\\(?:text(?:bf|it|rm|normal)?|mbox|math(?:rm|bf)|boldsymbol|operatorname) ?\{([^{}]*)\}"
_SET_UNIT = r"\\(?:text|mathrm|mbox) ?\{ *(?!(?:[ei]|[ap]m|or) *\})[A-Za-z]{1,2} *\}(?:\^\{?-?\d\}?)?"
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
    # A short unit is told from a product of variables by being set as text.
    (rf"(?<=[\d}}]) *{_SET_UNIT}(?: *(?:\\cdot|/)? *{_SET_UNIT})*\.?$", " units"),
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
def is_equal(truth: str, given: str) -> bool:
    if max(len(truth), len(given)) > LONGEST_ANSWER:
        return truth == given
    is_set_as_text = "\\text" in truth + given
    true_letter, truth = _as_choice(_rewritten(truth))
    given_letter, given = _as_choice(_rewritten(given))
    if true_letter and given_letter:
        return true_letter == given_letter
    if not truth or not given:  # a letter may be in lower case, where it looks like a variable
        return bool(truth or given) and (true_letter or truth).lower() == (given_letter or given).strip("()").lower()
    if truth.replace(", ", ",") == given.replace(", ", ","):
        return True
    if WORDS.fullmatch(truth) and truth.casefold() == given.casefold():
        return True
    is_a_product = not is_set_as_text and re.fullmatch(r"(?!no)[a-z]{2}", truth)  # such as xy
    if WORDS.fullmatch(truth) and WORDS.fullmatch(given) and not is_a_product:
        # math-verify would multiply their letters, and so find 'east' equal to 'seat'.
        return sorted(truth.casefold().split(", ")) == sorted(given.casefold().split(", "))
    if all(re.fullmatch(r"\w+_\{?\d+\}?|\d\d?:[0-5]\d", text) for text in (truth, given)):
        # math-verify would drop the base of a number, and read a time of day as a ratio.
        return re.sub("^0|[{}]", "", truth) == re.sub("^0|[{}]", "", given)
    return _is_same_value(_bare(truth), _bare(given))


def _rewritten(text: str) -> str:
    for pattern, replacement in REWRITES:
        text = re.sub(pattern, replacement, text)
    return text


def _as_choice(text: str) -> tuple[str, str]:
    """'(C) 26' → ('C', '26'). Either may be empty."""
    found = CHOICE.fullmatch(text)
    value = (found[2] or found[4] or "") if found else ""
    if not found or re.search(r"\([A-J]\)|(?:^|, )[A-J]\b", value):
        return "", text
    return found[1] or found[3], value


def _bare(text: str) -> str:
    """Without a unit, or separators of thousands."""
    text = re.sub(rf"(?<=\d) +({'|'.join(SCALES)})\b", lambda word: rf" \times 10^{{{SCALES[word[1]]}}}", text)
    text = ", ".join(UNIT.sub("", part) for part in text.split(", ")).strip()
    if grouped := re.fullmatch(r"([^,()\[\]]*?(?<![\d.]))([1-9]\d{0,2}(?:[, ]\d{3})+)((?!\d)[^,]*)", text):
        text = grouped[1] + re.sub("[, ]", "", grouped[2]) + grouped[3]
    return re.sub(r"(?<=\d) (?=\d)", ", ", text)  # or math-verify would read '7 7' as one number


def _is_same_value(truth: str, given: str) -> bool:
    if given.count("=") and "=" not in truth and not re.search("[,;<>]", given):
        given = _bare(given.rpartition("=")[2].strip())
    # 25% is 0.25, and is also the answer 25 to a question that asks for a percentage.
    if truth.endswith("%") != given.endswith("%"):
        shares = [rf"{text[:-1]} \times 10^{{-2}}" if text.endswith("%") else text for text in (truth, given)]
        if _is_same_number(*shares):
            return True
    return _is_same_number(truth.replace("%", "").strip(), given.replace("%", "").strip())


def _is_same_number(truth: str, given: str) -> bool:
    true_number, given_number = _number(truth), _number(given)
    if true_number is None or given_number is None:
        return bool(given) and (truth == given or maths_symbolic.is_equal(truth, given))
    return true_number == given_number or ("." in truth + given and maths_symbolic.is_close(true_number, given_number))


def _number(text: str) -> Fraction | None:
    found = NUMBER.fullmatch(text)
    if not found:
        return None
    if found["decimal"]:
        value = Fraction(found["decimal"]) * Fraction(10) ** int(found["power"] or 0)
    else:
        value = Fraction(int(found["above"]), int(found["below"]))
    return -value if found["sign"] == "-" else value
