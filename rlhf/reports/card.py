"""This writes the model card, README.md. It may be uploaded, so it holds no local path, address or kwargs."""

import re
from pathlib import Path
from typing import Any

import yaml

from rlhf.metrics.console import printable
from rlhf.reports.lineage import Lineage, whose_before
from rlhf.reports.public import is_on_the_hub, public
from rlhf.reports.run import StoredRun
from rlhf.reports.verdict import verdict_of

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


def write(run: StoredRun, lineage: Lineage, model: Path) -> None:
    """Writes the card into the folder `model`. `run` must end at that model's iteration."""
    base = lineage.base
    verdict = verdict_of(run)
    is_adapter = (model / "adapter_config.json").exists()
    is_reward_model = run.command == "train-reward"
    header: dict[str, Any] = {"base_model": base} if is_on_the_hub(base) else {}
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
        f"# {_code(base)}, {PURPOSES[run.command]}",
        f"Made with the library `rlhf`, in {run.last} iterations. Load this folder with `{loader}` of "
        f"`{header['library_name']}`.",
        "## Held-out result",
        _escaped(verdict.headline),
        _table([(_code(fact.label), f"{fact.value} {fact.detail and f'({fact.detail})'}") for fact in verdict.facts]),
        f"The run gave warnings ({len(run.warnings)}), which are in its warnings.jsonl." if run.warnings else "",
        _escaped(whose_before(lineage)),
        "## Lineage",
        f"From {_code(base)}, in this order:",
        "\n".join(
            f"{number}. {_code(stage.run)}: {_code(stage.method)} on {_code(stage.data)}, iterations "
            f"{_escaped(stage.iterations)}. {_escaped(stage.result)}"
            for number, stage in enumerate(lineage.stages, 1)
        ),
        "## Settings",
        _table([(f"`{name}`", _code(public(value))) for name, value in settings]),
    ]
    (model / "README.md").write_text("\n\n".join(filter(None, parts)) + "\n", "utf-8", "backslashreplace")


def _escaped(text: str) -> str:
    """A name in it may hold Markdown."""
    return re.sub(r"[\\`*_<>\[\]!&]", r"\\\g<0>", printable(text))


def _code(text: str) -> str:
    return "`" + printable(text).replace("`", "'").replace("|", r"\|") + "`"


def _table(rows: list[tuple[str, str]]) -> str:
    return "\n".join(["| | |", "|---|---|", *(f"| {name} | {value.strip()} |" for name, value in rows)]) if rows else ""
