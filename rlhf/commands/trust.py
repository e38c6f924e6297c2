"""A run folder from elsewhere is data. What only it names is not run, contacted or read until the user allows that."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from rlhf.config.base import as_list
from rlhf.errors import UsageError
from rlhf.rewards.specs import is_url
from rlhf.utils.specs import is_description, is_spec

NAMING_CODE = ("reward", "evaluation.judges", "evaluation.evaluators", "connectors", "tools", "environment")
# Our own, whose kwargs name no file, address or variable.
HARMLESS = re.compile(
    r"rlhf:(ClipReward|LengthPenalty|MeanStdFilter|PromptTemplate|StripReasoning|Truncate)"
    r"|reward_models\.(length:(brevity|near_length)|maths:correct|valid_json:ValidJSON"
    r"|text:(Regex|exact_match|similarity|repetition))"
)


def requests_in(settings: Mapping[str, Any]) -> Iterator[str]:
    """What these settings of a run would have us do, besides loading safetensors."""
    for name in NAMING_CODE:
        for entry in as_list(settings.get(name)):
            spec = entry.get("spec") if isinstance(entry, Mapping) else entry
            options = entry.get("kwargs") if isinstance(entry, Mapping) else None
            if is_url(spec):
                variable = options.get("token_env") if isinstance(options, Mapping) else None
                token = f", with the token in the variable {variable!r:.80}" if variable else ""
                yield f"send prompts and completions to {spec!r:.200}{token} ({name})"
            elif not _is_data(spec, is_reward=name in ("reward", "evaluation.judges")):
                yield f"run {spec!r:.200}{f' with {options!r:.200}' if options else ''} ({name})"


def _is_data(spec: Any, is_reward: bool) -> bool:
    if not isinstance(spec, str):
        return False
    names_a_model = is_reward and ("#" in spec or not is_spec(spec))
    return names_a_model or is_description(spec) or bool(HARMLESS.fullmatch(spec))


def refusal(run: str, requests: list[str]) -> UsageError:
    return UsageError(
        f"'{run}' is not known to be a run of your own, unchanged, and it asks to {'; '.join(requests)}. If you trust "
        "it, set trust_remote_code. Or give those settings yourself."
    )
