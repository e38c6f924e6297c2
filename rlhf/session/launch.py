"""Resolves the settings that depend on how a run was launched, and checks that its ranks agree on the others."""

from pathlib import Path
from typing import Any

from rlhf.config.model import MODELS
from rlhf.config.training import FolderSettings
from rlhf.errors import UsageError
from rlhf.runtime.processes import Runtime
from rlhf.session.run_folder import fresh_output

# Paths may differ between machines, since their contents are compared by fingerprint.
MAY_DIFFER_BY_RANK = (
    *MODELS,
    "tokenizer",
    "chat_template",
    "eval_prompts",
    "eval_data",
    "eval_preferences",
    "reward",
    "environment",
    "tools",
    "cpu_threads",
    "sampler_memory_gb",
    "progress",
    "report_to",
    "engine",
)


def require_same_on_all_ranks(values: dict[str, Any], runtime: Runtime) -> None:
    """Collective: raises a UsageError that names the first value on which two ranks differ."""
    compared = {name: value for name, value in values.items() if name not in MAY_DIFFER_BY_RANK}
    compared |= {"device": runtime.device.type, "precision": runtime.precision}
    first, *others = runtime.gather(lambda: compared)
    for rank, other in enumerate(others, 1):
        for name in first:
            if other[name] != first[name]:
                raise UsageError(
                    f"Processes 0 and {rank} differ in their {name}: {first[name]!r:.80} and {other[name]!r:.80}. "
                    "Give every process the same settings, and seed whatever makes the data or the model."
                )


def launch_settings(settings: FolderSettings, runtime: Runtime) -> dict[str, Any]:
    """Collective: returns the resolved `output`, `device` and `precision`."""
    output = str(Path(settings.output or runtime.on_main(fresh_output)).resolve())
    return {"output": output, "device": runtime.device.type, "precision": runtime.precision}
