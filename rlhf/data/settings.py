from typing import Annotated, Any

from rlhf.settings import PathAsText, Settings


class DataSettings(Settings):
    prompts: Annotated[Any, PathAsText]
    """A JSON Lines file, a `datasets.Dataset`, or a list of strings, conversations or rows."""
    eval_prompts: Annotated[Any, PathAsText] = None
    """Held-out prompts, in the same forms. Without them, a tenth of `prompts` (at most 256) is held out."""
    prompt_column: str | None = None
    """The column that holds the prompt, if it is not `prompt` or `messages`."""
