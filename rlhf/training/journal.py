"""metrics.jsonl and samples.jsonl: what goes into them, and reading it back."""

import json
import logging
from collections.abc import Sequence
from typing import Any, Literal

from rlhf.episode import Episode, Prompt
from rlhf.metrics.stopwatch import Stopwatch
from rlhf.metrics.summary import Metrics, without_nan
from rlhf.runtime.processes import Runtime
from rlhf.training.run_folder import RunFolder

log = logging.getLogger(__name__)

LOGGED = {"train": 4, "eval": 32}  # the first so many valid episodes, and as many invalid ones
SHOWN = 4

Sample = dict[str, Any]


def sample_of(episode: Episode, prompts: Sequence[Prompt]) -> Sample:
    return {
        "prompt": prompts[episode.prompt_index].content,
        "completion": episode.completion,
        "reward": episode.score,
        "ending": episode.ending,
        "failure": episode.failure and episode.failure.cause,
    }


class Journal:
    """Gathers an iteration's figures, and writes them as one line. Writing and reading are collective."""

    def __init__(self, folder: RunFolder, runtime: Runtime) -> None:
        self.folder, self.runtime = folder, runtime
        self.last_written = -1
        self.metrics: Metrics = {}  # of the line to come
        self._samples: list[Sample] = []

    def add(
        self, metrics: Metrics, split: Literal["train", "eval"], prompts: Sequence[Prompt], episodes: Sequence[Episode]
    ) -> None:
        self.metrics |= metrics
        valid, invalid = ([e for e in episodes if (e.failure is None) == wanted] for wanted in (True, False))
        self._samples += [
            {"split": split} | sample_of(episode, prompts)
            for episode in valid[: LOGGED[split]] + invalid[: LOGGED[split]]
        ]

    def write(self, iteration: int) -> Metrics:
        """Write what has been added, if anything, and return the line."""
        line = without_nan({"iteration": iteration} | self.metrics)

        def append() -> None:
            self.folder.open(self.last_written)
            self.folder.append("samples.jsonl", ({"iteration": iteration} | sample for sample in self._samples))
            self.folder.append("metrics.jsonl", [line])

        if self.metrics:
            self.runtime.on_main(append)
            if self.last_written < 0 and not self.runtime.on_one_machine:
                self.runtime.gather(self.folder.wait_until_seen)
            if self.last_written < 0:
                log.info(f"Run folder: {self.folder.path} ({self.runtime})")
            self.last_written, self.metrics, self._samples = iteration, {}, []
        return line

    def add_times(self, stopwatch: Stopwatch) -> None:
        """An iteration that was stopped and resumed took the sum of its parts."""
        self.metrics |= {key: (self.metrics.get(key) or 0) + seconds for key, seconds in stopwatch.metrics.items()}

    def state_dict(self) -> dict[str, Any]:
        # As text, since a user's message may hold any key, also one that the checkpoint's format gives a meaning.
        return {"metrics": without_nan(self.metrics), "samples": json.dumps(self._samples, default=str)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.metrics, self._samples = state["metrics"], json.loads(state["samples"])

    def lines(self) -> list[Metrics]:
        return self.runtime.on_main(lambda: self.folder.read("metrics.jsonl", self.last_written))

    def evaluation(self, iteration: int) -> Metrics:
        """Empty if there was none then."""
        lines = [line for line in self.lines() if line["iteration"] == iteration]
        return {key: value for line in lines for key, value in line.items() if key.startswith("eval/")}

    def before_and_after(self) -> list[tuple[Sample, Sample]]:
        """The first held-out prompts, not the best, each with its first and last completion."""
        logged = self.runtime.on_main(lambda: self.folder.read("samples.jsonl", self.last_written))
        before, after = (
            {repr(s["prompt"]): s for s in logged if s["split"] == "eval" and s["iteration"] == iteration}
            for iteration in (0, self.last_written)
        )
        return [(before[prompt], after[prompt]) for prompt in before if prompt in after][:SHOWN]
