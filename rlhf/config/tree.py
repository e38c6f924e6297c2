"""`Config` joins the groups of settings into one tree. This also merges trees, and explains validation errors."""

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, ValidationError, model_validator

from rlhf.config import branching
from rlhf.config.algorithm import AlgorithmSettings
from rlhf.config.base import Settings, as_list
from rlhf.config.data import DataSettings
from rlhf.config.engine import EngineSettings
from rlhf.config.env import NO_PROMPT, TASKS, EnvSettings, TurnSettings
from rlhf.config.evaluation import EvaluationSettings
from rlhf.config.hooks import HookEntry, HookSettings
from rlhf.config.model import MODELS, PolicySettings
from rlhf.config.other_libraries import advice_on
from rlhf.config.rewards import RewardEntry, RewardSettings, with_entry_settings
from rlhf.config.runtime import RuntimeSettings
from rlhf.config.training import LearnerSettings, RunSettings
from rlhf.errors import UsageError, suggestion
from rlhf.redaction import MASK, is_masked, masked
from rlhf.utils.specs import is_description

SettingsClass = TypeVar("SettingsClass", bound=Settings)


class Tree(Settings):
    """All the settings of a command, nested or by dotted names."""

    command: ClassVar[str] = "train"

    def __init__(self, **settings: Any) -> None:
        if settings.get("branch_from") and not settings.keys() >= type(self).model_fields.keys():
            settings = _with_parents_settings(dotted(settings), type(self))
        settings = with_entry_settings(settings) if "reward" in type(self).model_fields else settings
        masked(settings_with_keywords(settings))  # registers the secrets, so that no validation error quotes one
        try:
            super().__init__(**merged(settings))
        except ValidationError as error:
            raise UsageError(explain(error, type(self))) from None

    @model_validator(mode="after")
    def _has_no_placeholders(self) -> Self:
        """Refuses the placeholders that a stored config.yaml has for in-memory objects and for secrets."""
        flat = dotted(dict(self))
        specs = [(name, entry.spec) for name in ENTRIES for entry in flat.get(name, ())]
        specs += [(name, flat[name]) for name in (*MODELS, "tokenizer") if name in flat]
        specs += [(name, flat[name].spec) for name in SINGLE_ENTRIES if isinstance(flat.get(name), HookEntry)]
        specs += [("reducers", spec) for spec in flat.get("reducers", {}).values()]
        if lost := [f"{name} {spec}" for name, spec in specs if is_description(spec)]:
            raise ValueError(
                f"What is in <brackets> was an object in memory, which a file cannot hold: {', '.join(lost)}. "
                f"Give the setting {lost[0].partition(' ')[0]} again"
            )
        if hidden := [name for name, value in settings_with_keywords(flat).items() if is_masked(value)]:
            raise ValueError(
                f"{hidden[0]} has {MASK} in place of a secret, which a run never stores. Give that setting again"
            )
        return self


