"""A workload that rlhf or TRL trains on in a process of its own, an iteration at a time.

The process gets the job as JSON in its argument. It waits for a line on stdin before each iteration, and answers with a
line of JSON.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from random_models import peak_bytes

SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
RANK, ALPHA, GROUP, EPOCHS, MINIBATCHES, KL_COEF = 16, 8, 8, 2, 2, 0.05

Metrics = dict[str, Any]


class Job(NamedTuple):
    model: str
    algorithm: str  # PPO takes two epochs of two minibatches, and GRPO one step
    lora: bool
    episodes: int
    new_tokens: int
    trl_rows: int  # in one of TRL's passes
    sentiment: bool = False  # otherwise the reward is brevity
    prompts: str = ""
    precision: str = "fp32"
    iterations: int = 4
    learning_rate: float = 1e-6
    trl_sampler: str = "generate"  # or, for GRPO, transformers' "continuous" batching, or that with CUDA "graphs"
    snapshots: str | None = None  # a folder for TRL's policy after each iteration, saved off the clock


def brevity(completions: list[str]) -> list[float]:
    return [-len(text) / 400 for text in completions]


class Side:
    """The measuring end of the pipe. `script` trains. A relative path starts from this file's folder."""

    def __init__(self, script: str, job: Job, first_on_path: str | None = None) -> None:
        self.script, self.errors = script, tempfile.TemporaryFile("w+")  # noqa: SIM115
        # Without the defaults, an older checkout's script can read the job too.
        settings = {name: value for name, value in job._asdict().items() if value != Job._field_defaults.get(name, ())}
        command = [sys.executable, str(Path(__file__).parent / script), json.dumps(settings)]
        path = {"PYTHONPATH": os.pathsep.join(filter(None, [first_on_path, os.environ.get("PYTHONPATH")]))}
        pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self.errors}
        self.process = subprocess.Popen(command, env=os.environ | path, text=True, bufsize=1, **pipes)
        self.left = job.iterations
        self._answer()

    def iterate(self) -> Metrics:
        """Returns once the process is idle again."""
        print(file=self.process.stdin)
        metrics = self._answer()
        self.left -= 1
        if self.left:
            self._answer()
        else:
            self.process.wait()
        return metrics

    def stop(self) -> None:
        self.process.communicate()

    def _answer(self) -> Metrics:
        if not (line := self.process.stdout.readline()):
            self.errors.seek(0)
            sys.exit(f"{self.errors.read()[-3000:]}\n{self.script} failed, with the error above.")
        return json.loads(line)


class Turns:
    """The training end of the pipe, which waits for its turn and reports each iteration."""

    def __init__(self) -> None:
        self.answers = os.fdopen(os.dup(1), "w", buffering=1)
        os.dup2(2, 1)  # TRL prints its logs

    def begin(self) -> None:
        print("{}", file=self.answers)
        if not sys.stdin.readline():
            sys.exit()
        self.start = time.perf_counter()

    def end(self, metrics: Metrics) -> None:
        if on_gpu := torch.cuda.is_initialized():
            torch.cuda.synchronize()
        seconds, peak = time.perf_counter() - self.start, torch.cuda.max_memory_reserved() if on_gpu else peak_bytes()
        print(json.dumps(metrics | {"seconds": seconds, "peak": peak}), file=self.answers)


def serve(train: Callable[[Job, Turns, str], None]) -> None:
    with tempfile.TemporaryDirectory() as output:
        train(Job(**json.loads(sys.argv[1])), Turns(), output)
