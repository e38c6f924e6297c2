"""Compares rlhf with TRL on equal settings: seconds an iteration, peak memory, and our share of the hardware's limit.

    pip install --no-deps --target old_trl trl==1.12.0        # the last release with PPO
    python benchmarks/speed.py --old_trl old_trl --reviews openings.jsonl --questions questions.jsonl [WORKLOAD ...]

GRPO runs on the installed TRL, which scripts/setup brings. Both files are JSON Lines with a `prompt`, and
docs/performance.md says what ours held. On a GPU the workloads are random models, and need neither. On a CPU the two
sides take turns, an iteration each, so that both meet the same noise. The first iteration is left out. With
`--checkout`, another version of rlhf takes turns too.
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import mean, median

import torch
import transformers
from jobs import Job, Metrics, Side
from random_models import SHAPES, save_random_model, save_random_prompts

from rlhf.runtime import hardware, matmul

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORKLOADS = {
    "sentiment": Job("distilbert/distilgpt2", "ppo", False, 64, 24, trl_rows=32, sentiment=True, prompts="reviews"),
    "chat": Job(SMOL, "ppo", True, 32, 96, trl_rows=8, prompts="questions"),
    "group": Job(SMOL, "grpo", True, 32, 96, trl_rows=8, prompts="questions"),
    "0.5B": Job("0.5B", "grpo", False, 64, 128, trl_rows=32),
    "0.5B-ppo": Job("0.5B", "ppo", False, 64, 128, trl_rows=16),
    "8B": Job("8B", "grpo", True, 64, 128, trl_rows=8),
    "tiny": Job("tiny", "grpo", True, 8, 8, trl_rows=8),
}
USUAL = {"cpu": ["sentiment", "chat", "group"], "cuda": ["0.5B", "8B"]}
TRL_SAMPLERS = ("generate", "continuous", "graphs")
RANDOM_PROMPT_TOKENS = 128
STAGES = ("sample", "reward", "reference", "update")


def matmul_flops(device: torch.device, dtype: torch.dtype) -> float:
    """FLOP/s in large matmuls, through the faster of torch's two libraries, each timed for a second."""
    size = 2048 if device.type == "cpu" else 8192
    inputs, weight = torch.randn(2, size, size, device=device, dtype=dtype)
    rates = []
    for linear in (torch.nn.functional.linear, matmul.linear)[: 2 if dtype == torch.float32 else 1]:
        linear(inputs, weight, None)[0, 0].item()
        count, start = 0, time.perf_counter()
        while (seconds := time.perf_counter() - start) < 1:
            linear(inputs, weight, None)[0, 0].item()
            count += 1
        rates.append(2 * size**3 * count / seconds)
    del inputs, weight
    torch.cuda.empty_cache()
    return max(rates)


def bandwidth(device: torch.device) -> float:
    """Bytes a second, read and written, in copies of a tensor that is larger than any cache."""
    source, target = torch.ones(2, 2**26 if device.type == "cpu" else 2**28, device=device)
    target.copy_(source)[0].item()
    start = time.perf_counter()
    for _ in range(10):
        target.copy_(source)
    target[0].item()
    return 10 * 2 * source.nbytes / (time.perf_counter() - start)


def peers_of(job: Job, device: torch.device, args: argparse.Namespace) -> dict[str, Callable[[], Side]]:
    """What starts each of the other sides, by its name."""
    peers = {}
    if not args.alone and job.algorithm == "ppo":
        peers["TRL"] = partial(Side, "trl_side.py", job, args.old_trl)
    elif not args.alone:
        for sampler in args.trl_samplers or TRL_SAMPLERS[: 1 if device.type == "cpu" else None]:
            peers[f"TRL with {sampler}"] = partial(Side, "trl_side.py", job._replace(trl_sampler=sampler))
    if checkout := args.checkout and args.checkout.resolve():
        peers["The other checkout"] = partial(Side, str(checkout / "benchmarks" / "our_side.py"), job, str(checkout))
    return peers


def measure(
    job: Job, device: torch.device, peers: dict[str, Callable[[], Side]]
) -> tuple[list[Metrics], dict[str, list[Metrics]]]:
    """The metrics of each of our iterations but the first, and those of each peer's."""
    dtype = hardware.DTYPES[job.precision]
    turns = range(job.iterations)
    limits = {"bandwidth": bandwidth(device)}
    us = Side("our_side.py", job)

    def our_turn() -> Metrics:
        before = matmul_flops(device, dtype)
        metrics = us.iterate()
        return metrics | limits | {"flops": (before + matmul_flops(device, dtype)) / 2}

    if device.type == "cpu":
        sides = [start() for start in peers.values()]
        rounds = [(our_turn(), *(side.iterate() for side in sides)) for _ in turns]
        ours, *others = map(list, zip(*rounds[1:], strict=True))
        return ours, dict(zip(peers, others, strict=True))
    ours = [our_turn() for _ in turns][1:]
    theirs = {}
    for name, start in peers.items():  # one after the other, since a GPU has no room for two
        try:
            side = start()
            theirs[name] = [side.iterate() for _ in turns][1:]
        except SystemExit as failure:
            print(f"{failure}\n{name} is left out.")
    return ours, theirs


