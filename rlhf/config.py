"""The tree of settings. Each component's part is defined beside it, in its `settings.py`."""

from collections.abc import Iterable, Mapping
from typing import Any, Self

from pydantic import BaseModel, ValidationError, model_validator
from pydantic.fields import Field

from rlhf.algorithms.settings import AlgorithmSettings
from rlhf.data.settings import DataSettings
from rlhf.env.settings import EnvSettings
from rlhf.errors import UsageError, suggestion
from rlhf.evaluation.settings import EvaluationSettings
from rlhf.policy.settings import PolicySettings
from rlhf.rewards.settings import RewardEntry, RewardSettings
from rlhf.runtime.settings import RuntimeSettings
from rlhf.training.settings import LearnerSettings, RunSettings


# The last base's settings are listed first.
class Config(
    RuntimeSettings,
    RunSettings,
    AlgorithmSettings,
    LearnerSettings,
    EnvSettings,
    RewardSettings,
    DataSettings,
    PolicySettings,
):
    """Every setting of a run. Only `model`, `prompts` and `reward` are required.

    Give a branch as a dict, `kl={"coef": 0.1}`, or by dotted names, `**{"kl.coef": 0.1}`.
    """

    evaluation: EvaluationSettings = Field(default_factory=EvaluationSettings)

    def __init__(self, **settings: Any) -> None:
        try:
            super().__init__(**merged(settings))
        except ValidationError as error:
            raise UsageError(explain(error)) from None

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.critic.warmup >= self.iterations:
            raise ValueError(f"critic.warmup ({self.critic.warmup}) must be less than iterations ({self.iterations})")
        if self.kl.target is not None and self.kl.coef == 0:
            raise ValueError("kl.target scales kl.coef, which is 0. Start kl.coef above 0")
        if any(_is_description(value) for value in (self.model, self.tokenizer, *(e.spec for e in self.reward))):
            raise ValueError(
                "A model, tokenizer or reward in <brackets> was an object in memory, which a file cannot hold. "
                "Give it again, with --model, --tokenizer or --reward"
            )
        return self


BRANCHES = {name.partition(".")[0] for name, _ in Config.leaves() if "." in name}


def merged(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Settings, dotted or nested, as one nested dict. A later layer wins, setting by setting."""
    tree: dict[str, Any] = {}
    for name, value in (item for layer in layers for item in dotted(layer).items()):
        branch, dot, leaf = name.partition(".")
        if dot and branch in BRANCHES and isinstance(tree.setdefault(branch, {}), dict):
            tree[branch][leaf] = value
        else:
            tree[name] = value
    return tree


def dotted(tree: Mapping[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        if name in BRANCHES and (value is None or isinstance(value, Mapping | BaseModel)):
            flat |= {f"{name}.{leaf}": inner for leaf, inner in dict(value or {}).items()}
        else:
            flat[str(name)] = value
    return flat


def _is_description(value: Any) -> bool:
    return isinstance(value, str) and value.startswith("<") and value.endswith(">")


def unknown_setting(name: str, program: str = "rlhf train", own_flags: Iterable[str] = ()) -> str:
    names = [*(leaf for leaf, _ in Config.leaves()), *own_flags]
    same_leaf = [leaf for leaf in names if leaf.endswith(f".{name}") or name.endswith(f".{leaf}")]
    hint = f" Did you mean '{same_leaf[0]}'?" if same_leaf else suggestion(name, names)
    return f"There is no setting '{name}'.{hint} `{program} --help` lists them."


def explain(error: ValidationError) -> str:
    """One sentence for the first fault. A misspelt name comes first, since it also makes the right one missing."""
    fault = min(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
    path = [str(part) for part in fault["loc"]]
    name = ".".join(path[: 2 if path[:1] and path[0] in BRANCHES else 1])
    if path[:1] == ["reward"] and len(path) > 2:
        name = f"reward[{path[1]}].{path[2]}"
        if fault["type"] == "extra_forbidden":
            keys = list(RewardEntry.model_fields)
            return f"A reward has no setting '{path[2]}'.{suggestion(path[2], keys)} It takes {keys}."
        if path[2] == "spec" and fault["type"] != "missing":
            return f"The reward {fault['input']!r:.60} is neither a callable nor a spec. Give one of those."
    match fault["type"]:
        case "extra_forbidden":
            return unknown_setting(name)
        case "missing":
            return f"The setting '{name}' is required. A run needs model, prompts and reward."
        case "value_error":
            return f"{fault['ctx']['error']}."
        case "model_type":
            leaves = [leaf for leaf, _ in Config.leaves() if leaf.startswith(f"{name}.")]
            return f"'{name}' is a group of settings, not {fault['input']!r:.60}. Set one of {leaves}."
    return f"The setting '{name}' cannot be {fault['input']!r:.60}. {fault['msg'].replace('Input', 'It', 1)}."
