"""The settings that depend on how a run was launched, and those on which its processes must agree."""

from pathlib import Path
from typing import Any

from rlhf.config.training import FolderSettings
from rlhf.errors import UsageError
from rlhf.runtime.processes import Runtime
from rlhf.session.run_folder import fresh_output

# Paths may differ between machines, since what they lead to is compared.
EACH_PROCESS_MAY_CHOOSE = (
    "model",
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
    compared = {name: value for name, value in values.items() if name not in EACH_PROCESS_MAY_CHOOSE}
    first, *others = runtime.gather(lambda: compared)
    for rank, other in enumerate(others, 1):
        if name := next((name for name in first if other[name] != first[name]), None):
            raise UsageError(
                f"Processes 0 and {rank} differ in their {name}: {first[name]!r:.80} and {other[name]!r:.80}. "
                "Give every process the same settings, and seed whatever makes the data or the model."
            )


def launch_settings(settings: FolderSettings, runtime: Runtime) -> dict[str, Any]:
    """Collective: the settings that are left to the machine, resolved."""
    output = str(Path(settings.output or runtime.on_main(fresh_output)).resolve())
    return {"output": output, "device": runtime.device.type, "precision": runtime.precision}
