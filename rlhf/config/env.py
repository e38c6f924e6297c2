"""The settings of an episode: the prompt's format, length limits, tools and the environment."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt, StrictInt

from rlhf.config.base import MayChange, Settings, as_entry, as_list
from rlhf.config.hooks import HookEntries, HookEntry

# Without `prompts`, an environment generates each task from its seed. These placeholder prompts stand for the tasks.
NO_PROMPT = "task {} of the environment"
TASKS = 1000


class TemplateSettings(Settings):
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Arguments of the chat template, such as `{"enable_thinking": false}`. A column of this name overrides them."""
    system_prompt: str | None = Field(default=None, min_length=1)
    """The system message of every prompt that has none of its own."""


class FormatSettings(TemplateSettings):
    prompt_format: Literal["auto", "chat", "text"] = "auto"
    """Whether prompts go through the chat template. `auto` is `chat` where the tokenizer has one."""


class EnvSettings(FormatSettings):
    max_new_tokens: PositiveInt = 64
    """The most tokens in a completion."""
    max_prompt_tokens: PositiveInt | None = None
    """Longer prompts are truncated from the left. If unset, a prompt that does not fit the model is an error."""
    stop: Annotated[list[StrictInt | str], BeforeValidator(as_list)] = Field(default_factory=list)
    """Strings, or token ids, that end a completion, besides the model's own stop tokens."""


class TurnSettings(Settings):
    environment: Annotated[HookEntry, BeforeValidator(as_entry)] | None = None
    """A class with `reset` and `step` as in Gymnasium, a function that makes one, a spec, or `{spec, kwargs}`."""
    tools: HookEntries = Field(default_factory=list)
    """Typed functions that the model may call."""
    max_turns: PositiveInt = 8
    """With an environment or tools, an episode is truncated after this many turns of the policy."""
    max_episode_tokens: PositiveInt | None = None
    """An episode is truncated if another turn could take it past this many tokens. By default, the context length."""
    step_timeout: MayChange[PositiveFloat | None] = None
    """The time-out in seconds for one call of an environment or a tool. An episode that exceeds it is invalid."""
    step_concurrency: MayChange[PositiveInt] = 64
    """The most environment or tool calls at once in each process. With 1 and no time-out, no threads are used."""
    lockstep_turns: MayChange[bool] = False
    """Sample a turn only once every episode has its reply. That is slower, but a run then repeats bit for bit."""

    @property
    def has_turns(self) -> bool:
        return self.environment is not None or bool(self.tools)
