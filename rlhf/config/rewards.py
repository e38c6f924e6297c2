"""The settings of the rewards, and of the reward server."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeFloat, PositiveFloat, PositiveInt

from rlhf.config.base import FINGERPRINTED, MayChange, Settings, as_entries
from rlhf.episode import ENVIRONMENT
from rlhf.errors import UsageError, suggestion
from rlhf.utils.specs import is_spec, is_url, name_of


def _valid_device(device: str) -> str:
    if not re.fullmatch(r"auto|offload|cpu|mps|cuda:\d+", device):
        raise ValueError(f"reward_device cannot be {device!r:.60}. Give auto, offload, cpu, or a GPU such as cuda:1")
    return device


def _number_or_auto(value: Any) -> Any:
    with suppress(TypeError, ValueError):
        if value == "auto" or float(value) >= 0:
            return value
    raise ValueError(f"missing_eos_penalty cannot be {value!r:.60}. Give a number from 0 up, or auto")


class RewardEntry(Settings):
    spec: str | Callable[..., Any]
    """A callable, `file.py:function`, `package.module:function`, a reward model (`NAME`, `NAME#LABEL`), or a URL."""
    name: str | None = None
    """The name in its metrics. By default, the function's or the label's name."""
    weight: float = 1.0
    """Its weight in an episode's score, which is the weighted sum of the rewards that apply."""
    kwargs: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments for each call, or for the class or factory that makes the reward."""
    columns: dict[str, str] = Field(default_factory=dict)
    """Maps keyword arguments to the data columns that are passed as them, such as `{"solution": "answer"}`."""
    messages: bool | None = None
    """Pass prompts and completions as lists of messages. By default, true if any prompt is a conversation."""
    timeout: MayChange[PositiveFloat | None] = None
    """The time-out in seconds for one call. Its episodes are then retried singly, and are invalid if that times out."""
    concurrency: MayChange[PositiveInt | None] = None
    """How many concurrent calls a batch is split into. By default 1, or 16 single completions if async or remote."""


RewardEntries = Annotated[list[RewardEntry], BeforeValidator(as_entries)]


def is_entry_setting(name: str) -> bool:
    """Whether the name has the form reward.NAME.SETTING."""
    return name.startswith("reward.") and name.count(".") > 1


def default_name(spec: Any) -> str:
    """The name of a reward that was given none: its function's, its label, its model's or its server's."""
    if not isinstance(spec, str):
        return name_of(spec)
    if is_url(spec):
        return urlsplit(spec).hostname or ""
    model, _, label = spec.partition("#")
    return label or (re.split("[:.]", spec)[-1] if is_spec(spec) else Path(model).name)


def with_entry_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Moves each reward.NAME.SETTING into the entry of that name, or of that number from 0."""
    others = {name: value for name, value in settings.items() if not is_entry_setting(name)}
    if len(others) == len(settings):
        return others
    entries = [dict(entry) for entry in as_entries(settings.get("reward"))]
    names: list[str] = []
    for entry in entries:
        names.append(unique_name(entry.get("name") or default_name(entry.get("spec")), names))
    for setting in filter(is_entry_setting, settings):
        name, _, key = setting.removeprefix("reward.").rpartition(".")
        numbers = {str(number): number for number in range(len(names))} | dict(zip(names, count()))
        if name not in numbers:
            raise UsageError(f"'{setting}' names no reward.{suggestion(name, names)} The rewards are {names}.")
        entries[numbers[name]][key] = settings[setting]
    return others | {"reward": entries}


def unique_name(name: str, earlier: Sequence[str]) -> str:
    return f"{name}_{len(earlier) + 1}" if name in (*earlier, ENVIRONMENT) else name


class RewardSettings(Settings):
    reward: RewardEntries = Field(default_factory=list)
    """A callable, a spec of one, a reward model, a URL, or a list. Needed without `environment` or `teacher`."""
    reward_device: MayChange[Annotated[str, AfterValidator(_valid_device)]] = "auto"
    """Where reward models run: `auto` (the policy's device), `offload` (there, a block at a time), `cpu`, `cuda:1`."""
    on_invalid_reward: Annotated[Literal["auto", "floor", "exclude", "raise"], FINGERPRINTED] = "auto"
    """How to treat an episode without a finite score. `auto`: the lowest score, unless the policy is not to blame."""
    invalid_reward_patience: MayChange[PositiveInt | None] = 3
    """Stop after this many iterations in a row with over half of the episodes invalid. null: never."""
    missing_eos_penalty: Annotated[NonNegativeFloat | Literal["auto"], BeforeValidator(_number_or_auto)] = "auto"
    """Subtracted from a completion that `max_new_tokens` cuts off. `auto`: for chat under a reward model, else 0."""


class ServerSettings(Settings):
    """The flags that only `rlhf serve-reward` has."""

    host: str = "127.0.0.1"
    """The address to listen on. With 0.0.0.0 other machines can reach it, and it needs `token_env`."""
    port: int = Field(default=8000, ge=0, lt=2**16)
    """The port to listen on. 0 takes any free one."""
    token_env: str | None = None
    """The environment variable that holds the bearer token which each request must send."""
    allow_no_token: bool = False
    """Listen beyond loopback without a token. Whoever can reach the port can then run the reward on any text."""
    max_request_mb: PositiveFloat = 32
    """Requests of more megabytes than this are refused."""
    max_request_episodes: PositiveInt = 16384
    """Requests with more episodes than this are refused."""
    batch_size: PositiveInt = 256
    """Queued requests are batched up to this many completions. A larger request is split."""
    micro_batch_tokens: PositiveInt = 4096
    """The most tokens in one forward pass of a reward model."""
    trust_remote_code: bool = False
    """Run code that comes with a reward model."""