def spread(values: list[float], form: str) -> str:
    return f"{median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def by_stage(steps: list[Metrics]) -> str:
    return ", ".join(f"{stage} {median(step[f'time/{stage}'] for step in steps):.1f}" for stage in STAGES)


def show(name: str, job: Job, ours: list[Metrics], theirs: dict[str, list[Metrics]]) -> None:
    critics = (
        ". Our critic is a head on the policy, and TRL's a second model, all of which it trains"
        if job.algorithm == "ppo"
        else ""
    )
    print(f"\n{name}: {job.algorithm.upper()}, {'LoRA on all linear layers' if job.lora else 'all weights'}{critics}")
    if "TRL" in theirs and job.algorithm == "ppo" and not job.lora and job.precision != "fp32":
        print("  TRL's PPO autocasts only its update, so its rollout is in fp32")
    stages = by_stage(ours)
    print(f"  rlhf: {spread([step['seconds'] for step in ours], '.1f')} s ({stages}), {ours[-1]['peak'] / 1e9:.2f} GB")
    print(f"  Our completions have {mean(step['length/mean'] for step in ours):.0f} of at most {job.new_tokens} tokens")
    for peer, steps in theirs.items():
        ratios = [other["seconds"] / step["seconds"] for step, other in zip(ours, steps, strict=True)]
        in_all = sum(step["seconds"] for step in steps) / sum(step["seconds"] for step in ours)
        print(f"  {peer}: {spread([step['seconds'] for step in steps], '.1f')} s, {steps[-1]['peak'] / 1e9:.2f} GB")
        if "tokens" in steps[0]:
            print(
                f"    Its completions have {mean(step['length/mean'] for step in steps):.0f} tokens ({by_stage(steps)})"
            )
        memory = ours[-1]["peak"] / steps[-1]["peak"]
        print(f"    rlhf is {spread(ratios, '.2f')} times as fast, {in_all:.2f} in all, in {memory:.0%} of the memory")
    rates = spread([step["sampler/tokens_per_second"] for step in ours], ".0f")
    shares = spread([step["decode_bytes"] / step["time/sample"] / step["bandwidth"] for step in ours], ".0%")
    print(f"  Sampling gives {rates} tokens/s, {shares} of the bound set by {ours[0]['bandwidth'] / 1e9:.0f} GB/s")
    update = [step["update_operations"] / step["time/update"] / step["flops"] for step in ours]
    rollout = [
        step["rollout_operations"] / (step["time/sample"] + step["time/reference"]) / step["flops"] for step in ours
    ]
    gflops = spread([step["flops"] / 1e9 for step in ours], ".0f")
    print(f"  Of {gflops} GFLOP/s, the update reaches {spread(update, '.0%')}, the rollout {spread(rollout, '.0%')}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"Any of {', '.join(WORKLOADS)}.")
    parser.add_argument("--old_trl", help="The folder with TRL 1.12.")
    parser.add_argument("--reviews", help="Openings of film reviews.")
    parser.add_argument("--questions", help="Prompts for a chat model.")
    parser.add_argument("--iterations", type=int, default=4)
    parser.add_argument("--precision", choices=["auto", "fp32", "bf16"], default="auto")
    parser.add_argument("--alone", action="store_true", help="Leave TRL out.")
    parser.add_argument("--trl_samplers", nargs="+", choices=TRL_SAMPLERS, help="For GRPO. On a GPU, all by default.")
    parser.add_argument("--checkout", type=Path, help="A folder with another version of this repository.")
    args, device = parser.parse_args(), torch.device("cuda" if torch.cuda.is_available() else "cpu")
    names, precision = args.workloads or USUAL[device.type], hardware.choose_precision(args.precision, device)
    if args.iterations < 2:
        parser.error("--iterations must be at least 2, since the first is left out")
    for name in names:
        if name not in WORKLOADS:
            parser.error(f"{name} is no workload")
        if (flag := WORKLOADS[name].prompts) and not Path(getattr(args, flag) or "").is_file():
            parser.error(f"{name} needs a file as --{flag}")
        if WORKLOADS[name].algorithm == "ppo" and not args.alone and not Path(args.old_trl or "-", "trl").is_dir():
            parser.error(f"{name} needs TRL 1.12 in the folder --old_trl, or --alone")
    where = torch.cuda.get_device_name() if device.type == "cuda" else f"{torch.get_num_threads()} CPU threads"
    print(f"{where}, {precision}, torch {torch.__version__}, transformers {transformers.__version__}")
    print(f"Each number is the median of {args.iterations - 1} iterations, with their range.", flush=True)
    hardware.keep_freed_memory(True)
    transformers.logging.disable_progress_bar()
    for name in names:
        job = WORKLOADS[name]._replace(precision=precision, iterations=args.iterations)
        with tempfile.TemporaryDirectory() as folder:
            if job.model in SHAPES:
                save_random_model(SHAPES[job.model], model := Path(folder, "model"), device.type)
                save_random_prompts(RANDOM_PROMPT_TOKENS, prompts := Path(folder, "prompts.jsonl"))
                job = job._replace(model=str(model), prompts=str(prompts))
                torch.cuda.empty_cache()
            else:
                job = job._replace(prompts=getattr(args, job.prompts))
            show(name, job, *measure(job, device, peers_of(job, device, args)))
        sys.stdout.flush()


if __name__ == "__main__":
    main()
