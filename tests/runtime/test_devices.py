"""Compares a GPU with the CPU. `scripts/gpu` runs these tests, and elsewhere they are skipped.

With REHEARSE_ON_CPU=1, most run with the CPU in the GPU's place. That tests these tests, and nothing else.
"""

import json
import os
import shutil
import warnings
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import rlhf
from rlhf.inference import device_profile
from rlhf.inference.draw import exponential_noise
from tests import dialogues, every_algorithm, launching, on_processes, tiny
from tests.inference import test_attention_kernel, traced

GPUS = torch.cuda.device_count()
DEVICE = "cuda" if GPUS else "mps" if torch.backends.mps.is_available() else "cpu"
pytestmark = pytest.mark.skipif(DEVICE == "cpu" and not os.environ.get("REHEARSE_ON_CPU"), reason="needs a GPU")
only_cuda = pytest.mark.skipif(not GPUS, reason="needs CUDA")
CASES = [case for case in on_processes.cases(Path()) if case != "4-bit"]  # each device quantises in its own way


@pytest.fixture(scope="module")
def on_the_cpu(tmp_path_factory, models):
    folder = tmp_path_factory.mktemp("cpu")
    for case in CASES:
        on_processes.run_case(models, case, folder)
    return folder


@pytest.fixture
def graphs(monkeypatch):
    """A rehearsal has traces in their place."""
    if DEVICE == "cpu":
        traced.as_on_cuda(monkeypatch)
    elif DEVICE == "mps":
        pytest.skip("needs CUDA")


def assert_has_every_fast_path(run):
    paths = run.rollouts.spec.engine.sampler.model.paths
    assert paths.paged and paths.fused and paths.graphs and paths.kernel == (DEVICE == "cuda")


@only_cuda
@pytest.mark.parametrize("dtype, tolerance", [(torch.float32, 1e-4), (torch.bfloat16, 3e-2), (torch.float16, 5e-3)])
def test_graphs_kernel_equals_attention_over_each_row(dtype, tolerance):
    test_attention_kernel.assert_equals_attention_over_each_row("cuda", dtype, tolerance)


def test_graphs_noise_is_the_cpus():
    inputs = torch.tensor([[0, 2**63 - 1, 12345], [0, 100_000, 3]])
    assert torch.allclose(exponential_noise(*inputs.to(DEVICE), 800).cpu(), exponential_noise(*inputs, 800), rtol=1e-5)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("tuning", [{}, {"lora.rank": 8}, {"lora.rank": 8, "load_in_4bit": True}], ids=str)
def test_graphs_are_captured_once_and_follow_the_weights(graphs, tuning, precision):
    if "load_in_4bit" in tuning and DEVICE == "cpu":
        pytest.skip("bitsandbytes' CPU code cannot be traced")
    base = tiny.save("base", tiny.model("qwen2", hidden_size=64, intermediate_size=128).bfloat16())
    settings = {"iterations": 5, "batch_size": 24, "max_new_tokens": 40, "stop": [], "evaluation.every": 0}
    run = tiny.trainer(model=base, device=DEVICE, precision=precision, learning_rate=5e-3, **settings | tuning)
    assert_has_every_fast_path(run)
    captures = []
    for line in run:
        captures.append(run.rollouts.spec.engine.sampler.decode_step.captures)
        assert line["policy/ratio_error"] < (1e-4 if precision == "fp32" else 0.05)
    assert line["kl/mean"] > 0.1 and captures[2] == captures[-1]


@pytest.mark.parametrize("architecture", [name for name in tiny.ARCHITECTURES if name not in tiny.HYBRIDS])
def test_graphs_hold_every_paged_architecture(graphs, architecture):
    precision = "bf16" if "moe" in architecture and GPUS else "fp32"  # torch's grouped matmul reads the host in fp32
    run = tiny.trainer(model=tiny.model(architecture), device=DEVICE, precision=precision, max_new_tokens=40, stop=[])
    assert_has_every_fast_path(run)
    assert all(line["policy/ratio_error"] < (1e-4 if precision == "fp32" else 0.05) for line in run)


