"""These are the two exceptions that a user is meant to see, and helpers for wording their messages."""

from collections.abc import Iterable
from contextlib import suppress
from difflib import get_close_matches
from typing import TypeVar

from rlhf.redaction import redacted

Error = TypeVar("Error", bound=BaseException)


class _RedactedError(Exception):
    """Its message may quote a setting or a third party's exception, so secrets are removed from it."""

    def __init__(self, message: object = "") -> None:
        super().__init__(redacted(str(message)))


class UsageError(_RedactedError, ValueError):
    """A mistake in the settings, data or reward. The message names the cause and the fix. Exit status 2."""


class TrainingError(_RedactedError, RuntimeError):
    """A run that cannot go on, or that trained nothing. Exit status 1."""


def mark_printer(error: Error, this_process: bool) -> Error:
    """Marks whether this process prints the exception. Several ranks raise for one cause, and only one should print."""
    vars(error)["rlhf_speaks"] = this_process
    return error


def should_print(error: BaseException) -> bool | None:
    """Whether this process prints the exception, or None if the ranks have not agreed on which of them does."""
    return vars(error).get("rlhf_speaks")


def suggestion(word: str, choices: Iterable[str]) -> str:
    """' Did you mean ...?' if one of the choices is close to the word, else nothing."""
    matches = get_close_matches(word, list(choices), n=1)
    return f" Did you mean '{matches[0]}'?" if matches else ""


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def brief(error: BaseException) -> str:
    """A third party's exception in one line, without any secret that it quotes."""
    first_line = ""
    with suppress(Exception):  # its __str__ may fail
        first_line = redacted(str(error).strip().partition("\n")[0][:10_000])[:300]
    return f"{type(error).__name__}: {first_line}" if first_line else type(error).__name__
