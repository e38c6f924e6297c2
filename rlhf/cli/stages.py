"""Runs a recipe of several stages as a program: its own flags, each stage's flags, and a folder for each stage."""

import argparse
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from pydantic.fields import FieldInfo

from rlhf.cli import flags
from rlhf.cli.process import exit_on_error, exit_unless_passed, is_main, set_up_process
from rlhf.commands import suite
from rlhf.config import trust
from rlhf.config.commands import CUTS, ComparisonSettings, comparison_fields, reward_only_fields
from rlhf.config.rewards import is_entry_setting
from rlhf.config.supervised import TRAINERS
from rlhf.config.tree import Config, Tree, dotted, unknown_setting
from rlhf.errors import UsageError, suggestion

ALL = "all"
LATER = "later"
COMMANDS = (*TRAINERS, "evaluate", "generate")


class Stage:
    """One of `rlhf`'s commands, with the settings that a recipe gives it by default."""

    def __init__(self, command: str, /, **settings: Any) -> None:
        if command not in COMMANDS:
            raise UsageError(f"A stage cannot run {command!r}.{suggestion(command, COMMANDS)} Give one of {COMMANDS}.")
        self.command = command
        self.settings = dotted(settings)

    @property
    def fields(self) -> dict[str, FieldInfo]:
        """The recipe chooses the folder, so `output` is none of them."""
        tree = TRAINERS.get(self.command)
        fields = dict(tree.leaves()) if tree else comparison_fields(self.command)
        if self.command == "evaluate":
            fields |= reward_only_fields()
        return {name: field for name, field in fields.items() if name != "output"}


class Flags(NamedTuple):
    shared: dict[str, Any]  # those for all stages
    own: dict[str, Any]


class Stages:
    """What a recipe's function gets. A stage that has finished is not trained again, and any other resumes."""

    def __init__(self, stages: Mapping[str, Stage], given: Mapping[str, Flags], output: Path) -> None:
        self.output = output
        self._stages = stages
        self._given = given

    def settings(self, name: str, /, **inputs: Any) -> dict[str, Any]:
        """The stage's settings by dotted name. `inputs` override its defaults, and its flags override both."""
        return self._stages[name].settings | dotted(inputs) | self._given[name].shared | self.flags(name)

    def flags(self, name: str) -> dict[str, Any]:
        """The settings that were given as flags to this stage alone."""
        return self._given[name].own

    def run(self, name: str, /, **inputs: Any) -> Any:
        """Run the stage with `settings(name, **inputs)`. Returns its folder, or for `generate` its rows."""
        from rlhf.commands import stages

        command = self._stages[name].command
        settings = self.settings(name, **inputs)
        folder = self.output / name
        if command == "generate":
            return stages.generate_once(folder, settings, is_main())
        if command == "evaluate":
            evaluation = stages.evaluate_anew(folder, settings)
            exit_unless_passed(evaluation.passed)
            return evaluation.output
        return stages.train_in(TRAINERS[command](**settings, output=folder))

    def save_model(self, name: str) -> None:
        """Write the model of that stage to `model/` in the recipe's folder, with any adapter merged."""
        from rlhf.commands import stages

        if is_main():
            stages.save_whole_model(self.output / name, self.output / "model", trust.is_given(self.settings(name)))


def run_stages(recipe: Callable[..., object], /, **stages: Stage) -> None:
    """Call `recipe(stages, ...)`. Its further parameters are the script's own flags, and arrive as text."""
    set_up_process()
    with exit_on_error():
        own_words, words_by_stage = _split(sys.argv[1:], list(stages))
        options = _read_own(recipe, stages, own_words)
        given = {name: _read(name, stage, words_by_stage) for name, stage in stages.items()}
        _refuse_unknown_for_all(words_by_stage[ALL], stages)
        recipe(Stages(stages, given, Path(options.pop("output")).expanduser()), **options)


