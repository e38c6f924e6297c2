"""This writes the model card, README.md. It may be uploaded, so it holds no local path, address or kwargs."""

import re
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from typing import Any

import yaml

from rlhf.metrics.console import printable
from rlhf.report.run import StoredRun
from rlhf.report.verdict import verdict_of
from rlhf.storage.run_files import MODEL_NOTE

PURPOSES = {
    "train": "trained from a reward",
    "sft": "tuned on demonstrations",
    "dpo": "tuned on preferences with DPO",
    "kto": "tuned on thumbs with KTO",
    "train-reward": "trained as a reward model",
}
SETTINGS = (
    *(
        "model",
        "revision",
        "algorithm",
        "teacher",
        "reference_model",
        "reward",
        "environment",
        "prompts",
        "data",
        "preferences",
    ),
    *("lora.rank", "top_layers", "epochs", "beta", "loss_type"),
    *("batch_size", "group_size", "learning_rate", "kl.coef", "kl.target", "max_new_tokens", "temperature"),
    *("precision", "seed"),
)


def write(run: StoredRun, model: Path) -> None:
    """Writes the card into the folder `model`. `run` must end at that model's iteration."""
    base = _base_model(str(run.settings.get("model")))
    verdict = verdict_of(run)
    is_adapter = (model / "adapter_config.json").exists()
    is_reward_model = run.command == "train-reward"
    header: dict[str, Any] = {"base_model": base} if _is_on_the_hub(base) else {}
    header |= {
        "library_name": "peft" if is_adapter else "transformers",
        "pipeline_tag": "text-classification" if is_reward_model else "text-generation",
        "tags": ["rlhf"],
    }
    task = "SequenceClassification" if is_reward_model else "CausalLM"
    config = model / "config.json"
    if is_adapter:
        loader = f"AutoPeftModelFor{task}"
    elif config.exists() and "ForConditionalGeneration" in config.read_text("utf-8"):
        loader = "AutoModelForImageTextToText"
    else:
        loader = f"AutoModelFor{task}"
    settings = ((name, run.settings[name]) for name in SETTINGS if run.settings.get(name) not in (None, [], "auto"))
    parts = [
        f"---\n{yaml.safe_dump(header, sort_keys=False)}---",
        f"# {_code(_public(base))}, {PURPOSES[run.command]}",
        f"Made with the library `rlhf`, in {run.last} iterations. Load this folder with `{loader}` of "
        f"`{header['library_name']}`.",
        "## Held-out result",
        re.sub(r"[\\`*_<>\[\]!&]", r"\\\g<0>", printable(verdict.headline)),  # a judge's name may hold Markdown
        _table([(_code(fact.label), f"{fact.value} {fact.detail and f'({fact.detail})'}") for fact in verdict.facts]),
        f"The run gave warnings ({len(run.warnings)}), which are in its warnings.jsonl." if run.warnings else "",
        "## Settings",
        _table([(f"`{name}`", _code(_public(value))) for name, value in settings]),
    ]
    (model / "README.md").write_text("\n\n".join(filter(None, parts)) + "\n", "utf-8", "backslashreplace")


def _base_model(model: str) -> str:
    """If this is an earlier run's model, the one on the hub that it came from."""
    with suppress(OSError, ValueError, TypeError, IndexError, KeyError, yaml.YAMLError):
        if Path(model, MODEL_NOTE).exists():
            return str(yaml.safe_load(Path(model, "README.md").read_text("utf-8").split("---\n")[1])["base_model"])
    return model


def _is_on_the_hub(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name)) and not Path(name).exists()


def _public(value: Any) -> str:
    """A setting's value without any local path or address."""
    if isinstance(value, list):
        return ", ".join(map(_public, value))
    if isinstance(value, dict):
        return _public(value.get("spec", value.get("path", "several")))
    text = str(value)
    if "://" in text:
        return "a server"
    if ".py:" not in text and _is_on_the_hub(re.split(r"[#:]", text)[0]) and not PureWindowsPath(text).drive:
        return text
    path = PureWindowsPath(text)  # this splits at both kinds of slash
    return f"{path.parent.name}/model" if path.name == "model" else path.name


def _code(text: str) -> str:
    return "`" + printable(text).replace("`", "'").replace("|", r"\|") + "`"


def _table(rows: list[tuple[str, str]]) -> str:
    return "\n".join(["| | |", "|---|---|", *(f"| {name} | {value.strip()} |" for name, value in rows)]) if rows else ""
