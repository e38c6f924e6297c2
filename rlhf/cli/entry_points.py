"""Arguments in, one library call, errors out."""

import json
import os
import shlex
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, NoReturn

from rlhf.cli import flags
from rlhf.cli.check_report import print_check
from rlhf.config.commands import comparison_fields
from rlhf.config.data import DataSettings
from rlhf.config.rewards import RewardSettings, ServerSettings
from rlhf.config.runtime import RuntimeSettings
from rlhf.config.supervised import RewardConfig, SftConfig, SupervisedConfig
from rlhf.config.training import CheckSettings
from rlhf.data.rows import Texts
from rlhf.errors import TrainingError, UsageError, speaks
from rlhf.metrics.console import escape_unencodable_output, print_result, printable, show_notices
from rlhf.metrics.summary import strict_json
from rlhf.redaction import redacted
from rlhf.runtime.terminal import outlive_the_terminal

PURPOSES = {
    "train": "Train a language model from a reward.",
    "sft": "Tune a language model on answers, with the loss on the assistant's tokens.",
    "train-reward": "Learn a reward model from pairs of answers, or from thumbs up and down.",
    "check": "Try a run's settings without training, and estimate its memory and time. Given only prompts, read them.",
    "evaluate": "Measure a model, an adapter or a run on held-out prompts, against a baseline.",
    "generate": "Show a model's completions beside its baseline's.",
    "report": "Write the HTML report of a run, or one that compares several.",
    "serve-reward": "Serve a reward over HTTP.",
    "export": "Turn a checkpoint into a folder for stock transformers or peft.",
}


def main(arguments: Sequence[str] | None = None) -> None:
    _set_up_process()
    arguments = sys.argv[1:] if arguments is None else arguments
    parser = flags.Parser(prog="rlhf", description="Fine-tune language models from rewards.")
    parser.add_argument("--version", action="store_true", help="show the version and exit")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, purpose in PURPOSES.items():
        commands.add_parser(name, help=purpose)
    with _exit_on_error():
        parsed = parser.parse_args(arguments[:1])
        if parsed.version:
            print(version("rlhf-pipeline"))
        elif parsed.command is None:
            parser.error("Name a command, such as train")
        else:
            handlers: dict[str, Callable[[Sequence[str]], None]]
            handlers = {"train": _train, "check": _check, "evaluate": _evaluate, "generate": _generate}
            handlers |= {tree.command: partial(_supervised, tree) for tree in (SftConfig, RewardConfig)}
            handlers |= {"report": _report, "serve-reward": _serve_reward, "export": _export}
            handlers[parsed.command](arguments[1:])


def run_recipe(**settings: Any) -> None:
    """Be a script's `rlhf train`: train with these settings, which the command line's file and flags override.

    With `check` as the first argument, be its `rlhf check`.
    """
    _set_up_process()
    with _exit_on_error():
        if sys.argv[1:2] == ["check"]:
            _check(sys.argv[2:], f"{sys.argv[0]} check", settings)
        else:
            _train(sys.argv[1:], sys.argv[0], settings)


def _set_up_process() -> None:
    outlive_the_terminal()
    escape_unencodable_output()
    if sys.excepthook is sys.__excepthook__:
        sys.excepthook = _print_traceback


def _print_traceback(*raised: Any) -> None:
    """An exception of the user's own code may quote a secret."""
    print(redacted("".join(traceback.format_exception(*raised))), end="", file=sys.stderr)


# Each command imports torch only once its arguments are known to be good.


def _train(arguments: Sequence[str], program: str = "rlhf train", defaults: Mapping[str, Any] = {}) -> None:
    given = flags.parse(arguments, program, PURPOSES["train"], defaults)
    config = given.config
    from rlhf.rl.trainer import Trainer

    _run(lambda: Trainer(config).run(), given.as_json)


def _supervised(tree: type[SupervisedConfig], arguments: Sequence[str]) -> None:
    given = flags.parse(arguments, f"rlhf {tree.command}", PURPOSES[tree.command], {}, tree=tree)
    config = tree(**given.settings)
    from rlhf.supervised.trainer import SupervisedTrainer

    _run(lambda: SupervisedTrainer(config).run(), given.as_json)


