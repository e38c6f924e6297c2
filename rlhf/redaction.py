"""Keeping secrets out of whatever is stored, sent or shown."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import quote

MASK = "<secret>"
SHORTEST = 6  # characters of a value that is masked wherever it stands. A shorter one would be found in other words
USERS_OWN = ("kwargs", "chat_template_kwargs")  # the settings whose names are not ours

# A name with one of these words holds a secret, unless its last word says that it holds where the secret is.
SECRET_WORDS = {"password", "passwd", "passphrase", "pwd", "pw", "secret", "secrets", "credential", "credentials"}
SECRET_WORDS |= {"creds", "auth", "authorization", "bearer", "cookie", "cookies", "apikey", "dsn", "jwt", "webhook"}
SECRET_WORDS |= {"apitoken", "accesskey", "accesstoken", "authtoken", "privatekey", "secretkey"}
PLACE_WORDS = {"env", "var", "variable", "file", "path", "dir", "name", "type", "method", "sock", "column", "word"}
KEY_WORDS = {"key", "keys", "token", "pass", "pat", "sig", "signature"}  # these also have harmless meanings
ACCESS_WORDS = {"api", "access", "private", "session", "refresh", "subscription", "license", "hf", "openai"}
# A column's name, a word, a model's token, a mark, or what is too short to be a key.
HARMLESS_KEY = re.compile(r"[A-Za-z_ .]{0,16}|<[^<>]*>|\[[A-Z]*\]|\W*|.{0,5}")
HARMLESS_HEADERS = ("accept", "content-type", "user-agent")
HEADER_LINE = re.compile(r"[\w-]+: ?\S.*")

KNOWN_FORMS = re.compile(
    r"\b(?:sk-[\w-]{16,}|hf_[A-Za-z]{30,}|gh[pousr]_\w{30,}|github_pat_\w{30,}|xox[a-z]-[\w-]{16,}|AKIA[A-Z0-9]{16}\b"
    r"|AIza[\w-]{30,})"
)
RANDOM_LOOKING = re.compile(r"(?=[a-zA-Z]*\d)(?=\d*[a-zA-Z])[a-zA-Z\d]{24,}")
URL = re.compile(r"\b([a-zA-Z][\w+]{0,30}://)(?:([^\s/]*)@)?([^\s?#'\"<>]*)(\?[^\s#'\"<>]*)?")
ASSIGNMENT = re.compile(
    r"""((?:api[_-]?key|(?:access|auth|api)[_-]?token|secret|password|passwd|authorization)
        ["']?\ ?(?:=|:\ ?(?=["'B]))\ ?["']?
        (?:Bearer\ |Basic\ )? | \bBearer\ )(?!Bearer\ )([^\s"',;&<>)}]{6,})""",
    re.IGNORECASE | re.VERBOSE,
)
FLAG = re.compile(r"(?<![\w-])(--[\w-]+)([ =])([^\s-]\S*)")

_known: set[str] = set()  # the secrets in the settings that this process has seen


def redacted(text: str) -> str:
    """Text that may quote a secret, as an HTTP client's exception quotes its URL."""
    text = URL.sub(lambda url: _masked_url(url, every_value=True), without_known_secrets(text))
    return KNOWN_FORMS.sub(MASK, ASSIGNMENT.sub(rf"\1{MASK}", text))


def without_known_secrets(value: Any) -> Any:
    """Text, or a record's texts, without the secrets of the settings and of the environment."""
    of_environment = {text for name, text in os.environ.items() if _is_secret(name, text) and name != "PWD"}
    secrets = sorted((own for own in _known | of_environment if len(own) >= SHORTEST), key=len, reverse=True)

    def cleaned(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: cleaned(inner) for key, inner in value.items()}
        if isinstance(value, list | tuple):
            return list(map(cleaned, value))
        for secret in secrets if isinstance(value, str) else ():
            value = value.replace(secret, MASK).replace(quote(secret, safe="", errors="replace"), MASK)
        return value

    return cleaned(value) if secrets else value


def without_given_secrets(text: str) -> str:
    """Only those of the settings, since the environment differs from one start to the next."""
    for secret in sorted((own for own in _known if len(own) >= SHORTEST and own in text), key=len, reverse=True):
        text = text.replace(secret, MASK)
    return text


def holds_secrets(name: str) -> bool:
    """Whether whatever stands under this name may be secret, as in a request's headers."""
    return bool({"headers", *SECRET_WORDS}.intersection(_words(name)))


def is_a_key(name: str, text: str) -> bool:
    """By its name, or by a form that nothing else has."""
    return _is_secret(name, text) or bool(KNOWN_FORMS.match(text))


def masked(value: Any, name: str = "", is_users_own: bool = False) -> Any:
    """Settings as they may be stored. From now on, the secrets in them are also taken out of every message."""
    if isinstance(value, Mapping):
        is_users_own = is_users_own or name in USERS_OWN
        hides_all = is_users_own and holds_secrets(name)

        def name_of(key: Any) -> str:
            return "secret" if hides_all and str(key).lower() not in HARMLESS_HEADERS else str(key)

        return {key: masked(inner, name_of(key), is_users_own) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        names = _names_of_items(value, name)
        return [masked(item, own, is_users_own) for item, own in zip(value, names, strict=True)]
    if is_users_own and _is_numeric_secret(name, value):
        _known.add(str(value))
        return MASK
    if not isinstance(value, str) or not value:
        return value
    if is_users_own and _words(name)[-1:] == ["env"]:
        _known.add(os.environ.get(value, "").strip())
    if is_users_own and (_is_secret(name, value) or (RANDOM_LOOKING.fullmatch(value) and name != "revision")):
        _known.update({value, value.split()[-1]} if value.strip() else ())
        return MASK
    value = URL.sub(lambda url: _masked_url(url, every_value=False), value)
    return _without_inner_secrets(value) if is_users_own else value


def _names_of_items(items: Sequence[Any], name: str) -> Iterator[str]:
    """A flag names the argument after it. Headers may be listed as lines, or as pairs."""
    for place, item in enumerate(items):
        before = items[place - 1] if place else None
        is_header = "headers" in _words(name) and isinstance(item, str) and HEADER_LINE.fullmatch(item)
        is_pair = "headers" in _words(name) and isinstance(item, list | tuple) and len(item) == 2
        if is_header or is_pair:
            yield "secret"
        else:
            yield before if isinstance(before, str) and re.fullmatch(r"--[\w-]+", before) else name


def _is_numeric_secret(name: str, value: Any) -> bool:
    """YAML reads a password of digits as a number."""
    is_long_number = isinstance(value, int) and value >= 10 ** (SHORTEST - 1)
    return is_long_number and _is_secret(name, "") and _words(name)[-1] in SECRET_WORDS | KEY_WORDS


def _without_inner_secrets(text: str) -> str:
    """Of a command line, a connection string or a header."""

    def argument(found: re.Match[str]) -> str:
        if not _is_secret(found[1], found[3]):
            return found[0]
        _known.update({found[3].strip("'\"")} - {MASK})
        return found[1] + found[2] + MASK

    def assigned(found: re.Match[str]) -> str:
        is_prose = found[1].lower() == "bearer " and found[2].rstrip(".?!:").isalpha()  # as in "bearer tokens"
        is_placeholder = found[2].startswith(("{", "$"))
        if is_prose or is_placeholder:
            return found[0]
        _known.add(found[2])
        return found[1] + MASK

    return KNOWN_FORMS.sub(_remembered, ASSIGNMENT.sub(assigned, FLAG.sub(argument, text)))


def is_masked(value: Any) -> bool:
    if isinstance(value, Mapping | list):
        return any(map(is_masked, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, str) and MASK in value


def _masked_url(url: re.Match[str], every_value: bool) -> str:
    """A stored URL keeps such values of its query as `api-version`, without which it would not work."""
    scheme, user, place, query = url.groups()
    if user and user != MASK:
        _known.add(user.partition(":")[2] or user)

    def parameter(found: re.Match[str]) -> str:
        name, value = found.groups()
        is_secret = _is_secret(name, "0" * SHORTEST) or name == "code" or RANDOM_LOOKING.search(value)
        _known.update([value] if is_secret else ())
        return f"{name}={MASK}" if is_secret or every_value else found[0]

    host, slash, path = place.partition("/")
    path = RANDOM_LOOKING.sub(_remembered, path) if "hook" in place else path
    query = re.sub(r"(?<=[?&])([^?&=]+)=([^&]+)", parameter, query or "")
    return f"{scheme}{f'{MASK}@' if user else ''}{host}{slash}{path}{query}"


def _remembered(found: re.Match[str]) -> str:
    _known.add(found[0])
    return MASK


def _is_secret(name: str, value: str) -> bool:
    words = _words(name)
    if not words or words[-1] in PLACE_WORDS or (words[-1] in ("pwd", "oldpwd") and os.path.isabs(value)):
        return False
    if SECRET_WORDS.intersection(words) or (words in (["token"], ["pass"]) and re.fullmatch(r"\w{6,}", value)):
        return True
    return words[-1] in KEY_WORDS and bool(ACCESS_WORDS.intersection(words) or not HARMLESS_KEY.fullmatch(value))


def _words(name: str) -> list[str]:
    return re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower())
