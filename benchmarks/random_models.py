"""Measures PPO's time and peak memory on random models, beside what `rlhf check` predicts. It needs no network.

    python benchmarks/random_models.py [WORKLOAD ...]

Without names, it runs the workloads for this machine's device. Each has a process of its own. A random model all but
never ends its completion, so every episode has the full length.
"""

import argparse
import json
import os
import random
import resource
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import rlhf

CONTEXT_BYTES = 0.6e9  # taken for CUDA's own context, where a smaller card is imitated


class Shape(NamedTuple):
    """The shape of a Llama. The sizes are those of SmolLM2, Qwen2.5 and Llama 3."""

    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    vocab_size: int
    tie_word_embeddings: bool


SHAPES = {
    "tiny": Shape(32, 64, 2, 4, 2, 1024, True),
    "135M": Shape(576, 1536, 30, 9, 3, 49152, True),
    "360M": Shape(960, 2560, 32, 15, 5, 49152, True),
    "0.5B": Shape(896, 4864, 24, 14, 2, 151936, True),
    "8B": Shape(4096, 14336, 32, 32, 8, 128256, False),
}


class Workload(NamedTuple):
    """The reward model has the policy's shape."""

    device: str
    shape: str
    prompt_tokens: int
    flags: str
    device_gb: float | None = None  # the allocator is held to this


LEAN = "--lora.rank 16 --load_in_4bit --gradient_checkpointing"
WORKLOADS = {
    "135M-all": Workload("cpu", "135M", 32, "--batch_size 16 --max_new_tokens 32"),
    "135M-lora-long": Workload("cpu", "135M", 224, "--batch_size 12 --max_new_tokens 32 --lora.rank 16"),
    "135M-top-critic": Workload(
        "cpu", "135M", 16, "--batch_size 32 --max_new_tokens 32 --top_layers 8 --critic.model reward"
    ),
    "360M-4bit": Workload("cpu", "360M", 112, f"--batch_size 8 --max_new_tokens 16 {LEAN}"),
    "0.5B-all": Workload("cuda", "0.5B", 256, "--batch_size 64 --max_new_tokens 128"),
    "0.5B-lora": Workload("cuda", "0.5B", 256, "--batch_size 64 --max_new_tokens 128 --lora.rank 16"),
    "8B-24GB": Workload(
        "cuda",
        "8B",
        768,
        f"--batch_size 16 --max_new_tokens 256 {LEAN} --reward_device offload --sampler_memory_gb 4.8",
        24,
    ),
}


def save_random_model(shape: Shape, folder: Path, device: str, with_score: bool = True, spread: float = 0.02) -> None:
    """`with_score` adds a second head, so that one folder is the policy and the reward model. vLLM serves none such."""
    config = transformers.LlamaConfig(
        **shape._asdict(), num_labels=1, pad_token_id=0, eos_token_id=0, initializer_range=spread
    )
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        if with_score:
            model.score = torch.nn.Linear(shape.hidden_size, 1, bias=False, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    if with_score:
        config.architectures = ["LlamaForSequenceClassification"]
        config.save_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"w{id}": id for id in range(shape.vocab_size)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)


def save_random_prompts(tokens: int, path: Path) -> None:
    rng = random.Random(0)
    rows = (" ".join(f"w{rng.randrange(1, 1000)}" for _ in range(tokens)) for _ in range(400))
    path.write_text("".join(json.dumps({"prompt": row}) + "\n" for row in rows))


def peak_bytes() -> int:
    """This process's peak memory: on the GPU if it has used one, with CUDA's own context."""
    if torch.cuda.is_initialized():
        free, total = torch.cuda.mem_get_info()
        return torch.cuda.max_memory_reserved() + (total - free - torch.cuda.memory_reserved())
    if sys.platform == "linux":  # where `ru_maxrss` starts at the parent's
        return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def arguments(workload: Workload, folder: Path) -> list[str]:
    model, prompts = str(folder / workload.shape), folder / "prompts.jsonl"
    save_random_prompts(workload.prompt_tokens, prompts)
    common = f"--device {workload.device} --iterations 2 --evaluation.every 0 --checkpoint.every 0 --progress false"
    return ["--model", model, "--reward", model, "--prompts", str(prompts), *common.split(), *workload.flags.split()]


def measure(workload: Workload, words: list[str]) -> dict[str, Any]:
    """Measures the second iteration, in which Adam's state exists. Stopping there spares the time to save a model."""
    from rlhf.cli.flags import parse

    if workload.device_gb:
        allowed = workload.device_gb * 1e9 - CONTEXT_BYTES
        torch.cuda.set_per_process_memory_fraction(min(allowed / torch.cuda.mem_get_info()[1], 1.0))
    with tempfile.TemporaryDirectory() as output:
        run = iter(rlhf.Trainer(parse([*words, "--output", output, "--iterations", "3"], "", "", {}).config))
        metrics = [next(run), next(run)][-1]
    return {"peak": peak_bytes()} | metrics


def in_a_process(*words: str) -> Any:
    return json.loads(
        subprocess.check_output([sys.executable, *words], env=os.environ | {"HF_HUB_OFFLINE": "1"}) or "0"
    )


def compare(name: str, folder: Path) -> str:
    workload = WORKLOADS[name]
    if not (folder / workload.shape).exists():
        in_a_process(__file__, name, "--step", "save", "--folder", str(folder))
    predicted = in_a_process("-m", "rlhf", "check", *arguments(workload, folder), "--json")
    measured = in_a_process(__file__, name, "--step", "measure", "--folder", str(folder))
    stages = ", ".join(
        f"{stage} {measured[f'time/{stage}']:.1f}" for stage in ("sample", "reward", "reference", "update")
    )
    peak = predicted["memory"]["peak"]
    return (
        f"{predicted['layout']['dtype']}, {measured['peak'] / 1e9:.2f} GB (predicted {peak / 1e9:.2f}, "
        f"{peak / measured['peak'] - 1:+.0%}), {measured['time/iteration']:.1f} s an iteration "
        f"(predicted {predicted['seconds']['iteration']:.1f}; {stages}), "
        f"ratio error {measured['policy/ratio_error']:.0e}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"Any of {', '.join(WORKLOADS)}.")
    parser.add_argument("--folder", type=Path, help="Keep the models here. The largest takes 16 GB.")
    parser.add_argument("--step", choices=["save", "measure"], help=argparse.SUPPRESS)
    args, device = parser.parse_args(), "cuda" if torch.cuda.is_available() else "cpu"
    names = args.workloads or [name for name in WORKLOADS if WORKLOADS[name].device == device]
    if unknown := [name for name in names if name not in WORKLOADS or WORKLOADS[name].device not in ("cpu", device)]:
        parser.error(f"{unknown[0]} is no workload, or needs a GPU")
    workload, failed = WORKLOADS[names[0]], False
    if args.step == "save":
        transformers.logging.disable_progress_bar()
        return save_random_model(SHAPES[workload.shape], args.folder / workload.shape, workload.device)
    if args.step == "measure":
        return print(json.dumps(measure(workload, arguments(workload, args.folder))))
    where = torch.cuda.get_device_name() if device == "cuda" else f"{torch.get_num_threads()} CPU threads"
    print(f"{where}, torch {torch.__version__}, transformers {transformers.__version__}", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        for name in names:
            try:
                print(f"{name}: {compare(name, (args.folder or Path(scratch)).resolve())}", flush=True)
            except subprocess.CalledProcessError:
                failed = True
                print(f"{name}: failed, with the error above", flush=True)
    sys.exit(failed)


if __name__ == "__main__":
    main()
