"""The `chat_template` setting → a tokenizer that has that template."""

import copy
import os
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError

from rlhf.config.model import is_template_text
from rlhf.errors import UsageError, brief
from rlhf.models import pretrained


def with_template(tokenizer: Any, given: str, trust_remote_code: bool) -> Any:
    """A copy, since the tokenizer may be the user's own. Its vocabulary stays as it is."""
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.chat_template = _template(given, trust_remote_code)
    try:
        tokenizer.apply_chat_template([{"role": "user", "content": "Hello"}], tokenize=False)
    except TemplateSyntaxError as error:
        raise UsageError(f"chat_template does not compile (line {error.lineno}: {error.message}). Mend it.") from None
    except Exception:  # a template may raise anything on this conversation, and yet take the real rows
        pass
    return tokenizer


def _template(given: str, trust_remote_code: bool) -> str | dict[str, str]:
    """A model may have several templates, by name."""
    if os.path.isfile(given):
        return _read(Path(given))
    if is_template_text(given):
        return given
    if given.endswith((".jinja", ".jinja2", ".j2")):
        raise UsageError(f"chat_template is '{given}', but there is no such file. Check the path.")
    template = pretrained.load_tokenizer(given, "chat_template", trust_remote_code).chat_template
    if not template:
        raise UsageError(f"chat_template names the model '{given}', which has none. Name its instruct version.")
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
