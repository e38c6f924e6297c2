"""This holds `main`, `run_recipe` and a function for each command, which makes one library call."""

import json
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stdout, suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from rlhf.cli import flags
from rlhf.cli.process import exit_on_error, exit_unless_passed, is_main, set_up_process
from rlhf.commands.check import dry_run
from rlhf.config.commands import ExportSettings, comparison_fields, reward_only_fields
from rlhf.config.requirements import NO_REGRESSION
from rlhf.config.rewards import RewardSettings, ServerSettings
from rlhf.config.runtime import RuntimeSettings
from rlhf.config.supervised import TRAINERS, DpoConfig, KtoConfig, RewardConfig, SftConfig, SupervisedConfig
from rlhf.config.training import CheckSettings
from rlhf.metrics.console import print_result, printable, show_notices
from rlhf.metrics.summary import strict_json
from rlhf.reports.check import print_check

PURPOSES = {
    "train": "Train a language model from a reward.",
    "sft": "Tune a language model on answers, with the loss on the assistant's tokens.",
    "dpo": "Tune a language model on pairs of a chosen and a rejected answer.",
    "kto": "Tune a language model on answers with a thumb up or down.",
    "train-reward": "Learn a reward model from pairs of answers, or from thumbs up and down.",
    "check": "Try any trainer's settings without training, and estimate memory and time. Given only data, read it.",
    "evaluate": "Measure a model or a run on held-out prompts against a baseline, or a reward model on preferences.",
    "generate": "Show a model's completions beside its baseline's.",
    "report": "Write the HTML report of a run, or one that compares several.",
    "serve-reward": "Serve a reward over HTTP.",
    "export": "Turn a checkpoint into a folder for stock transformers or peft.",
}


def main(arguments: Sequence[str] | None = None) -> None:
    set_up_process()
    arguments = sys.argv[1:] if arguments is None else arguments
    parser = flags.Parser(prog="rlhf", description="Fine-tune language models from rewards.")
    parser.add_argument("--version", action="store_true", help="show the version and exit")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, purpose in PURPOSES.items():
        commands.add_parser(name, help=purpose)
    with exit_on_error():
        parsed = parser.parse_args(arguments[:1])
        if parsed.version:
            print(version("rlhf-pipeline"))
        elif parsed.command is None:
            parser.error("Name a command, such as train")
        else:
            HANDLERS[parsed.command](arguments[1:])


def run_recipe(**settings: Any) -> None:
    """Be a script's `rlhf train`: train with these settings, which the command line's file and flags override.

    With `check` as the first argument, be its `rlhf check`.
    """
    set_up_process()
    with exit_on_error():
        if sys.argv[1:2] == ["check"]:
            _check(sys.argv[2:], f"{sys.argv[0]} check", settings)
        else:
            _train(sys.argv[1:], sys.argv[0], settings)


# Each command imports torch only once its arguments are known to be valid.


def _train(arguments: Sequence[str], program: str = "rlhf train", defaults: Mapping[str, Any] = {}) -> None:
    parsed = flags.parse(arguments, program, PURPOSES["train"], defaults)
    config = parsed.config
    from rlhf.rl.trainer import train

    _run(lambda: train(config), parsed.as_json)


def _supervised(tree: type[SupervisedConfig], arguments: Sequence[str]) -> None:
    parsed = flags.parse(arguments, f"rlhf {tree.command}", PURPOSES[tree.command], {}, trees=[tree])
    config = tree(**parsed.settings)
    from rlhf.supervised.trainer import SupervisedTrainer

    _run(lambda: SupervisedTrainer(config).run(), parsed.as_json)


def _run(train: Callable[[], Any], as_json: bool) -> None:
    with redirect_stdout(sys.stderr if as_json else sys.stdout):  # a reward that prints must not spoil the JSON
        result = train()
    if not is_main():
        return
    if as_json:
        fields = {name: getattr(result, name) for name in ("before", "after", "stopped", "warnings")}
        print(json.dumps({"output": str(result.output)} | fields))
    elif not result.config.progress:
        print(printable(str(result.output)))


def _check(arguments: Sequence[str], program: str = "rlhf check", defaults: Mapping[str, Any] = {}) -> None:
    """The first argument may name the command to check. Otherwise its settings tell."""
    command = arguments[0] if arguments and arguments[0] in TRAINERS else None
    arguments = arguments[1:] if command else arguments
    trees = [TRAINERS[command]] if command else list(TRAINERS.values())
    program = f"{program} {command}" if command else program
    parsed = flags.parse(arguments, program, PURPOSES["check"], defaults, CheckSettings, trees)
    with redirect_stdout(sys.stderr):
        report = dry_run(command, parsed.settings, parsed.options)
    if parsed.as_json and is_main():
        print(json.dumps(strict_json(report)))
    elif is_main():
        print_check(report)