# The help, the manual and config.yaml list the last base's settings first.
class Config(
    RuntimeSettings,
    HookSettings,
    RunSettings,
    AlgorithmSettings,
    LearnerSettings,
    TurnSettings,
    EnvSettings,
    RewardSettings,
    DataSettings,
    EngineSettings,
    PolicySettings,
    Tree,
):
    """Every setting of a run. It needs `model`, and an `environment` or `prompts` with a `reward` or `teacher`.

    Give a group as a dict, `kl={"coef": 0.1}`, or by dotted names, `**{"kl.coef": 0.1}`.
    """

    evaluation: EvaluationSettings = EvaluationSettings()

    @model_validator(mode="before")
    @classmethod
    def _add_placeholder_prompts(cls, values: Any) -> Any:
        if isinstance(values, dict) and values.get("environment") is not None and values.get("prompts") is None:
            return values | {"prompts": [NO_PROMPT.format(number) for number in range(TASKS)]}
        return values

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.algorithm == "distill" or self.teacher is not None:
            self._check_distillation()
        elif not self.has_reward:
            raise ValueError("The setting 'reward' is required, unless an environment gives the rewards")
        if self.max_episode_tokens is not None and self.max_episode_tokens <= self.max_new_tokens:
            raise ValueError(f"max_episode_tokens must be above max_new_tokens ({self.max_new_tokens})")
        if self.critic.warmup >= self.iterations:
            raise ValueError(f"critic.warmup ({self.critic.warmup}) must be less than iterations ({self.iterations})")
        if self.kl.target is not None and self.kl.coef == 0:
            raise ValueError("kl.target scales kl.coef, which is 0. Start kl.coef above 0")
        is_cut = self.evaluation.top_k or self.evaluation.top_p < 1
        if is_cut and isinstance(self.engine, HookEntry) and not self.evaluation.worker_count:
            raise ValueError("Your own engine knows no evaluation.top_p or top_k. Set evaluation.workers to 1")
        if self.max_staleness and self.lockstep_turns:
            raise ValueError("lockstep_turns is for exact repeats, which max_staleness rules out. Unset one of them")
        if not self.evaluation.every and (self.stop_when.reward is not None or self.stop_when.no_gain):
            raise ValueError("stop_when.reward and stop_when.no_gain need evaluations. Set evaluation.every above 0")
        return self

    def _check_distillation(self) -> None:
        if self.teacher is None:
            raise ValueError("The algorithm 'distill' needs a teacher. Give a model, or a vLLM server's URL")
        if self.algorithm != "distill":
            raise ValueError("Only the algorithm 'distill' learns from a teacher. Set algorithm to that")
        if self.reference_model is not None:
            raise ValueError("The teacher is the model that the KL is measured from. Unset reference_model")
        if self.kl.placement == "reward":
            raise ValueError("The KL from a teacher is always a term of the loss. Unset kl.placement")
        if not self.has_reward and self.missing_eos_penalty not in ("auto", 0):
            raise ValueError("missing_eos_penalty would have no effect without a reward. Remove it")
        if self.has_reward and not self.kl.coef:
            raise ValueError("Beside a reward, kl.coef is the teacher's weight, and it is 0. Raise it")
        if self.teacher_is_served and {self.temperature, self.evaluation.temperature or 1} != {1}:
            raise ValueError("A vLLM server scores tokens only at a temperature of 1. Use that, or a local teacher")
        if self.teacher_is_served and self.teacher in as_list(self.engine):
            raise ValueError("The teacher's server is also the engine, and would get the student's weights. Use two")

    @property
    def has_reward(self) -> bool:
        return bool(self.reward) or self.environment is not None


# The settings that take a list of entries, and those that take a single one.
ENTRIES: dict[str, type[BaseModel]] = {
    "reward": RewardEntry,
    "evaluation.judges": RewardEntry,
    **dict.fromkeys(("evaluation.evaluators", "connectors", "callbacks", "report_to", "tools"), HookEntry),
}
SINGLE_ENTRIES = ("algorithm", "environment", "engine")
GROUPS = {name.partition(".")[0] for name, _ in Config.leaves() if "." in name}  # the groups, such as `kl`


def _with_parents_settings(given: dict[str, Any], tree: type[Tree]) -> dict[str, Any]:
    checkpoint, folder, stored = branching.stored_for_branch(given, tree.command)
    return branching.inherited(given, folder, stored, dotted(stored)) | given | {"branch_from": str(checkpoint)}


