"""Settings as a model card may show them. A card may be uploaded."""

import re
from pathlib import Path, PureWindowsPath
from typing import Any


def is_on_the_hub(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name)) and not Path(name).exists()


def public(value: Any) -> str:
    """A setting's value without any local path or address."""
    if isinstance(value, list):
        return ", ".join(map(public, value))
    if isinstance(value, dict):
        return public(value.get("spec", value.get("path", ", ".join(map(str, value)))))
    text = str(value)
    if "://" in text:
        return "a server"
    if ".py:" not in text and is_on_the_hub(re.split(r"[#:]", text)[0]) and not PureWindowsPath(text).drive:
        return text
    path = PureWindowsPath(text)  # this splits at both kinds of slash
    return f"{path.parent.name}/model" if path.name == "model" else path.name