def assert_same_training(case, *folders):
    actual, expected = (json.loads((folder / f"{case}.json").read_text()) for folder in folders)
    assert sum(a == b for a, b in zip(actual, expected, strict=True)) >= 0.99 * len(actual)
    assert tiny.relative_error(*(load_file(folder / f"{case}.safetensors") for folder in folders)) < 1e-4


@pytest.mark.parametrize("case", CASES)
def test_a_gpu_gives_the_cpus_episodes_and_gradients(models, on_the_cpu, case):
    on_processes.run_case(models, case, Path(), device=DEVICE)
    assert_same_training(case, Path(), on_the_cpu)


@pytest.mark.skipif(DEVICE == "mps", reason="it has no collectives")
@pytest.mark.parametrize("config", ["fsdp2", "multi_gpu"])
def test_a_launch_on_every_gpu_gives_the_cpus_episodes_and_gradients(models, on_the_cpu, config):
    """With one GPU this still goes through NCCL and FSDP2, though nothing is split."""
    if config == "multi_gpu" and GPUS == 1:
        pytest.skip("needs two GPUs")
    arguments = ("-m", "tests.on_processes", models, Path.cwd(), DEVICE)
    launching.run(config, *arguments, processes=min(GPUS, 4) or 2, on_gpus=True)
    for case in CASES:
        assert_same_training(case, Path(), on_the_cpu)


@pytest.mark.skipif(DEVICE == "mps", reason="it has no collectives")
def test_a_launch_of_two_ranks_on_one_card_gives_the_cpus_episodes_and_gradients(models, on_the_cpu):
    """Each rank is launched as a machine of its own, so that both take the first GPU."""
    arguments = ("-m", "tests.over_gloo", models, Path.cwd(), DEVICE)
    launching.run("multi_machine", *arguments, processes=2, machines=2, on_gpus=True)
    for case in on_processes.FEW_CASES:
        assert_same_training(case, Path(), on_the_cpu)


@pytest.mark.parametrize("case", on_processes.SUPERVISED)
def test_the_supervised_trainers_have_the_cpus_gradients_on_a_gpu(models, case):
    for name, device in (("here", DEVICE), ("there", "cpu")):
        Path(name).mkdir()
        on_processes.run_supervised(models, case, Path(name), device=device)
    assert tiny.relative_error(*(load_file(f"{name}/{case}.safetensors") for name in ("here", "there"))) < 1e-3


@pytest.mark.parametrize("name", every_algorithm.ALGORITHMS)
def test_each_algorithm_has_the_cpus_gradients_on_a_gpu(name):
    runs = [
        tiny.trainer(**every_algorithm.settings(name), device=device, precision="fp32") for device in (DEVICE, "cpu")
    ]
    lines = [next(iter(run)) for run in runs]
    assert lines[0]["length/mean"] == lines[1]["length/mean"] and lines[0]["policy/ratio_error"] < 1e-4
    assert tiny.relative_error(*map(tiny.gradients, runs)) < 1e-3


@pytest.mark.parametrize("architecture", tiny.HYBRIDS)
def test_a_hybrid_is_sampled_with_its_own_cache(architecture):
    run = tiny.trainer(model=tiny.model(architecture), device=DEVICE, max_new_tokens=40)
    line = next(iter(run))
    assert line["policy/ratio_error"] < 1e-4 and line["kl/mean"] < 1e-4
    assert run.rollouts.spec.engine.sampler.model.paths.cached


@pytest.mark.parametrize("lockstep", [False, True])
def test_several_turns_have_the_cpus_episodes_on_a_gpu(lockstep):
    settings = {"environment": dialogues.Chatter, "batch_size": 32, "group_size": 4, "algorithm": "grpo"}
    (found, line), (expected, _) = (
        dialogues.rolled_out(**settings, device=device, lockstep_turns=lockstep) for device in (DEVICE, "cpu")
    )
    assert sum(a.tokens == b.tokens for a, b in zip(found, expected, strict=True)) >= 31
    assert line["policy/ratio_error"] < 1e-4


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize(
    "tuning", [{}, {"lora.rank": 8, "gradient_checkpointing": True}, {"lora.rank": 8, "load_in_4bit": True}], ids=str
)
def test_half_precision_learns(precision, tuning):
    base = tiny.save("base", tiny.model("llama", hidden_size=64, intermediate_size=128).bfloat16())
    settings = {"iterations": 20, "batch_size": 64, "learning_rate": 5e-3, "kl.coef": 1e-9}
    lines = tiny.train(model=base, device=DEVICE, precision=precision, **settings | tuning).metrics[1:]
    assert lines[0]["kl/mean"] < 0.02 and all(line["policy/ratio_error"] < 0.05 for line in lines)
    assert sum(line["reward/mean"] for line in lines[-3:]) > sum(line["reward/mean"] for line in lines[:3]) + 0.15


