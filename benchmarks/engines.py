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
ITERATIONS = 14
NEW_TOKENS = 4
TEMPERATURE = 0.7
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


@torch.no_grad()
def mean_reward(model: Any, prompts: list[str]) -> float:
    """Sampled by stock transformers, so that neither engine's noise is in the measure. Its error is about 0.003."""
    torch.manual_seed(0)
    ids = torch.tensor([[int(word[1:]) for word in prompt.split()] for prompt in prompts] * 100)
    options = {"max_new_tokens": NEW_TOKENS, "do_sample": True, "temperature": TEMPERATURE, "top_k": 0}
    completions = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **options)[:, ids.shape[1] :]
    return mean(reward([row[: row.index(0) + 1] if 0 in row else row for row in completions.tolist()]))


def train(held_out: list[str], **settings: Any) -> tuple[float, float]:
    """The held-out reward after training, and the largest ratio error of any iteration."""
    with tempfile.TemporaryDirectory() as folder:
        config = rlhf.Config(output=Path(folder, "run"), iterations=ITERATIONS, eval_prompts=held_out, **settings)
        if config.uses_vllm:
            with closing(rlhf.Trainer(config)) as trainer:
                list(islice(trainer, ITERATIONS // 2))
        result = rlhf.train(config)
        return mean_reward(result.model, held_out), max(line["policy/ratio_error"] for line in result.metrics)


def main() -> None:
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        save_random_model(SHAPE, model := Path(folder, "model"), "cpu", with_score=False, spread=0.1)
        prompts = [f"w{first} w{second}" for first, second in product(range(1, SHAPE.vocab_size), repeat=2)]
        held_out = prompts[::10]
        common = {"model": model, "prompts": sorted(set(prompts) - set(held_out)), "reward": reward, "progress": False}
        common |= {"batch_size": 64, "max_new_tokens": NEW_TOKENS, "temperature": TEMPERATURE, "kl.coef": 0.01}
        common |= {"precision": "fp32", "cpu_threads": 1, "checkpoint.every": ITERATIONS // 2, "evaluation.every": 0}
        untrained = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        print(f"Untrained: {mean_reward(untrained, held_out):.3f}")
        for tuning, settings in TUNINGS.items():
            with server(model, *(["--enable-lora"] if "lora.rank" in settings else [])) as url:
                for algorithm, engine in product(("ppo", "grpo"), ("local", url)):
                    runs = [
                        train(held_out, **common, **settings, algorithm=algorithm, engine=engine, seed=s)
                        for s in range(3)
                    ]
                    after, errors = zip(*runs, strict=True)
                    print(
                        f"{tuning}, {algorithm}, {'local' if engine == 'local' else 'vLLM'}: "
                        f"{mean(after):.3f} ({min(after):.3f} to {max(after):.3f}), ratio error {max(errors):.0e}",
                        flush=True,
                    )


if __name__ == "__main__":
    main()
