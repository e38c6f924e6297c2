from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, StrictInt

from rlhf.settings import Settings, as_list


class FormatSettings(Settings):
    prompt_format: Literal["auto", "chat", "text"] = "auto"
    """Whether prompts go through the chat template. `auto` is `chat` where the tokenizer has one."""
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Passed to the chat template, such as `{"enable_thinking": false}`."""


class EnvSettings(FormatSettings):
    max_new_tokens: int = Field(default=64, gt=0)
    """The longest completion."""
    max_prompt_tokens: int | None = Field(default=None, gt=0)
    """Longer prompts lose their beginning. If unset, a prompt that does not fit the model is an error."""
    stop: Annotated[list[StrictInt | str], BeforeValidator(as_list)] = Field(default_factory=list)
    """Strings, or token ids, that end a completion, besides the model's own stop tokens."""
