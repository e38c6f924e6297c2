"""An evaluator is a user's function that gets a `HeldOutPolicy` and returns metrics. This loads and runs them."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from typing import Any

from rlhf.config.hooks import HookEntry
from rlhf.data.prompts import read_prompts
from rlhf.data.rows import Texts
from rlhf.episode import EpisodeId
from rlhf.errors import UsageError
from rlhf.evaluation.runner import EvaluationRunner
from rlhf.hooks.loading import make, takes
from rlhf.metrics.summary import Metrics, finite
from rlhf.utils.isolation import Modes, isolated
from rlhf.utils.seeding import Stream
from rlhf.utils.specs import name_of


class HeldOutPolicy:
    """The weights that are being evaluated. `prompts` take the forms that the setting takes."""

    def __init__(self, runner: EvaluationRunner, call: Callable[..., Any], iteration: int, evaluator: int) -> None:
        self.iteration = iteration
        self._runner = runner
        self._call = Modes(runner.spec.policy.model).applied()(call)  # undoes any modes that the evaluator sets
        self._next_id = EpisodeId(Stream.EVALUATORS, evaluator, 0)

    def held_out(self, name: str | None = None) -> list[dict[str, Any]]:
        """The rows of one held-out set, or of all. Each has `prompt` and its columns."""
        specs = self._runner.specs
        if name is not None and name not in specs:
            raise UsageError(f"There is no held-out set '{name}'. Name one of {list(filter(None, specs))}, or none.")
        prompts = (prompt for key, spec in specs.items() if name in (None, key) for prompt in spec.env.prompts)
        return [deepcopy({**prompt.columns, "prompt": prompt.content}) for prompt in prompts]

    def generate(
        self, prompts: Any, *, temperature: float | None = None, max_new_tokens: int | None = None
    ) -> list[str]:
        """A completion for each prompt. A temperature of 0 is greedy. By default, the settings are the evaluation's."""
        if not (temperature is None or temperature >= 0) or not (max_new_tokens is None or max_new_tokens > 0):
            raise UsageError("generate needs a temperature of at least 0, and max_new_tokens above 0.")
        rows = _rows(prompts, "generate")
        first = self._next_id
        self._next_id = first._replace(number=first.number + len(rows))
        if temperature is None:
            temperature = self._runner.spec.temperature
        episodes = self._call("generate", rows, first, temperature or None, max_new_tokens) if rows else []
        return [episode.completion for episode in episodes]

    def score(self, prompts: Any, completions: Sequence[str]) -> list[float | None]:
        """The run's reward for each pair, or None where it is invalid."""
        rows = _rows(prompts, "score")
        if isinstance(completions, str) or [isinstance(text, str) for text in completions] != [True] * len(rows):
            raise UsageError(f"score got {len(rows)} prompts, and {completions!r:.60}. Give a string for each.")
        return self._call("score", rows, list(completions)) if rows else []


def _rows(prompts: Any, method: str) -> Sequence[Any]:
    if isinstance(prompts, list):
        if not prompts:
            return []
        prompts = Texts(prompts)  # so that no text is taken for a file's name
    return read_prompts(prompts, None, f"the prompts of {method}")


Evaluator = Callable[[HeldOutPolicy], Mapping[str, Any]]


@isolated()
def load_evaluators(entries: Sequence[HookEntry]) -> list[Evaluator]:
    evaluators = [make(entry, "evaluator") for entry in entries]
    for evaluator in evaluators:
        if not callable(evaluator) or not takes(evaluator, 1):
            raise UsageError(
                f"The evaluator {name_of(evaluator)} cannot be called with the policy and its entry's kwargs. "
                "Write it as a plain def evaluator(policy)."
            )
    return evaluators


def run_evaluator(evaluator: Evaluator, policy: HeldOutPolicy) -> Metrics:
    with isolated(policy._runner.spec.policy.model):
        result = evaluator(policy)
    try:
        return _flattened(result)
    except (TypeError, AttributeError):
        raise UsageError(
            f"The evaluator {name_of(evaluator)} returned {result!r:.80}. Make it return a dict of names and numbers."
        ) from None


def _flattened(result: Mapping[str, Any], prefix: str = "") -> Metrics:
    metrics: Metrics = {}
    for key, value in result.items():
        name = prefix + str(key).removeprefix("eval/")
        metrics |= _flattened(value, name + "/") if isinstance(value, dict) else {name: finite(value)}
    return metrics
