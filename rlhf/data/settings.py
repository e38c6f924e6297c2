from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator

from rlhf.settings import PathAsText, Settings, path_as_text


def _paths_as_text(value: Any) -> Any:
    return {name: path_as_text(v) for name, v in value.items()} if isinstance(value, Mapping) else path_as_text(value)


class DataSettings(Settings):
    prompts: Annotated[Any, PathAsText]
    """A file, folder or glob, a hub data set (`NAME:CONFIG#SPLIT`), a `datasets.Dataset`, or a list of rows."""
    eval_prompts: Annotated[Any, BeforeValidator(_paths_as_text)] = None
    """Held-out prompts in the same forms, or several sets by name. By default a tenth of `prompts`, at most 256."""
    prompt_column: str | None = None
    """The column that holds the prompt, if it has none of the usual names. Or a template, as in `{title}: {text}`."""
