"""Compares what a tiny model learns with the local engine and with vLLM, on three seeds each.

    python benchmarks/engines.py

It needs the program `vllm`, and starts one server for whole weights and one for adapters. The reward is the share of a
completion's tokens that are even. Each run with vLLM is stopped half-way, and resumed.
"""

import os
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from itertools import islice, product
from pathlib import Path
from statistics import mean
from typing import Any

import httpx
import torch
import transformers
from random_models import Shape, save_random_model
from staleness import reward

import rlhf

SHAPE = Shape(64, 128, 2, 2, 1, 32, False)  # vLLM's attention takes no head narrower than 32
ITERATIONS = 8
TUNINGS: dict[str, dict[str, Any]] = {"all": {"learning_rate": 2e-3}, "LoRA": {"lora.rank": 8, "learning_rate": 4e-3}}


@contextmanager
def server(model: Path, *flags: str) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        port = reserved.getsockname()[1]
    command = ["vllm", "serve", str(model), "--host", "127.0.0.1", "--port", str(port), "--dtype", "float32"]
    command += ["--logprobs-mode", "processed_logprobs", *flags]
    variables = os.environ | {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    quiet: Any = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = subprocess.Popen(command, env=variables, start_new_session=True, **quiet)
    try:
        while process.poll() is None:
            with suppress(httpx.TransportError):
                if httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success:
                    break
            time.sleep(0.5)
        yield f"http://127.0.0.1:{port}"
    finally:
        os.killpg(process.pid, signal.SIGKILL)


def train(**settings: Any) -> tuple[float, float, float]:
    """The held-out reward before and after, and the largest ratio error of any iteration."""
    with tempfile.TemporaryDirectory() as folder:
        config = rlhf.Config(output=Path(folder, "run"), iterations=ITERATIONS, **settings)
        if config.uses_vllm:
            with closing(rlhf.Trainer(config)) as trainer:
                list(islice(trainer, ITERATIONS // 2))
        result = rlhf.train(config)
    errors = [line["policy/ratio_error"] for line in result.metrics[1:]]
    return result.before["eval/reward/mean"], result.after["eval/reward/mean"], max(errors)


def main() -> None:
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        save_random_model(SHAPE, model := Path(folder, "model"), "cpu", with_score=False, spread=0.1)
        prompts = [f"w{first} w{second}" for first, second in product(range(1, SHAPE.vocab_size), repeat=2)]
        common = {"model": model, "prompts": prompts, "reward": reward, "temperature": 0.7, "progress": False}
        common |= {"batch_size": 64, "max_new_tokens": 4, "precision": "fp32", "cpu_threads": 1, "kl.coef": 0.01}
        common |= {"checkpoint.every": ITERATIONS // 2, "evaluation.every": ITERATIONS, "evaluation.samples": 2}
        for tuning, settings in TUNINGS.items():
            with server(model, *(["--enable-lora"] if "lora.rank" in settings else [])) as url:
                for algorithm, engine in product(("ppo", "grpo"), ("local", url)):
                    runs = [train(**common, **settings, algorithm=algorithm, engine=engine, seed=s) for s in range(3)]
                    before, after, errors = zip(*runs, strict=True)
                    print(
                        f"{tuning}, {algorithm}, {'local' if engine == 'local' else 'vLLM'}: {mean(before):.3f} → "
                        f"{mean(after):.3f} ({min(after):.3f} to {max(after):.3f}), ratio error {max(errors):.0e}",
                        flush=True,
                    )


if __name__ == "__main__":
    main()
