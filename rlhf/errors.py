"""The two errors that a user is meant to see, and help with wording them."""

from collections.abc import Iterable
from contextlib import suppress
from difflib import get_close_matches
from typing import TypeVar

from rlhf.redaction import redacted

Error = TypeVar("Error", bound=BaseException)


class _ForTheUser(Exception):
    """Its message may quote a setting, or someone else's exception."""

    def __init__(self, message: object = "") -> None:
        super().__init__(redacted(str(message)))


class UsageError(_ForTheUser, ValueError):
    """A mistake in the settings, data or reward. The message names the cause and the fix. Exit status 2."""


class TrainingError(_ForTheUser, RuntimeError):
    """A run that cannot go on, or that trained nothing. Exit status 1."""


def spoken_by(error: Error, this_process: bool) -> Error:
    """Several processes raise for one cause. Mark whether this is the one that prints it."""
    vars(error)["rlhf_speaks"] = this_process
    return error


def speaks(error: BaseException) -> bool | None:
    """None if the processes have not settled which of them prints this error."""
    return vars(error).get("rlhf_speaks")


def suggestion(word: str, choices: Iterable[str]) -> str:
    """' Did you mean ...?' if one of the choices is close to the word, else nothing."""
    matches = get_close_matches(word, list(choices), n=1)
    return f" Did you mean '{matches[0]}'?" if matches else ""


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def brief(error: BaseException) -> str:
    """Someone else's exception in one line, without any secret that it quotes."""
    first_line = ""
    with suppress(Exception):  # its __str__ may fail
        first_line = redacted(str(error).strip().partition("\n")[0][:10_000])[:300]
    return f"{type(error).__name__}: {first_line}" if first_line else type(error).__name__
