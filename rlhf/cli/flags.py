"""This turns a YAML file and flags into settings. `Config` validates and converts the values, as it does for Python."""

import argparse
import json
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, get_args

from pydantic.fields import FieldInfo

from rlhf.config.base import Settings
from rlhf.config.commands import set_setting
from rlhf.config.rewards import RewardEntry, is_entry_setting
from rlhf.config.tree import (
    ENTRIES,
    GROUPS,
    SINGLE_ENTRIES,
    Config,
    SettingsClass,
    Tree,
    dotted,
    merged,
    unknown_setting,
    validated,
)
from rlhf.errors import UsageError
from rlhf.session.settings_file import read_settings_file
from rlhf.utils.yaml_files import MAX_DEPTH

# The flags of these settings also take JSON. Any other flag's value is its text, whatever that looks like.
STRUCTURED = {
    *ENTRIES,
    *SINGLE_ENTRIES,
    *("stop", "chat_template_kwargs", "lora.target_modules", "lora.modules_to_save"),
    *("sets", "reducers", "evaluation.devices", "evaluation.by", "vllm.devices", "vllm.flags"),
}
# Each of these is a file, a JSON list of files, or a JSON object of named sets. A glob may also begin with a bracket.
SOURCES = ("prompts", "eval_prompts", "data", "eval_data", "preferences", "eval_preferences")


class Parser(argparse.ArgumentParser):
    """Raises a UsageError where argparse would exit."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._negative_number_matcher = re.compile(r"-\.?\d")  # argparse's own takes -5e-2 for a flag

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See `{self.prog} --help`.")


def command_parser(program: str, description: str, usage: str | None = None) -> Parser:
    parser = Parser(program, usage, description, allow_abbrev=False)
    parser.add_argument("--json", action="store_true", help="Print the result as one JSON object.")
    return parser


class Arguments(NamedTuple):
    settings: dict[str, Any]
    as_json: bool
    options: Any  # the values of the flags that the command takes besides the run's settings

    @property
    def config(self) -> Config:
        return Config(**self.settings)


def parse(
    arguments: Sequence[str],
    program: str,
    purpose: str,
    defaults: Mapping[str, Any],
    options: type[Settings] = Settings,
    trees: Sequence[type[Tree]] = (Config,),
) -> Arguments:
    """Flags override the file, which overrides `defaults`. `options` holds the command's additional flags."""
    description = f"{purpose} Flags override the file. `null` unsets a setting."
    parser = command_parser(program, description, "%(prog)s [FILE] [--setting VALUE ...]")
    parser.add_argument("file", nargs="?", metavar="FILE", help="Settings in YAML.")
    fields = dict(options.leaves())
    for tree in trees:
        fields |= {name: field for name, field in tree.leaves() if name not in fields}
    parsed, flags = read(parser, arguments, fields, dotted(defaults))
    file = read_settings_file(Path(parsed.file)) if parsed.file else {}
    run_flags = {name: value for name, value in flags.items() if name not in options.model_fields}
    return Arguments(merged(defaults, file, run_flags), parsed.json, pick(options, flags))


def pick(settings_class: type[SettingsClass], values: Mapping[str, Any]) -> SettingsClass:
    """Builds the settings from those of the values that they have a field for."""
    own = {name: value for name, value in values.items() if name in settings_class.model_fields}
    return validated(settings_class, own, "rlhf")


