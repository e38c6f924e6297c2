from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, StrictInt

from rlhf.config.base import MayChange, Settings, as_entry, as_list
from rlhf.config.hooks import HookEntries, HookEntry

# Without `prompts`, an environment makes up its tasks from their seeds. These rows stand for them.
NO_PROMPT, TASKS = "task {} of the environment", 1000


class TemplateSettings(Settings):
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Passed to the chat template, such as `{"enable_thinking": false}`. A row's own column of that name wins."""
    system_prompt: str | None = Field(default=None, min_length=1)
    """The system message of every prompt that has none of its own."""


class FormatSettings(TemplateSettings):
    prompt_format: Literal["auto", "chat", "text"] = "auto"
    """Whether prompts go through the chat template. `auto` is `chat` where the tokenizer has one."""


class EnvSettings(FormatSettings):
    max_new_tokens: int = Field(default=64, gt=0)
    """The longest completion."""
    max_prompt_tokens: int | None = Field(default=None, gt=0)
    """Longer prompts lose their beginning. If unset, a prompt that does not fit the model is an error."""
    stop: Annotated[list[StrictInt | str], BeforeValidator(as_list)] = Field(default_factory=list)
    """Strings, or token ids, that end a completion, besides the model's own stop tokens."""


class TurnSettings(Settings):
    environment: Annotated[
        HookEntry | None, BeforeValidator(lambda value: value if value is None else as_entry(value))
    ] = None
    """A class with `reset` and `step`, as in Gymnasium, or a function that makes one, a spec, or `{spec, kwargs}`."""
    tools: HookEntries = Field(default_factory=list)
    """Typed functions that the model may call."""
    max_turns: int = Field(default=8, gt=0)
    """With an environment or tools, an episode is truncated after this many turns of the policy."""
    max_episode_tokens: int | None = Field(default=None, gt=0)
    """And it is when another turn might take it past this many tokens in all. By default, the model's context."""
    step_timeout: MayChange[float | None] = Field(default=None, gt=0)
    """Seconds for one call of an environment or a tool, after which the episode is invalid."""
    step_concurrency: MayChange[int] = Field(default=64, gt=0)
    """How many episodes of a process may be in such a call at once. With 1 and no time-out, there are no threads."""

    @property
    def has_turns(self) -> bool:
        return self.environment is not None or bool(self.tools)
