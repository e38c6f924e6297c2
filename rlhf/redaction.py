"""Keeps secrets, such as API keys, out of whatever is stored, sent or shown."""

import os
import re
from collections.abc import Mapping
from itertools import pairwise
from typing import Any
from urllib.parse import quote

MASK = "<secret>"
SHORTEST_SECRET = 6  # characters. A shorter value is not searched for in text, as it would match parts of words
USER_KEYWORDS = ("kwargs", "chat_template_kwargs")  # the settings whose keys the user chooses

# A name with one of these words holds a secret, unless its last word says that it holds where the secret is.
SECRET_WORDS = {"password", "passwd", "passphrase", "pwd", "pw", "secret", "secrets", "credential", "credentials"}
SECRET_WORDS |= {"creds", "auth", "authorization", "bearer", "cookie", "cookies", "apikey", "dsn", "jwt", "webhook"}
SECRET_WORDS |= {"apitoken", "accesskey", "accesstoken", "authtoken", "privatekey", "secretkey"}
LOCATION_WORDS = {"env", "var", "variable", "file", "path", "dir", "name", "type", "method", "sock", "column", "word"}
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

_known_secrets: set[str] = set()  # the secrets in the settings that this process has seen


def redacted(text: str) -> str:
    """Masks the secrets in free text, such as an HTTP client's exception that quotes its URL."""
    text = URL.sub(lambda url: _masked_url(url, every_value=True), without_known_secrets(text))
    return KNOWN_FORMS.sub(MASK, ASSIGNMENT.sub(rf"\1{MASK}", text))


def without_known_secrets(value: Any) -> Any:
    """Masks the secrets of the settings and of the environment variables, in a text or throughout a record."""
    in_environment = {text for name, text in os.environ.items() if _is_secret(name, text) and name != "PWD"}
    secrets = _longest_first(_known_secrets | in_environment)

    def cleaned(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: cleaned(inner) for key, inner in value.items()}
        if isinstance(value, list | tuple):
            return list(map(cleaned, value))
        if isinstance(value, str):
            for secret in secrets:
                value = value.replace(secret, MASK).replace(quote(secret, safe="", errors="replace"), MASK)
        return value

    return cleaned(value) if secrets else value


def without_given_secrets(text: str) -> str:
    """Masks only the settings' secrets. A digest needs this, since the environment differs between launches."""
    for secret in _longest_first(_known_secrets):
        text = text.replace(secret, MASK)
    return text


def _longest_first(secrets: set[str]) -> list[str]:
    """One secret may contain another, so the longer is masked first."""
    return sorted((secret for secret in secrets if len(secret) >= SHORTEST_SECRET), key=len, reverse=True)


def holds_secrets(name: str) -> bool:
    """Whether whatever stands under this name may be secret, as in a request's headers."""
    return bool({"headers", *SECRET_WORDS}.intersection(_words(name)))


def is_a_key(name: str, text: str) -> bool:
    """Whether the text is an API key, by its name or by a known provider's format."""
    return _is_secret(name, text) or bool(KNOWN_FORMS.match(text))


