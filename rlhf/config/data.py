"""The settings that say where the prompts come from."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator

from rlhf.config.base import FINGERPRINTED, MayChange, Settings, Source, path_as_text

UTF_8 = "utf-8-sig"  # with or without a byte order mark


def _paths_as_text(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: path_as_text(source) for name, source in value.items()}
    return path_as_text(value)


def _text_codec(name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise ValueError(f"encoding is {name!r:.60}, which Python does not know. Give a name such as cp1252") from None
    return name


class EncodingSettings(Settings):
    encoding: MayChange[Annotated[str, AfterValidator(_text_codec)]] = UTF_8
    """The encoding of the data's text files, as Python names it, such as `cp1252` or `utf-16`."""


class DataSettings(EncodingSettings):
    prompts: Source
    """A file, folder, glob or hub set (`NAME:CONFIG#SPLIT`), a list of those or of rows, a table, or named sets."""
    eval_prompts: Annotated[Any, BeforeValidator(_paths_as_text), FINGERPRINTED] = None
    """Held-out prompts in the same forms, or several named sets. By default about a tenth of `prompts`, at most 256."""
    prompt_column: str | None = None
    """The column that holds the prompt, if it has none of the usual names. Or a template, as in `{title}: {text}`."""
