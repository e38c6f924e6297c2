"""`rlhf check` is a dry run of any trainer, or given only data, a look at how that is read. It writes nothing."""

from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast

from rlhf.config.commands import ROW_READING
from rlhf.config.data import DataSettings
from rlhf.config.supervised import TRAINERS, SupervisedConfig
from rlhf.config.training import CheckSettings
from rlhf.config.tree import Config, validated
from rlhf.errors import UsageError, suggestion
from rlhf.metrics.console import show_notices
from rlhf.metrics.summary import strict_json
from rlhf.reports.check import print_check
from rlhf.session.settings_file import FirstArgument, with_overrides
from rlhf.storage.run_files import command_of

Report = dict[str, Any]


def check(config: FirstArgument = None, /, command: str | None = None, **settings: Any) -> Report:
    """Takes what the trainer `command` does, and the flags of `rlhf check`. Prints its findings, and returns them."""
    own = {name: settings.pop(name) for name in list(settings) if name in CheckSettings.model_fields}
    settings = with_overrides(config, settings)
    progress = settings.get("progress", True)
    report = strict_json(dry_run(command, settings, validated(CheckSettings, own, "rlhf check")))
    if progress:
        print_check(report)
    return report


def dry_run(command: str | None, settings: Mapping[str, Any], target: CheckSettings) -> Report:
    """Collective. Each kind of check imports torch only once its settings are known to be valid."""
    if command not in (None, *TRAINERS):
        raise UsageError(f"There is no trainer '{command}'.{suggestion(str(command), TRAINERS)}")
    data_settings = settings.keys() - {*ROW_READING, "progress"}
    if len(data_settings) == 1 and data_settings < {"prompts", "data", "preferences"}:
        return _data_report(min(data_settings), settings)
    config = TRAINERS[command or _command_for(settings)](**settings)
    with TemporaryDirectory() as scratch:
        if isinstance(config, Config):
            from rlhf.commands.rl_check import check_rl

            return check_rl(config, target, Path(scratch))
        from rlhf.commands.supervised_check import check_supervised

        return check_supervised(cast(SupervisedConfig, config), target, Path(scratch))


def _command_for(settings: Mapping[str, Any]) -> str:
    command = command_of(settings)
    of_reward_model = TRAINERS["train-reward"].model_fields.keys() - TRAINERS["dpo"].model_fields.keys()
    if command == "train-reward" and not settings.keys() & of_reward_model:
        raise UsageError(
            "Several trainers take preferences. Name one, as in `rlhf check dpo`, `rlhf check kto` or "
            "`rlhf check train-reward`, or in Python with command='dpo'."
        )
    return command


def _data_report(name: str, settings: Mapping[str, Any]) -> Report:
    from rlhf.data import report
    from rlhf.data.labels import Labels
    from rlhf.data.mixture import read_sets
    from rlhf.data.prompts import ReadOptions

    show_notices(True, False)
    reading = {key: settings[key] for key in ("encoding", "prompt_column") if key in settings}
    data = validated(DataSettings, reading | {"prompts": settings[name]}, "rlhf check")
    labels = Labels(settings.get("answer_column"), settings.get("label_column"))
    if name == "prompts" and (unused := settings.keys() & {"answer_column", "label_column"}):
        raise UsageError(f"{min(unused)} has no effect on prompts. Give the file as data or as preferences.")
    split = {"data": labels.demonstration, "preferences": labels.preference}.get(name)
    rows = read_sets(data.prompts, data.prompt_column, name, split=split, options=ReadOptions(data.encoding))
    return report.report(rows) | {"setting": name}