@pytest.mark.parametrize("devices", [(DEVICE, DEVICE), (DEVICE, "cpu"), ("cpu", DEVICE)], ids=str)
def test_a_checkpoint_moves_between_devices(models, on_the_cpu, devices):
    next(iter(on_processes.trainer(models, "all", "begun", device=devices[0], checkpoint={"every": 1})))
    run = on_processes.trainer(models, "all", shutil.move("begun", "run"), device=devices[1], resume="must").run()
    weights = (load_file(folder / "model" / "model.safetensors") for folder in (run.output, on_the_cpu / "all"))
    assert tiny.relative_error(*weights) < 1e-3


@pytest.mark.parametrize("where", ["cpu", "offload", *(f"cuda:{index}" for index in range(min(GPUS, 2)))])
def test_a_reward_model_scores_the_same_wherever_it_is(models, where):
    actual, expected = (
        [episode.score for episode in tiny.roll_out(tiny.trainer(reward=str(models / "reward"), **settings))]
        for settings in ({"device": DEVICE, "reward_device": where}, {})
    )
    assert actual == pytest.approx(expected, abs=0.1 if where == "cpu" else 1e-4)  # elsewhere it may take bf16


@only_cuda
def test_decoding_synchronises_with_the_gpu_only_every_few_steps():
    def waits(new_tokens):
        engine = tiny.engine(model=tiny.model("llama"), device="cuda")
        with engine.awake():
            tiny.complete(engine, [[5], [6, 7, 8]], new_tokens)  # a capture synchronises too
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                torch.cuda.set_sync_debug_mode("warn")
                tiny.complete(engine, [[5], [6, 7, 8]], new_tokens)
                torch.cuda.set_sync_debug_mode("default")
        return sum("synchroniz" in str(warning.message) for warning in caught)

    steps = device_profile.CUDA.steps_per_sync
    assert 0 < waits(5 * steps) - waits(steps) <= 4 * 4  # each time, two copies to the GPU and two from it


@only_cuda
def test_a_real_out_of_memory_error_halves_the_micro_batch(caplog):
    network = tiny.model("llama", hidden_size=256, intermediate_size=4096, num_hidden_layers=8)
    size = {"batch_size": 128, "max_new_tokens": 96, "stop": [], "iterations": 1, "evaluation.every": 0}
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(2.5e9 / torch.cuda.get_device_properties(0).total_memory)
    try:
        result = tiny.train(model=network, device="cuda", micro_batch_tokens=16384, **size)
        assert result.metrics[-1]["update/steps"] == 1 and "ran out of memory" in caplog.text
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_workers_on_the_gpu_and_the_cpu_report_what_the_trainer_does(models):
    def after(**evaluation):
        settings = {"model": str(models / "llama"), "reward": str(models / "reward"), "learning_rate": 1e-3}
        return tiny.train(**settings, device=DEVICE, evaluation={"samples": 4} | evaluation)

    blocking = after()
    parallel = after(parallel=True, devices=["cuda:0" if GPUS else DEVICE, "cpu"])
    assert parallel.after["eval/tokens"] == blocking.after["eval/tokens"]
    for key in ("eval/reward/mean", "eval/kl/mean"):
        assert parallel.after[key] == pytest.approx(blocking.after[key], abs=1e-3)
        again = rlhf.evaluate(blocking, device=DEVICE, precision="fp32", progress=False)
        assert again.after[key] == pytest.approx(blocking.after[key], abs=1e-3)
