"""A YAML file and flags → settings. `Config` checks and converts the values, as it does for Python."""

import argparse
import json
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, TypeVar, get_args

from pydantic import ValidationError
from pydantic.fields import FieldInfo

from rlhf.config.base import Settings
from rlhf.config.tree import BRANCHES, ENTRIES, LONE_ENTRIES, Config, Tree, dotted, explain, merged, unknown_setting
from rlhf.data.files import read_text
from rlhf.errors import UsageError
from rlhf.storage.own_runs import is_own
from rlhf.storage.run_settings import settings_of_run
from rlhf.utils.yaml_files import DEEPEST, parse_yaml

Kind = TypeVar("Kind", bound=Settings)

# Their flags take JSON too. Any other flag's value is its text, whatever that looks like.
STRUCTURED = {
    *ENTRIES,
    *LONE_ENTRIES,
    *("stop", "chat_template_kwargs", "lora.target_modules", "lora.modules_to_save"),
    *("reducers", "evaluation.devices", "evaluation.by"),
}
# A file, unless it is a JSON list of them, or an object of named sets. A glob may begin with a bracket too.
SOURCES = ("prompts", "eval_prompts", "data", "eval_data", "preferences", "eval_preferences")


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See `{self.prog} --help`.")


class Arguments(NamedTuple):
    settings: dict[str, Any]
    as_json: bool
    own: Any  # the values of the command's own flags

    @property
    def config(self) -> Config:
        return Config(**self.settings)


def parse(
    arguments: Sequence[str],
    program: str,
    purpose: str,
    defaults: Mapping[str, Any],
    own: type[Settings] = Settings,
    tree: type[Tree] = Config,
) -> Arguments:
    """Flags beat the file, which beats `defaults`. `own` has the flags that the command takes besides the settings."""
    parser = Parser(
        prog=program,
        usage="%(prog)s [FILE] [--setting VALUE ...]",
        description=f"{purpose} Flags override the file. `null` unsets a setting.",
        allow_abbrev=False,
    )
    parser.add_argument("file", nargs="?", metavar="FILE", help="Settings in YAML.")
    parsed, flags = read(parser, arguments, dict(own.leaves()) | dict(tree.leaves()), dotted(defaults))
    file = read_yaml(Path(parsed.file)) if parsed.file else {}
    of_the_run = {name: value for name, value in flags.items() if name not in own.model_fields}
    return Arguments(merged(defaults, file, of_the_run), parsed.json, pick(own, flags))


def pick(kind: type[Kind], given: Mapping[str, Any]) -> Kind:
    """From those of the values that it has settings for."""
    try:
        return kind(**{name: value for name, value in given.items() if name in kind.model_fields})
    except ValidationError as error:
        raise UsageError(explain(error)) from None


def read(
    parser: Parser, arguments: Sequence[str], fields: Mapping[str, FieldInfo], defaults: Mapping[str, Any]
) -> tuple[argparse.Namespace, dict[str, Any]]:
    """Adds `--json` and a flag for each of the fields. Returns all that was parsed, and those flags' values."""
    parser.add_argument("--json", action="store_true", help="Print the result as one JSON object.")
    for name, field in fields.items():
        bare = {"nargs": "?", "const": "true"} if field.annotation in (bool, bool | None) else {}
        text = _help(field, defaults.get(name, field.default))
        parser.add_argument(f"--{name}", default=argparse.SUPPRESS, metavar="X", help=text, **bare)  # type: ignore[arg-type]

    parsed, unknown = parser.parse_known_args([_with_underscores(argument) for argument in arguments])
    if unknown:
        flag = next((argument for argument in unknown if argument.startswith("--")), None)
        if flag is None:
            parser.error(f"Unexpected argument '{unknown[0]}'. Give several values as one JSON list")
        name = flag[2:].partition("=")[0]
        leaves = [leaf for leaf in fields if leaf.startswith(f"{name}.")]
        group = f"'{name}' is a group. Set one of {leaves}."
        raise UsageError(group if name in BRANCHES and leaves else unknown_setting(name, parser.prog, fields))
    for flag in (f"--{name}" for name in sorted(STRUCTURED)):
        if [argument.partition("=")[0] for argument in arguments].count(flag) > 1:
            print(f"warning: only the last {flag} counts. Give several as one JSON list.", file=sys.stderr)
    return parsed, {name: _value(name, fields[name], text) for name, text in vars(parsed).items() if name in fields}


def choices(field: FieldInfo) -> list[str]:
    return [choice for choice in get_args(field.annotation) if isinstance(choice, str)]


def _help(field: FieldInfo, default: Any) -> str:
    notes = [f"One of {', '.join(choices(field))}."] if choices(field) else []
    notes += [f"Default: {default}."] if isinstance(default, str | int | float | Path) else []
    return " ".join([field.description or "", *notes]).replace("%", "%%")


def _with_underscores(argument: str) -> str:
    """`--batch-size` is `--batch_size`."""
    name, equals, value = argument.partition("=")
    return f"--{name[2:].replace('-', '_')}{equals}{value}" if name.startswith("--") else argument


def _value(name: str, field: FieldInfo, text: str) -> Any:
    if text == "null":
        return None
    takes_json = name in STRUCTURED or (name in SOURCES and re.match(r"""\{|\[\s*["'{]""", text))
    if takes_json and isinstance(value := _json(name, text), list | dict):
        return value
    if name == "stop" and (text.isdigit() or "\\n" in text):
        meanings = f"[{text}] for a token id" if text.isdigit() else f'["{text}"] for a newline'
        raise UsageError(f"--stop {text} is ambiguous. Give JSON: {meanings}, or {json.dumps([text])} for that text.")
    return [text] if name.startswith("lora.") and name in STRUCTURED and text != field.default else text


def _json(name: str, text: str) -> Any:
    """None for plain text."""
    too_deep = UsageError(f"--{name} is nested over {DEEPEST} levels deep. Flatten it.")
    try:
        value = json.loads(text)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        if name != "stop" and text.startswith(("[", "{")):
            raise UsageError(f"--{name} is not JSON ({error}). Put strings in double quotes.") from None
        return None
    if _depth(value) > DEEPEST:
        raise too_deep
    return value


def _depth(value: Any) -> int:
    level = [value]
    depth = 0
    while containers := [item for item in level if isinstance(item, list | dict)]:
        level = [inner for item in containers for inner in (item.values() if isinstance(item, dict) else item)]
        depth += 1
    return depth


def read_yaml(path: Path) -> dict[str, Any]:
    settings = settings_of_run(path, is_own) or parse_yaml(read_text(path, "settings file"), str(path))
    if not isinstance(settings, dict | None):
        raise UsageError(f"{path} holds no settings. Write one `name: value` on each line.")
    return settings or {}