def settings_with_keywords(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings that may hold the user's keyword arguments, and so secrets, with each entry as a dict."""
    flat = dotted(settings)
    entries = {
        name: [dict(entry) if isinstance(entry, BaseModel) else entry for entry in as_list(flat[name])]
        for name in (*ENTRIES, *SINGLE_ENTRIES)
        if name in flat
    }
    teacher = flat.get("teacher")  # its URL may hold a password
    others = {"teacher": teacher if isinstance(teacher, str) else None}
    return entries | others | {"chat_template_kwargs": flat.get("chat_template_kwargs")}


def merged(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Merges layers of settings, dotted or nested, into one nested dict. A later layer wins, setting by setting."""
    tree: dict[str, Any] = {}
    for name, value in (item for layer in layers for item in dotted(layer).items()):
        branch, dot, leaf = name.partition(".")
        if dot and branch in GROUPS and isinstance(tree.setdefault(branch, {}), dict):
            tree[branch][leaf] = value
        else:
            tree[name] = value
    return tree


def dotted(tree: Mapping[str, Any]) -> dict[str, Any]:
    """Flattens the groups, so that `{"kl": {"coef": 1}}` becomes `{"kl.coef": 1}`."""
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        if name in GROUPS and (value is None or isinstance(value, Mapping | BaseModel)):
            flat |= {f"{name}.{leaf}": inner for leaf, inner in dict(value or {}).items()}
        else:
            flat[str(name)] = value
    return flat


def unknown_setting(name: str, program: str = "rlhf train", known: Iterable[str] = ()) -> str:
    """Returns the message for a setting that does not exist, with the likeliest one that does."""
    names = list(known) or [leaf for leaf, _ in Config.leaves()]
    same_leaf = [leaf for leaf in names if leaf.endswith(f".{name}") or name.endswith(f".{leaf}")]
    same_leaf[:0] = [leaf for leaf in names if "." in name and leaf in (f"{name}s", name.removesuffix("s"))]
    hint = f" Did you mean '{same_leaf[0]}'?" if same_leaf else suggestion(name, names)
    return f"There is no setting '{name}'.{advice_on(name, names) or hint} `{program} --help` lists them."


def validated(kind: type[SettingsClass], values: Mapping[str, Any], program: str) -> SettingsClass:
    """Builds settings that are no `Tree`, with the same messages for a mistake."""
    for name in values:
        if name not in kind.model_fields:
            raise UsageError(unknown_setting(name, program, kind.model_fields))
    try:
        return kind(**values)
    except ValidationError as error:
        raise UsageError(explain(error)) from None


def explain(error: ValidationError, tree: type[Tree] = Config) -> str:
    """Describes the first validation error. A misspelt name comes first, since it also makes the right one missing."""
    problem = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
    path = [str(part) for part in problem["loc"]]
    name = ".".join(path[: 2 if path[:1] and path[0] in GROUPS else 1])
    inside = path[name.count(".") + 1 :]  # in a list of entries, the index and then the key
    if name in ENTRIES and len(inside) > 1:
        entry = f"{name}[{inside[0]}]"
        key = inside[1]
        keys = list(ENTRIES[name].model_fields)
        if problem["type"] == "extra_forbidden":
            hint = suggestion(key, keys) or " Put the arguments of its function or class in 'kwargs'."
            return f"{entry} has no setting '{key}'.{hint} It takes {keys}."
        if key == "spec" and problem["type"] == "missing":
            return f"{entry} has no 'spec'. Add that."
        if key == "spec":
            return f"The reward {problem['input']!r:.60} is neither a callable nor a spec. Give one of those."
        name = f"{entry}.{key}"
    if name in SINGLE_ENTRIES and len(path) > 1:
        return f"'{name}' is a spec, or a mapping of 'spec' and 'kwargs'. Its '{path[1]}' is wrong: {problem['msg']}."
    match problem["type"]:
        case "extra_forbidden":
            return unknown_setting(name, f"rlhf {tree.command}", dict(tree.leaves()))
        case "missing":
            *others, last = (leaf for leaf, field in tree.leaves() if field.is_required() or leaf == "reward")
            return f"The setting '{name}' is required. A run needs {', '.join(others)} and {last}."
        case "value_error":
            return f"{problem['ctx']['error']}."
        case "model_type":
            leaves = [leaf for leaf, _ in tree.leaves() if leaf.startswith(f"{name}.")]
            return f"'{name}' is a group of settings, not {problem['input']!r:.60}. Set one of {leaves}."
    return f"The setting '{name}' cannot be {problem['input']!r:.60}. {problem['msg'].replace('Input', 'It', 1)}."