def _run(train: Callable[[], Any], as_json: bool) -> None:
    with redirect_stdout(sys.stderr if as_json else sys.stdout):  # a reward that prints must not spoil the JSON
        result = train()
    outcome = {"stopped": result.stopped, "warnings": result.warnings}
    if as_json and _is_main():
        print(json.dumps({"output": str(result.output), "before": result.before, "after": result.after} | outcome))
    elif not result.config.progress and _is_main():
        print(printable(str(result.output)))


def _check(arguments: Sequence[str], program: str = "rlhf check", defaults: Mapping[str, Any] = {}) -> None:
    given = flags.parse(arguments, program, PURPOSES["check"], defaults, CheckSettings)
    with redirect_stdout(sys.stderr):
        if "prompts" in given.settings and given.settings.keys() <= DataSettings.model_fields.keys() - {"eval_prompts"}:
            from rlhf.data import report as of_data
            from rlhf.data.prompts import ReadOptions, read_prompts

            show_notices(True, False)
            data = flags.pick(DataSettings, given.settings)
            report = of_data.report(read_prompts(data.prompts, data.prompt_column, options=ReadOptions(data.encoding)))
        else:
            config = given.config
            from rlhf.commands.check import check

            report = check(config, given.own)
    if given.as_json and _is_main():
        print(json.dumps(strict_json(report)))
    elif _is_main():
        print_check(report)


def _comparison_flags(command: str, arguments: Sequence[str]) -> tuple[dict[str, Any], bool]:
    usage = "%(prog)s MODEL [--setting VALUE ...]"
    parser = flags.Parser(prog=f"rlhf {command}", usage=usage, description=PURPOSES[command], allow_abbrev=False)
    parser.add_argument("given", nargs="?", metavar="MODEL", help="The same as --model.")
    if command == "generate":
        parser.add_argument("--prompt", action="append", metavar="TEXT", help="A prompt. Give the flag again for more.")
    parsed, settings = flags.read(parser, arguments, comparison_fields(command), {})
    if (parsed.given is None) == ("model" not in settings):
        parser.error("Give one model, adapter or run folder")
    if getattr(parsed, "prompt", None):
        if "prompts" in settings:
            parser.error("Give --prompt or --prompts, not both")
        settings = {"count": len(parsed.prompt)} | settings | {"prompts": Texts(parsed.prompt)}
    return {"model": parsed.given} | settings, parsed.json


def _evaluate(arguments: Sequence[str]) -> None:
    settings, as_json = _comparison_flags("evaluate", arguments)
    from rlhf.commands.evaluate import evaluate

    with redirect_stdout(sys.stderr if as_json else sys.stdout):
        found = evaluate(**settings)
    if as_json and _is_main():
        print(json.dumps(found.summary()))
    elif settings.get("progress") == "false" and _is_main():
        print(printable(str(found.output)))


def _generate(arguments: Sequence[str]) -> None:
    settings, as_json = _comparison_flags("generate", arguments)
    from rlhf.commands.evaluate import generate

    with redirect_stdout(sys.stderr):
        rows = generate(**settings)
    if as_json and _is_main():
        print(json.dumps({"samples": rows}, default=str))
    elif _is_main():
        sides = [side for side in ("before", "after") if side in rows[0]]
        pairs = [[{"prompt": row["prompt"], "completion": row[side]} for side in sides] for row in rows]
        print_result({}, {}, pairs, [], sides if len(sides) > 1 else ["completion"], whole_texts=True)


