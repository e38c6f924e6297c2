"""Sorts the arguments of `rlhf evaluate` and `rlhf generate`, and any suite's, into options and sets of prompts."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from rlhf.config.base import as_list
from rlhf.config.commands import OF_A_SET, ComparisonSettings, comparison_fields, set_setting
from rlhf.config.requirements import NONE, threshold_of
from rlhf.config.rewards import is_entry_setting
from rlhf.config.tree import dotted, unknown_setting, validated
from rlhf.data.mixture import check_set_names
from rlhf.errors import UsageError, suggestion
from rlhf.session.settings_file import read_settings_file


class SetRequest(NamedTuple):
    """Prompts that are sampled and scored in one way. Without a suite's `sets` there is one, whose name is empty."""

    name: str
    prompts: Any  # None for the run's held-out prompts
    settings: dict[str, Any]  # by dotted name, all that the user has given for it
    own: Collection[str] = ()  # the names of those that only this set was given


def with_suite(positional: Sequence[Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """All the arguments by dotted name. The positional ones are the model and a suite, whose settings give way."""
    arguments = dotted(settings)
    for value in positional:
        is_suite = isinstance(value, str | os.PathLike) and Path(value).suffix.lower() in (".yaml", ".yml")
        name = "suite" if is_suite else "model"
        if name in arguments:
            raise UsageError(f"Give one {name}, and not two. A model to compare with is the baseline.")
        arguments[name] = value
    if suite := arguments.pop("suite", None):
        arguments = _over_file(Path(suite).expanduser(), arguments)
    if arguments.get("model") is None:
        raise UsageError("Give one model, adapter or run folder.")
    return _with_changed_sets(arguments)


def _over_file(suite: Path, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """A requirement is added to the suite's, since dropping one would go unnoticed. `none` drops them."""
    stored = dotted(read_settings_file(suite))
    if not stored or not stored.get("sets", True):
        raise UsageError(f"{suite} has no sets. Name each under `sets`, indented, with its prompts.")
    combined = _overridden(stored, arguments)
    if stored.get("require") and arguments.get("require") and NONE not in as_list(arguments["require"]):
        combined["require"] = [*as_list(stored["require"]), *as_list(arguments["require"])]
    return combined


def _with_changed_sets(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """`sets.NAME.SETTING` changes one set, and keeps its other settings."""
    others = {name: value for name, value in arguments.items() if not set_setting(name)}
    changes: dict[str, dict[str, Any]] = defaultdict(dict)
    for name, value in arguments.items():
        if own := set_setting(name):
            changes[own[0]][own[1]] = value
    for name, changed in changes.items():
        sets = others.get("sets")
        if not isinstance(sets, Mapping) or name not in sets:
            known = map(str, sets) if isinstance(sets, Mapping) else ()
            raise UsageError(f"The suite has no set '{name}' to change.{suggestion(name, known)}")
        others["sets"] = {**sets, name: _overridden(_settings_of(sets[name]), dotted(changed))}
    return others


def split(command: str, arguments: Mapping[str, Any]) -> tuple[ComparisonSettings, dict[str, Any], list[SetRequest]]:
    """The command's own options, the settings that all sets share, and the sets."""
    fields = comparison_fields(command)
    _refuse_unknown(arguments, fields, f"rlhf {command}")
    own = {name: value for name, value in arguments.items() if name in ComparisonSettings.model_fields}
    options = validated(ComparisonSettings, own, f"rlhf {command}")
    shared = {name: value for name, value in arguments.items() if name not in own}
    if options.sets is None:
        return options, shared, [SetRequest("", options.prompts, shared)]
    if options.prompts is not None:
        raise UsageError("prompts would have no effect beside sets. Add them as a set, or remove them.")
    check_set_names(options.sets, "sets")
    for threshold in filter(None, map(threshold_of, options.require or ())):
        if (name := threshold.key.partition("/")[0]) not in options.sets:
            raise UsageError(
                f"The required '{threshold.key}' does not begin with a set's name.{suggestion(name, options.sets)}"
            )
    return options, shared, [_set_request(name, entry, shared) for name, entry in options.sets.items()]


@contextmanager
def in_set(name: str) -> Iterator[None]:
    """Has a refusal name the set that it is about."""
    try:
        yield
    except UsageError as error:
        if not name:
            raise
        raise UsageError(f"In the set '{name}': {error}") from error


def _set_request(name: str, entry: Any, shared: Mapping[str, Any]) -> SetRequest:
    if name in {setting.partition(".")[0] for setting in OF_A_SET}:
        raise UsageError(f"sets has '{name}', which is a setting. Indent it under its set.")
    own = _settings_of(entry)
    if own.get("prompts", "") is None:
        raise UsageError(f"The set '{name}' is blank where its prompts belong. For the run's own, leave them out.")
    if for_all := [setting for setting in own if setting not in OF_A_SET and setting in comparison_fields("evaluate")]:
        raise UsageError(f"The set '{name}' cannot have its own {for_all[0]}. Move it to the top of the suite.")
    with in_set(name):
        _refuse_unknown(own, OF_A_SET, "rlhf evaluate")
    prompts = own.pop("prompts", None)
    return SetRequest(name, prompts, _overridden(shared, own), own.keys())


def _settings_of(entry: Any) -> dict[str, Any]:
    return dotted(entry) if isinstance(entry, Mapping) else {"prompts": entry}


def _overridden(settings: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    replaced = overridden_by(given) | set(filter(is_entry_setting, settings) if "reward" in given else ())
    return {name: value for name, value in settings.items() if name not in replaced} | dict(given)


def overridden_by(given: Collection[str]) -> set[str]:
    """The settings that give way to the `given` ones: the same, and those that would contradict them."""
    counts = {"evaluation.duration", "evaluation.unit", "evaluation.samples"}
    cuts = {"top_p", "top_k"}
    names = set(given)
    if names & {*counts, "evaluation.greedy"}:
        names |= counts
    if {"temperature", "evaluation.samples", *cuts}.intersection(given):
        names.add("evaluation.greedy")
    return names | cuts if "evaluation.greedy" in given else names


def _refuse_unknown(settings: Mapping[str, Any], known: Collection[str], program: str) -> None:
    for name in settings:
        if name not in known and not ("reward" in known and is_entry_setting(name)):
            raise UsageError(unknown_setting(name, program, known))
