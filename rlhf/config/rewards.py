"""The settings of the rewards, and of the reward server."""

import re
from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeFloat, PositiveFloat, PositiveInt

from rlhf.config.base import FINGERPRINTED, MayChange, Settings, as_entries


def _valid_device(device: str) -> str:
    if not re.fullmatch(r"auto|offload|cpu|mps|cuda:\d+", device):
        raise ValueError(f"reward_device cannot be {device!r:.60}. Give auto, offload, cpu, or a GPU such as cuda:1")
    return device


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


class RewardSettings(Settings):
    reward: RewardEntries = Field(default_factory=list)
    """A callable, a spec of one, a reward model, a URL, or a list. Needed without `environment` or `teacher`."""
    reward_device: MayChange[Annotated[str, AfterValidator(_valid_device)]] = "auto"
    """Where reward models run: `auto` (the policy's device), `offload` (there, a block at a time), `cpu`, `cuda:1`."""
    on_invalid_reward: Annotated[Literal["auto", "floor", "exclude", "raise"], FINGERPRINTED] = "auto"
    """How to treat an episode without a finite score. `auto`: the lowest score, unless the policy is not to blame."""
    invalid_reward_patience: MayChange[PositiveInt | None] = 3
    """Stop after this many iterations in a row with over half of the episodes invalid. null: never."""
    missing_eos_penalty: NonNegativeFloat = 0.0
    """Subtracted from the score of a completion that reaches `max_new_tokens` without stopping."""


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
