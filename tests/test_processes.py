"""Two CPU processes over gloo, replicated and sharded, against one process."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import transformers as tf
from safetensors.torch import load_file

import rlhf
from rlhf.runtime.hardware import choose_threads
from tests import on_processes, tiny
from tests.on_processes import CASES


def launch(config, *arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    command = [sys.executable, "-m", "accelerate.commands.launch", "--main_process_port", port]
    command += ["--config_file", tiny.ROOT / "accelerate_configs" / f"{config}.yaml", *arguments]
    environment = os.environ | {"PYTHONPATH": str(tiny.ROOT), "OMP_NUM_THREADS": "1"}
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=400)


@pytest.fixture(scope="module", params=["multi_gpu", "fsdp2"], ids=["replicated", "sharded"])
def two(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    next(iter(on_processes.trainer("all", folder / "resumed", checkpoint={"every": 1})))
    done = launch(request.param, "-m", "tests.on_processes", folder)
    assert done.returncode == 0, done.stderr
    assert (folder / "layout-1").read_text() == ("DTensor" if request.param == "fsdp2" else "Parameter")
    return folder


@pytest.fixture(scope="module")
def one(tmp_path_factory):
    folder = tmp_path_factory.mktemp("one")
    for case in CASES:
        on_processes.run_case(case, folder)
    return folder


def assert_same_log(found, expected):
    found, expected = (tiny.without_times(tiny.read_lines(run / "metrics.jsonl")) for run in (found, expected))
    assert found == [
        {key: value if value is None else pytest.approx(value, rel=1e-3, abs=1e-4) for key, value in line.items()}
        for line in expected
    ]


@pytest.mark.parametrize("case", CASES)
def test_pitfall_12_two_processes_do_the_same_training(one, two, case):
    found, expected = (load_file(folder / f"{case}.safetensors") for folder in (two, one))
    print(f"relative error of the gradients: {tiny.relative_error(found, expected):.1e}")
    assert tiny.relative_error(found, expected) < 1e-4
    assert_same_log(two / case, one / case)


def test_pitfall_8_invalid_episodes_on_one_process_are_counted(two):
    line = tiny.read_lines(two / "one process has no valid episode" / "metrics.jsonl")[1]
    assert (line["reward/invalid"], line["update/steps"]) == (3, 1)


def test_pitfall_10_all_processes_skip_a_step_together(two):
    assert [line["update/skipped"] for line in tiny.read_lines(two / "inf" / "metrics.jsonl")[1:]] == [2, 0, 0]


def test_bf16_trains_on_two_processes(two):
    lines = tiny.read_lines(two / "bf16" / "metrics.jsonl")[1:]
    assert all(line["policy/ratio_error"] < 0.05 and line["policy/grad_norm"] > 0 for line in lines)


def test_one_processs_mistake_reaches_both(two):
    assert (two / "mistake-0").read_text() == (two / "mistake-1").read_text() != ""


def test_a_run_saved_on_one_process_goes_on_on_two(one, two):
    assert_same_log(two / "resumed", one / "all")


def test_the_saved_model_is_whole(one, two):
    found, expected = (tf.AutoModelForCausalLM.from_pretrained(folder / "all" / "model") for folder in (two, one))
    assert found.lm_head.weight is found.transformer.wte.weight
    assert tiny.relative_error(tiny.weights(found), tiny.weights(expected)) < 1e-3
    found, expected = (load_file(folder / "lora" / "model" / "adapter_model.safetensors") for folder in (two, one))
    assert tiny.relative_error(found, expected) < 1e-3


@pytest.mark.parametrize("config", ["single_device", "fsdp2"])
def test_the_recipe_runs_under_accelerate_with_any_setting_as_a_flag(config, model_folder):
    options = (
        "--reward reward_models.length:brevity --top_layers 1 --iterations 2 --seed 4 --cpu_threads 1 --output run"
    )
    done = launch(config, tiny.ROOT / "recipes" / "sentiment.py", "--model", model_folder, *options.split())
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("held-out prompts") == done.stderr.count("iteration 1/2") == 1
    assert "seed: 4" in Path("run/config.yaml").read_text()


def test_the_launchers_single_thread_gives_way_to_a_share_of_the_cores(monkeypatch):
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 8)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(6), raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert choose_threads(None) == 1
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")
    assert (choose_threads(None), choose_threads(1)) == (6, 1)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert choose_threads(None) == 3


@pytest.mark.parametrize(
    "variables", [{"ACCELERATE_USE_DEEPSPEED": "true"}, {"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "1"}]
)
def test_unsupported_launches_are_refused(variables, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(rlhf.UsageError, match=r"fsdp2\.yaml"):
        tiny.trainer()
