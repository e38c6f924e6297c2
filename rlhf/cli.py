"""Arguments in, one library call, errors out."""

import json
import os
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from importlib.metadata import version
from typing import Any, NoReturn

from rlhf import flags
from rlhf.errors import TrainingError, UsageError
from rlhf.metrics.console import printable


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    parser = flags.Parser(prog="rlhf", description="Fine-tune language models from rewards.")
    parser.add_argument("--version", action="store_true", help="show the version and exit")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    commands.add_parser("train", help="train a model with PPO")
    with _exit_on_error():
        parsed = parser.parse_args(arguments[:1])
        if parsed.version:
            print(version("rlhf-pipeline"))
        elif parsed.command is None:
            parser.error("Name a command, such as train")
        else:
            _train(arguments[1:], "rlhf train", {})


def run_recipe(**settings: Any) -> None:
    """Be a script's `rlhf train`: train with these settings, which the command line's file and flags override."""
    with _exit_on_error():
        _train(sys.argv[1:], sys.argv[0], settings)


def _train(arguments: Sequence[str], program: str, defaults: Mapping[str, Any]) -> None:
    config, as_json = flags.parse(arguments, program, defaults)
    from rlhf.training.trainer import Trainer  # loads torch, so only once the settings are known to be good

    with redirect_stdout(sys.stderr if as_json else sys.stdout):  # a reward that prints must not spoil the JSON
        result = Trainer(config).run()
    if int(os.environ.get("RANK", 0)) > 0:
        return
    if as_json:
        print(json.dumps({"output": str(result.output), "before": result.before, "after": result.after}))
    elif not config.progress:
        print(printable(str(result.output)))


@contextmanager
def _exit_on_error() -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        _exit(f"error: {error}", 2)
    except TrainingError as error:
        _exit(f"error: {error}", 1)
    except KeyboardInterrupt:
        _exit("Interrupted. With its folder as --output, the run goes on from its last checkpoint, if it has one.", 130)


def _exit(message: str, status: int) -> NoReturn:
    if int(os.environ.get("LOCAL_RANK", 0)) > 0:
        # If the first process has this error too, it prints it and the launcher ends us here: one message.
        time.sleep(10)
    print(printable(message), file=sys.stderr)
    sys.exit(status)
