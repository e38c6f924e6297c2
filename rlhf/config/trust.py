"""Treats a stranger's run folder as data: the code, URLs and files that it names need the user's consent."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import TypeAdapter, ValidationError

from rlhf.config.base import as_list
from rlhf.config.engine import ADDRESS, LOCAL, VLLM
from rlhf.errors import UsageError
from rlhf.utils.specs import is_description, is_spec, is_url

SETTINGS_WITH_CODE = (
    *("reward", "evaluation.judges", "evaluation.evaluators", "connectors", "tools", "environment"),
    *("callbacks", "algorithm", "engine", "report_to", "reducers"),
)
BUILT_IN = ("ppo", "grpo", "rloo", "distill", LOCAL, "tensorboard")  # the other trackers send the metrics away
# These built-in specs need no consent, since their kwargs name no file, address or environment variable.
HARMLESS = re.compile(
    r"rlhf:(ClipReward|LengthPenalty|MeanStdFilter|PromptTemplate|StripReasoning|Truncate)"
    r"|reward_models\.(length:(brevity|near_length)|maths:correct|valid_json:ValidJSON"
    r"|text:(Regex|exact_match|similarity|repetition))"
)


def is_given(settings: Mapping[str, Any]) -> bool:
    """Whether the user has set trust_remote_code. As a flag it is text, and 'false' must not pass for true."""
    value = settings.get("trust_remote_code", False)
    try:
        return TypeAdapter(bool).validate_python(value)
    except ValidationError:
        raise UsageError(f"The setting 'trust_remote_code' cannot be {value!r:.60}. Give true or false.") from None


def requests_in(settings: Mapping[str, Any]) -> Iterator[str]:
    """Describes each thing that a run's settings would do and that needs consent. Loading safetensors does not."""
    if ADDRESS.fullmatch(str(teacher := settings.get("teacher"))):
        yield f"send prompts and completions to {teacher!r:.200}, with any key in VLLM_API_KEY (teacher)"
    for name in SETTINGS_WITH_CODE:
        value = settings.get(name)
        for entry in value.values() if name == "reducers" and isinstance(value, Mapping) else as_list(value):
            fields = entry if isinstance(entry, Mapping) else {"spec": entry}
            spec = fields.get("spec")
            options = fields.get("kwargs")
            if is_url(spec):
                variable = options.get("token_env") if isinstance(options, Mapping) else None
                token = f", with the token in the variable {variable!r:.80}" if variable else ""
                yield f"send prompts and completions to {spec!r:.200}{token} ({name})"
            elif spec == VLLM:
                yield f"run {settings.get('vllm.executable')!r:.200} with {settings.get('vllm.flags')!r:.200} ({name})"
            elif not _is_harmless(spec, is_reward=name in ("reward", "evaluation.judges")):
                yield f"run {spec!r:.200}{f' with {options!r:.200}' if options else ''} ({name})"


def _is_harmless(spec: Any, is_reward: bool) -> bool:
    if not isinstance(spec, str):
        return False
    names_a_model = is_reward and ("#" in spec or not is_spec(spec))
    return names_a_model or spec in BUILT_IN or is_description(spec) or bool(HARMLESS.fullmatch(spec))


def refusal(run: str, requests: list[str]) -> UsageError:
    return UsageError(
        f"'{run}' is not known to be a run of your own, unchanged, and it asks to {'; '.join(requests)}. If you trust "
        "it, set trust_remote_code. Or give those settings yourself."
    )