def _evaluate(arguments: Sequence[str]) -> None:
    parser = _parser("evaluate", "%(prog)s MODEL [SUITE] [--setting VALUE ...]")
    parser.add_argument("given", nargs="*", metavar="MODEL, SUITE", help="The same as --model and --suite.")
    fields = comparison_fields("evaluate") | reward_only_fields()
    about = f"{fields.pop('require').description} Give the flag again for more."
    parser.add_argument("--require", action="append", nargs="?", const=NO_REGRESSION, metavar="X", help=about)
    parsed, settings = flags.read(parser, arguments, fields, {})
    if not (parsed.given or settings.keys() & {"model", "suite"}):
        parser.error("Give one model, adapter or run folder")
    if parsed.require:
        settings["require"] = parsed.require
    from rlhf.commands.evaluate import evaluate

    with redirect_stdout(sys.stderr if parsed.json else sys.stdout):
        evaluation = evaluate(*parsed.given, **settings)
    if parsed.json and is_main():
        print(json.dumps(evaluation.summary()))
    elif settings.get("progress") == "false" and is_main():
        print(printable(str(evaluation.output)))
    exit_unless_passed(evaluation.passed)


def _generate(arguments: Sequence[str]) -> None:
    parser = _parser("generate", "%(prog)s MODEL [--setting VALUE ...]")
    parser.add_argument("given", nargs="?", metavar="MODEL", help="The same as --model.")
    parser.add_argument("--prompt", action="append", metavar="TEXT", help="A prompt. Give the flag again for more.")
    parsed, settings = flags.read(parser, arguments, comparison_fields("generate"), {})
    if (parsed.given is None) == ("model" not in settings):
        parser.error("Give one model, adapter or run folder")
    from rlhf.commands.evaluate import generate

    with redirect_stdout(sys.stderr):
        rows = generate(**{"model": parsed.given, "prompt": parsed.prompt} | settings)
    if parsed.json and is_main():
        print(json.dumps({"samples": rows}, default=str))
    elif is_main():
        sides = [side for side in ("before", "after") if side in rows[0]]
        pairs = [[{"prompt": row["prompt"], "completion": row[side]} for side in sides] for row in rows]
        print_result({}, {}, pairs, [], sides if len(sides) > 1 else ["completion"], whole_texts=True)


def _report(arguments: Sequence[str]) -> None:
    parser = _parser("report")
    parser.add_argument("runs", type=_user_path, nargs="+", metavar="RUN", help="A run folder.")
    parser.add_argument(
        "--output", type=_user_path, help="The file. By default report.html, in the run if there is one."
    )
    parsed = parser.parse_args(arguments)
    from rlhf.commands.report import report

    output = report(*parsed.runs, output=parsed.output)
    print(json.dumps({"output": str(output)}) if parsed.json else printable(str(output)))


def _serve_reward(arguments: Sequence[str]) -> None:
    parser = _parser("serve-reward")
    reward_fields = {name: field for name, field in RewardSettings.leaves() if name in ("reward", "reward_device")}
    fields = reward_fields | dict(ServerSettings.leaves()) | dict(RuntimeSettings.leaves())
    parsed, values = flags.read(parser, arguments, fields, {})
    if not values.get("reward"):
        parser.error("Give --reward")
    rewards = flags.pick(RewardSettings, values)
    hardware = flags.pick(RuntimeSettings, values)
    settings = flags.pick(ServerSettings, values)
    from rlhf.rewards.server import serve
    from rlhf.runtime.processes import Runtime
    from rlhf.session.saved_models import with_saved_models

    # The URL is the command's result, so it goes to the real stdout.
    announce = partial(print, file=sys.stdout, flush=True)
    show_notices(True, True)
    with redirect_stdout(sys.stderr), suppress(KeyboardInterrupt):
        runtime = Runtime(hardware)
        rewards = with_saved_models(rewards, runtime)
        serve(rewards, runtime, settings, lambda url: announce(json.dumps({"url": url}) if parsed.json else url))


def _export(arguments: Sequence[str]) -> None:
    parser = _parser("export", "%(prog)s RUN --output FOLDER [--setting VALUE ...]")
    parser.add_argument("run", metavar="RUN", help="A run folder, or a checkpoint in one.")
    switches = ("--merge", "--trust_remote_code")  # they take no value, so RUN may follow them
    arguments = [f"{word}=true" if flags.with_underscores(word) in switches else word for word in arguments]
    parsed, settings = flags.read(parser, arguments, dict(ExportSettings.leaves()), {})
    if not settings.get("output"):
        parser.error("Give --output, a new folder for the model")
    from rlhf.commands.export import export_checkpoint

    output, checkpoint = export_checkpoint(parsed.run, **settings)
    result = {"output": str(output), "checkpoint": str(checkpoint)}
    print(json.dumps(result) if parsed.json else printable(f"Exported {checkpoint.name} to {output}"))


HANDLERS: dict[str, Callable[[Sequence[str]], None]] = {
    "train": _train,
    "sft": partial(_supervised, SftConfig),
    "dpo": partial(_supervised, DpoConfig),
    "kto": partial(_supervised, KtoConfig),
    "train-reward": partial(_supervised, RewardConfig),
    "check": _check,
    "evaluate": _evaluate,
    "generate": _generate,
    "report": _report,
    "serve-reward": _serve_reward,
    "export": _export,
}


def _parser(command: str, usage: str | None = None) -> flags.Parser:
    return flags.command_parser(f"rlhf {command}", PURPOSES[command], usage)


def _user_path(text: str) -> Path:
    return Path(text).expanduser()
