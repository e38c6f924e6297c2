"""What every program of ours does as a process: its terminal, its error messages and its exit status."""

import os
import shlex
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from rlhf.errors import TrainingError, UsageError, should_print
from rlhf.metrics.console import escape_unencodable_output, printable
from rlhf.redaction import redacted
from rlhf.runtime.terminal import outlive_the_terminal

REQUIREMENT_NOT_MET = 3  # the exit status of an evaluation whose model does not pass


def set_up_process() -> None:
    outlive_the_terminal()
    escape_unencodable_output()
    if sys.excepthook is sys.__excepthook__:
        sys.excepthook = _print_traceback


def _print_traceback(*exc_info: Any) -> None:
    """Prints a traceback without the secrets that an exception from the user's code may quote."""
    print(redacted("".join(traceback.format_exception(*exc_info))), end="", file=sys.stderr)


def exit_unless_passed(passed: bool | None) -> None:
    """The launcher kills all ranks when one exits, so only the main one does, once it has printed the verdict."""
    if passed is False and is_main():
        sys.exit(REQUIREMENT_NOT_MET)


def is_main() -> bool:
    return int(os.environ.get("RANK", 0)) == 0


@contextmanager
def exit_on_error() -> Iterator[None]:
    try:
        yield
    except (UsageError, TrainingError) as error:
        _exit(error, f"error: {error}", 2 if isinstance(error, UsageError) else 1)
    except KeyboardInterrupt as error:
        run = getattr(error, "rlhf_run", None)
        resume_hint = f" To go on, repeat the command with --output {shlex.quote(str(run))}" if run else ""
        _exit(error, f"Interrupted.{resume_hint}", 130)


def _exit(error: BaseException, message: str, status: int) -> NoReturn:
    """Only one rank prints. The launcher kills all ranks when one exits, so the others give that one time."""
    if should_print(error) is False:
        time.sleep(0 if isinstance(error, KeyboardInterrupt) else 2)
        sys.exit(status)
    if should_print(error) is None and int(os.environ.get("LOCAL_RANK", 0)) > 0:
        time.sleep(10)  # the ranks are not connected yet, and local rank 0 most likely has this error too
    print(printable(message), file=sys.stderr)
    sys.exit(status)
