import re
from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from rlhf.config.base import FINGERPRINTED, MayChange, Settings, as_entries


def _names_a_place(where: str) -> str:
    if not re.fullmatch(r"auto|offload|cpu|mps|cuda:\d+", where):
        raise ValueError(f"reward_device cannot be {where!r:.60}. Give auto, offload, cpu, or a GPU such as cuda:1")
    return where


class RewardEntry(Settings):
    spec: str | Callable[..., Any]
    """A callable, `file.py:function`, `package.module:function`, a reward model (`NAME`, `NAME#LABEL`), or a URL."""
    name: str | None = None
    """What its metrics are called. By default, the function's or the label's name."""
    weight: float = 1.0
    """The score of an episode is the weighted sum of the rewards that apply to it."""
    kwargs: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments for each call, or for the class or factory that makes the reward."""
    columns: dict[str, str] = Field(default_factory=dict)
    """Keyword → the column of the data to pass under it, such as `{"solution": "answer"}`."""
    messages: bool | None = None
    """Whether prompts and completions are lists of messages. By default, if any prompt is a conversation."""
    timeout: MayChange[float | None] = Field(default=None, gt=0)
    """Seconds for one call, after which its episodes are tried again singly, and are invalid if that is too slow."""
    concurrency: MayChange[int | None] = Field(default=None, gt=0)
    """Calls at once. A batch is split into as many. By default 1, or 16 single completions if async or remote."""


RewardEntries = Annotated[list[RewardEntry], BeforeValidator(as_entries)]


class RewardSettings(Settings):
    reward: RewardEntries = Field(default_factory=list)
    """A callable, a spec of one, a reward model, a URL, or a list of those. It is required without `environment`."""
    reward_device: MayChange[Annotated[str, AfterValidator(_names_a_place)]] = "auto"
    """Where reward models run. `auto`: beside the policy. `offload`: there, a block at a time. Or `cpu`, `cuda:1`."""
    on_invalid_reward: Annotated[Literal["auto", "floor", "exclude", "raise"], FINGERPRINTED] = "auto"
    """What an episode without a finite score gets. `auto`: the lowest score, unless it cannot be to blame."""
    invalid_reward_patience: MayChange[int | None] = Field(default=3, gt=0)
    """Stop after this many iterations in a row with over half of the episodes invalid. null: never."""
    missing_eos_penalty: float = Field(default=0.0, ge=0)
    """Taken from the score of a completion that reaches `max_new_tokens` without stopping."""


class ServerSettings(Settings):
    """The flags that only `rlhf serve-reward` has."""

    host: str = "127.0.0.1"
    """The address to listen on. With 0.0.0.0 other machines can reach it, and it needs `token_env`."""
    port: int = Field(default=8000, ge=0, lt=2**16)
    """0 takes any free one."""
    token_env: str | None = None
    """The environment variable with the token that each request must bear."""
    allow_no_token: bool = False
    """Listen beyond loopback without a token. Whoever can reach the port can then run the reward on any text."""
    max_request_mb: float = Field(default=32, gt=0)
    """Larger requests are refused."""
    max_request_episodes: int = Field(default=16384, gt=0)
    """Requests with more are refused."""
    batch_size: int = Field(default=256, gt=0)
    """Waiting requests are scored together, until they hold this many completions. A larger one is split."""
    micro_batch_tokens: int = Field(default=4096, gt=0)
    """The most tokens in one pass of a reward model."""
    trust_remote_code: bool = False
    """Run code that comes with a reward model."""
