"""The `chat_template` setting is resolved from a text, a file or a model's name, and put on the tokenizer."""

import copy
import os
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError

from rlhf.config.model import is_template_text
from rlhf.errors import UsageError, brief
from rlhf.models import pretrained


def with_template(tokenizer: Any, setting: str, trust_remote_code: bool) -> Any:
    """A copy of the tokenizer with this template, since the original may be the user's. The vocabulary is unchanged."""
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.chat_template = _template(setting, trust_remote_code)
    try:
        tokenizer.apply_chat_template([{"role": "user", "content": "Hello"}], tokenize=False)
    except TemplateSyntaxError as error:
        raise UsageError(f"chat_template does not compile (line {error.lineno}: {error.message}). Fix it.") from None
    except Exception:  # a template may raise anything on this conversation, and yet take the real rows
        pass
    return tokenizer


def _template(setting: str, trust_remote_code: bool) -> str | dict[str, str]:
    """The template's text, or a dict of them from a model that has several."""
    if os.path.isfile(setting):
        return _read(Path(setting))
    if is_template_text(setting):
        return setting
    if setting.endswith((".jinja", ".jinja2", ".j2")):
        raise UsageError(f"chat_template is '{setting}', but there is no such file. Check the path.")
    template = pretrained.load_tokenizer(setting, "chat_template", trust_remote_code).chat_template
    if not template:
        raise UsageError(f"chat_template names the model '{setting}', which has none. Name its instruct version.")
    return template


def _read(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise UsageError(f"Cannot read the chat_template '{path}' ({brief(error)}). Save it as UTF-8.") from None
    # A tokenizer_config.json would compile too, and write all of its settings around each conversation.
    if path.suffix == ".json" or not is_template_text(text):
        raise UsageError(f"The chat_template '{path}' is no Jinja template. Give a .jinja file, or a model's folder.")
    return text