def _read_own(recipe: Callable[..., object], stages: Mapping[str, Stage], words: list[str]) -> dict[str, Any]:
    listed = ", ".join(f"{name} (rlhf {stage.command})" for name, stage in stages.items())
    parser = flags.Parser(
        sys.argv[0],
        description=recipe.__globals__.get("__doc__"),
        epilog=f"The stages are {listed}.\n--STAGE.SETTING is for one of them, and --STAGE.help lists its settings.\n"
        f"--{ALL}.SETTING is for every stage that has the setting.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    for name, parameter in list(inspect.signature(recipe).parameters.items())[1:]:
        parser.add_argument(f"--{name}", required=parameter.default is parameter.empty, default=argparse.SUPPRESS)
    parser.add_argument("--output", default=f"runs/{Path(recipe.__code__.co_filename).stem}")
    options, unknown = parser.parse_known_args(words)
    if unknown:
        setting = _setting_of(unknown)
        meant = [f"--{name}.{setting}" for name, stage in stages.items() if setting in stage.fields]
        hint = f" Name the stage: {', '.join(meant)} or --{ALL}.{setting}" if meant else ""
        parser.error(f"The recipe has no flag {unknown[0]}.{hint}".removesuffix("."))
    return vars(options)


def _split(arguments: Sequence[str], names: list[str]) -> tuple[list[str], dict[str, list[list[str]]]]:
    """The recipe's own words, and for each stage its flags: each a name without the stage's, and then any value."""
    own: list[str] = []
    by_stage: dict[str, list[list[str]]] = {name: [] for name in (*names, ALL)}
    current = own
    for word in map(flags.with_underscores, arguments):
        stage, dot, rest = word.removeprefix("--").partition(".")
        if not word.startswith("--"):
            current.append(word)
        elif not dot or "=" in stage:
            current = own
            current.append(word)
        elif stage in by_stage:
            current = [f"--{rest}"]
            by_stage[stage].append(current)
        else:
            raise UsageError(
                f"{word.partition('=')[0]} names no stage. Begin a setting's flag with one of "
                f"{', '.join(f'--{name}.' for name in by_stage)}"
            )
    return own, by_stage


def _setting_of(flag: list[str]) -> str:
    return flag[0].removeprefix("--").partition("=")[0]


def _shared_fields(stage: Stage) -> set[str]:
    """The `model` and `prompts` of an evaluation mean other things than a trainer's."""
    return set(stage.fields) - (
        set() if stage.command in TRAINERS else {*ComparisonSettings.model_fields, *reward_only_fields()}
    )


def _refuse_unknown_for_all(shared: list[list[str]], stages: Mapping[str, Stage]) -> None:
    known = sorted(set().union(*map(_shared_fields, stages.values())))
    for name in map(_setting_of, shared):
        if name not in known:
            raise UsageError(unknown_setting(name, sys.argv[0], known))


def _read(name: str, stage: Stage, words_by_stage: Mapping[str, list[list[str]]]) -> Flags:
    """The stage's flags. They are checked now, since a mistake should not wait for the stages before it."""
    shared = [flag for flag in words_by_stage[ALL] if _setting_of(flag) in _shared_fields(stage)]
    usage = f"{sys.argv[0]} [--{name}.SETTING VALUE ...]"

    def read(layer: list[list[str]]) -> dict[str, Any]:
        parser = flags.Parser(f"rlhf {stage.command}", usage, allow_abbrev=False)
        return flags.read(parser, list(chain(*layer)), stage.fields, stage.settings)[1]

    try:
        given = Flags(read(shared), read(words_by_stage[name]))
        _validate(stage, stage.settings | given.shared | given.own)
    except UsageError as error:
        raise UsageError(f"In the stage '{name}': {error}") from None
    return given


def _validate(stage: Stage, settings: Mapping[str, Any]) -> None:
    """The models and the data come from the recipe's function, so they are stood in for."""
    if tree := TRAINERS.get(stage.command):
        _validate_training(tree, settings)
        return
    shared = {name: value for name, value in settings.items() if name not in reward_only_fields()}
    for request in suite.split(stage.command, suite.with_suite([], {"model": LATER} | shared))[2]:
        as_in_a_run = {CUTS.get(name, name): value for name, value in request.settings.items()}
        _validate_training(Config, as_in_a_run | ({"algorithm": "distill"} if as_in_a_run.get("teacher") else {}))


def _validate_training(tree: type[Tree], settings: Mapping[str, Any]) -> None:
    required = [name for name, field in tree.leaves() if field.is_required() or name == "reward"]
    if settings.get("algorithm") == "distill":
        required.append("teacher")
    known = {name: value for name, value in settings.items() if not is_entry_setting(name)}
    tree(**dict.fromkeys(required, LATER) | known)