def _report(arguments: Sequence[str]) -> None:
    parser = flags.Parser(prog="rlhf report", description=PURPOSES["report"], allow_abbrev=False)
    parser.add_argument("runs", type=Path, nargs="+", metavar="RUN", help="A run folder.")
    parser.add_argument("--output", type=Path, help="The file. By default report.html, in the run if there is one.")
    parser.add_argument("--json", action="store_true", help="Print the result as one JSON object.")
    given = parser.parse_args(arguments)
    from rlhf.report.html import report

    output = report([run.expanduser() for run in given.runs], given.output and given.output.expanduser()).resolve()
    print(json.dumps({"output": str(output)}) if given.json else printable(str(output)))


def _serve_reward(arguments: Sequence[str]) -> None:
    parser = flags.Parser(prog="rlhf serve-reward", description=PURPOSES["serve-reward"], allow_abbrev=False)
    of_rewards = {name: field for name, field in RewardSettings.leaves() if name in ("reward", "reward_device")}
    fields = of_rewards | dict(ServerSettings.leaves()) | dict(RuntimeSettings.leaves())
    parsed, given = flags.read(parser, arguments, fields, {})
    if not given.get("reward"):
        parser.error("Give --reward")
    rewards, hardware = flags.pick(RewardSettings, given), flags.pick(RuntimeSettings, given)
    settings = flags.pick(ServerSettings, given)
    from rlhf.rewards.server import serve

    results = sys.stdout
    show_notices(True, True)
    with redirect_stdout(sys.stderr), suppress(KeyboardInterrupt):
        serve(
            rewards,
            hardware,
            settings,
            lambda url: print(json.dumps({"url": url}) if parsed.json else url, file=results, flush=True),
        )


def _export(arguments: Sequence[str]) -> None:
    parser = flags.Parser(prog="rlhf export", description=PURPOSES["export"], allow_abbrev=False)
    parser.add_argument("run", type=Path, metavar="RUN", help="A run folder, or a checkpoint in one.")
    parser.add_argument("--output", type=Path, required=True, help="A new folder for the model.")
    parser.add_argument("--checkpoint", help="last (the default), best, or an iteration's number.")
    parser.add_argument("--merge", action="store_true", help="Merge the adapter into its base, in fp32.")
    parser.add_argument("--model", help="The model that the run started from, if it has moved or was in memory.")
    parser.add_argument("--tokenizer", help="The same, for its tokenizer.")
    parser.add_argument("--trust_remote_code", "--trust-remote-code", action="store_true", help="Run a model's code.")
    parser.add_argument("--json", action="store_true", help="Print the result as one JSON object.")
    given = parser.parse_args(arguments)
    from rlhf.commands.export import export

    show_notices(True, True)
    # Trust is never taken from the run's own settings, which may be someone else's.
    overrides = {
        name: value for name in ("model", "tokenizer", "trust_remote_code") if (value := vars(given)[name]) is not None
    }
    output = given.output.expanduser()
    checkpoint = export(given.run.expanduser(), output, given.checkpoint, given.merge, overrides)
    result = {"output": str(output.resolve()), "checkpoint": str(checkpoint.resolve())}
    print(json.dumps(result) if given.json else printable(f"Exported {checkpoint.name} to {result['output']}"))


def _is_main() -> bool:
    return int(os.environ.get("RANK", 0)) == 0


@contextmanager
def _exit_on_error() -> Iterator[None]:
    try:
        yield
    except (UsageError, TrainingError) as error:
        _exit(error, f"error: {error}", 2 if isinstance(error, UsageError) else 1)
    except KeyboardInterrupt as error:
        run = getattr(error, "rlhf_run", None)
        how = f" To go on, repeat the command with --output {shlex.quote(str(run))}" if run else ""
        _exit(error, f"Interrupted.{how}", 130)


def _exit(error: BaseException, message: str, status: int) -> NoReturn:
    """Of several processes, one prints. The launcher ends them all when one exits, so the others give it time."""
    if speaks(error) is False:
        time.sleep(0 if isinstance(error, KeyboardInterrupt) else 2)
        sys.exit(status)
    if speaks(error) is None and int(os.environ.get("LOCAL_RANK", 0)) > 0:
        time.sleep(10)  # they are not connected yet, and the first most likely has this error too
    print(printable(message), file=sys.stderr)
    sys.exit(status)
