from pydantic import Field

from rlhf.settings import Settings


class EvaluationSettings(Settings):
    every: int = Field(default=20, ge=0)
    """Evaluate every N iterations, and before the first and after the last. 0: never."""
    greedy: bool = False
    """Take the likeliest token instead of sampling."""