def masked(value: Any, name: str = "", is_users_own: bool = False) -> Any:
    """Returns the settings with their secrets masked. From now on, those are also masked in every message."""
    if isinstance(value, Mapping):
        is_users_own = is_users_own or name in USER_KEYWORDS
        hides_all = is_users_own and holds_secrets(name)

        def name_of(key: Any) -> str:
            return "secret" if hides_all and str(key).lower() not in HARMLESS_HEADERS else str(key)

        return {key: masked(inner, name_of(key), is_users_own) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [
            masked(item, _item_name(item, previous, name), is_users_own) for previous, item in pairwise([None, *value])
        ]
    if is_users_own and _is_numeric_secret(name, value):
        _known_secrets.add(str(value))
        return MASK
    if not isinstance(value, str) or not value:
        return value
    if is_users_own and _words(name)[-1:] == ["env"]:
        _known_secrets.add(os.environ.get(value, "").strip())
    if is_users_own and (_is_secret(name, value) or (RANDOM_LOOKING.fullmatch(value) and name != "revision")):
        _known_secrets.update({value, value.split()[-1]} if value.strip() else ())
        return MASK
    value = URL.sub(lambda url: _masked_url(url, every_value=False), value)
    return _without_inner_secrets(value) if is_users_own else value


def _item_name(item: Any, previous: Any, name: str) -> str:
    """Names a list's item. A flag names the argument after it, and headers may be listed as lines or as pairs."""
    is_line = isinstance(item, str) and HEADER_LINE.fullmatch(item)
    is_pair = isinstance(item, list | tuple) and len(item) == 2
    if "headers" in _words(name) and (is_line or is_pair):
        return "secret"
    return previous if isinstance(previous, str) and re.fullmatch(r"--[\w-]+", previous) else name


def _is_numeric_secret(name: str, value: Any) -> bool:
    """YAML reads a password of digits as a number."""
    is_long_number = isinstance(value, int) and value >= 10 ** (SHORTEST_SECRET - 1)
    return is_long_number and _is_secret(name, "") and _words(name)[-1] in SECRET_WORDS | KEY_WORDS


def _without_inner_secrets(text: str) -> str:
    """Masks the secrets within a command line, a connection string or a header."""

    def argument(match: re.Match[str]) -> str:
        if not _is_secret(match[1], match[3]):
            return match[0]
        _known_secrets.update({match[3].strip("'\"")} - {MASK})
        return match[1] + match[2] + MASK

    def assigned(match: re.Match[str]) -> str:
        is_prose = match[1].lower() == "bearer " and match[2].rstrip(".?!:").isalpha()  # as in "bearer tokens"
        is_placeholder = match[2].startswith(("{", "$"))
        if is_prose or is_placeholder:
            return match[0]
        _known_secrets.add(match[2])
        return match[1] + MASK

    return KNOWN_FORMS.sub(_remember_and_mask, ASSIGNMENT.sub(assigned, FLAG.sub(argument, text)))


def is_masked(value: Any) -> bool:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list):
        return any(map(is_masked, value))
    return isinstance(value, str) and MASK in value


def _masked_url(url: re.Match[str], every_value: bool) -> str:
    """Masks a URL's credentials. Without `every_value`, it keeps harmless query values such as `api-version`."""
    scheme, user, address, query = url.groups()
    if user and user != MASK:
        _known_secrets.add(user.partition(":")[2] or user)

    def parameter(match: re.Match[str]) -> str:
        name, value = match.groups()
        is_secret = _is_secret(name, "0" * SHORTEST_SECRET) or name == "code" or RANDOM_LOOKING.search(value)
        if is_secret:
            _known_secrets.add(value)
        return f"{name}={MASK}" if is_secret or every_value else match[0]

    host, slash, path = address.partition("/")
    path = RANDOM_LOOKING.sub(_remember_and_mask, path) if "hook" in address else path
    query = re.sub(r"(?<=[?&])([^?&=]+)=([^&]+)", parameter, query or "")
    return f"{scheme}{f'{MASK}@' if user else ''}{host}{slash}{path}{query}"


def _remember_and_mask(match: re.Match[str]) -> str:
    _known_secrets.add(match[0])
    return MASK


def _is_secret(name: str, value: str) -> bool:
    words = _words(name)
    if not words or words[-1] in LOCATION_WORDS or (words[-1] in ("pwd", "oldpwd") and os.path.isabs(value)):
        return False
    if SECRET_WORDS.intersection(words) or (words in (["token"], ["pass"]) and re.fullmatch(r"\w{6,}", value)):
        return True
    return words[-1] in KEY_WORDS and bool(ACCESS_WORDS.intersection(words) or not HARMLESS_KEY.fullmatch(value))


def _words(name: str) -> list[str]:
    return re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower())