def read(
    parser: Parser, arguments: Sequence[str], fields: Mapping[str, FieldInfo], defaults: Mapping[str, Any]
) -> tuple[argparse.Namespace, dict[str, Any]]:
    """Adds a flag for each field, and parses. Returns all that was parsed, and the values of those flags."""
    flag_names = [with_underscores(argument).partition("=")[0] for argument in arguments]
    named = [name.removeprefix("--") for name in flag_names if name.startswith("--")]
    if "reward" in fields:  # --reward.NAME.SETTING
        entry_fields = RewardEntry.model_fields
        fields = dict(fields) | {
            name: entry_fields.get(name.rpartition(".")[2], FieldInfo()) for name in filter(is_entry_setting, named)
        }
    if "sets" in fields:  # --sets.NAME.SETTING
        fields = dict(fields) | {name: fields.get(own[1], FieldInfo()) for name in named if (own := set_setting(name))}
    for name, field in fields.items():
        optional_value: dict[str, Any] = (
            {"nargs": "?", "const": "true"} if field.annotation in (bool, bool | None, bool | str) else {}
        )
        text = _help(field, defaults.get(name, field.default))
        parser.add_argument(f"--{name}", dest=name, default=argparse.SUPPRESS, metavar="X", help=text, **optional_value)

    parsed, unknown = parser.parse_known_intermixed_args([with_underscores(argument) for argument in arguments])
    if unknown:
        flag = next((argument for argument in unknown if argument.startswith("--")), None)
        if flag is None:
            parser.error(f"Unexpected argument '{unknown[0]}'. Give several values as one JSON list")
        name = flag[2:].partition("=")[0]
        leaves = [leaf for leaf in fields if leaf.startswith(f"{name}.")]
        if name in GROUPS and leaves:
            raise UsageError(f"'{name}' is a group. Set one of {leaves}.")
        raise UsageError(unknown_setting(name, parser.prog, fields))
    for name in sorted(STRUCTURED):
        if flag_names.count(f"--{name}") > 1:
            print(f"warning: only the last --{name} counts. Give several as one JSON list.", file=sys.stderr)
    return parsed, {name: _value(name, fields[name], text) for name, text in vars(parsed).items() if name in fields}


def choices(field: FieldInfo) -> list[str]:
    return [choice for choice in get_args(field.annotation) if isinstance(choice, str)]


def _help(field: FieldInfo, default: Any) -> str:
    text = field.description or ""
    if choices(field):
        text += f" One of {', '.join(choices(field))}."
    if isinstance(default, str | int | float | Path):
        text += f" Default: {default}."
    return text.replace("%", "%%")


def with_underscores(argument: str) -> str:
    """`--batch-size` is `--batch_size`."""
    name, equals, value = argument.partition("=")
    if name.startswith("--") and (own := set_setting(name[2:])):  # a set's name may have a hyphen
        return f"--sets.{own[0]}.{with_underscores(f'--{own[1]}')[2:]}{equals}{value}"
    is_kept = not name.startswith("--") or is_entry_setting(name[2:])  # a reward's name may have a hyphen
    return argument if is_kept else f"--{name[2:].replace('-', '_')}{equals}{value}"


def _value(name: str, field: FieldInfo, text: str) -> Any:
    if text == "null":
        return None
    if own := set_setting(name):
        name = own[1]
    takes_json = name in STRUCTURED or (name in SOURCES and re.match(r"""\{|\[\s*["'{]""", text))
    takes_json = takes_json or (is_entry_setting(name) and name.endswith((".kwargs", ".columns")))
    value = _json(name, text) if takes_json else None
    if isinstance(value, list | dict):
        return value
    if name == "stop" and (text.isdigit() or "\\n" in text):
        meanings = f"[{text}] for a token id" if text.isdigit() else f'["{text}"] for a newline'
        raise UsageError(f"--stop {text} is ambiguous. Give JSON: {meanings}, or {json.dumps([text])} for that text.")
    return [text] if name.startswith("lora.") and name in STRUCTURED and text != field.default else text


def _json(name: str, text: str) -> Any:
    """Parses a flag's JSON, or returns None for plain text."""
    too_deep = UsageError(f"--{name} is nested over {MAX_DEPTH} levels deep. Flatten it.")
    try:
        value = json.loads(text)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        if name != "stop" and text.startswith(("[", "{")):
            raise UsageError(f"--{name} is not JSON ({error}). Put strings in double quotes.") from None
        return None
    if _depth(value) > MAX_DEPTH:
        raise too_deep
    return value


def _depth(value: Any) -> int:
    level = [value]
    depth = 0
    while containers := [item for item in level if isinstance(item, list | dict)]:
        level = [inner for item in containers for inner in (item.values() if isinstance(item, dict) else item)]
        depth += 1
    return depth
