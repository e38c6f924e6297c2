"""Tests of what happens to a whole launch: refusals, failures and signals.

Where a process is meant to end without waiting, the thing that it would wait for takes far longer than the test does.
"""

import multiprocessing
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import yaml

import rlhf
from rlhf.runtime.hardware import choose_threads
from rlhf.storage.positions import Position, list_checkpoints
from tests import launching, tiny

CONFIGS = sorted(path.stem for path in (tiny.ROOT / "accelerate_configs").glob("*.yaml"))
PATIENCE = 60  # seconds


@pytest.fixture
def small_run(model_folder):
    tiny.write_prompts("prompts.jsonl")
    options = "--prompts prompts.jsonl --output run --iterations 3 --batch_size 6 --max_new_tokens 4"
    return ["--model", model_folder, *options.split(), "--evaluation.every", "0", "--cpu_threads", "1"]


@pytest.mark.parametrize("config", [name if name == "multi_gpu" else tiny.wide(name) for name in CONFIGS])
def test_a_recipe_runs_under_every_config(config, model_folder):
    options = "--reward reward_models.length:brevity --top_layers 1 --iterations 2 --seed 4 --cpu_threads 1"
    arguments = [tiny.ROOT / "recipes" / "sentiment.py", "--model", model_folder, *options.split(), "--output", "run"]
    done = launching.run(config, *arguments, machines=2 if config == "multi_machine" else 1)
    assert done.stdout.count("95% interval") == done.stderr.count("iteration 1/2") == 1
    assert ("2 " in done.stderr.partition("Run folder:")[2].partition("(")[2][:2]) == (config != "single_device")
    assert "seed: 4" in Path("run/config.yaml").read_text()


def test_the_slurm_example_starts_a_launcher_on_each_machine():
    """Slurm's own commands are stand-ins here."""
    programs = {
        "scontrol": "printf 'first\\nsecond\\n'",
        "srun": 'for id in 0 1; do SLURM_NODEID=$id "$@"; done',
        "accelerate": "printf '%s|' \"$@\"; echo",
    }
    for name, body in programs.items():
        Path(name).write_text(f"#!/bin/sh\n{body}\n")
        Path(name).chmod(0o755)
    slurm = {"SLURM_JOB_NODELIST": "x", "SLURM_NNODES": "2", "SLURM_GPUS_ON_NODE": "4"}
    variables = os.environ | slurm | {"PATH": f"{Path.cwd()}:{os.environ['PATH']}"}
    script = tiny.ROOT / "accelerate_configs" / "slurm.sbatch"
    printed = subprocess.check_output(["bash", script, "-m", "rlhf", "train", "my run.yaml"], env=variables, text=True)
    from accelerate.commands.launch import launch_command_parser

    for rank, line in zip(range(2), printed.splitlines(), strict=True):
        parsed = launch_command_parser().parse_args(line.split("|")[1:-1])
        assert (parsed.machine_rank, parsed.num_machines, parsed.num_processes) == (rank, 2, 8)
        assert (parsed.main_process_ip, parsed.training_script_args) == ("first", ["train", "my run.yaml"])
        assert (tiny.ROOT / parsed.config_file).is_file()


def test_a_launch_that_connects_no_processes_is_refused(small_run):
    config = {"compute_environment": "LOCAL_MACHINE", "distributed_type": "MULTI_CPU", "num_processes": 2}
    Path("config.yaml").write_text(yaml.safe_dump(config | {"use_cpu": True}))
    with launching.launched(Path("config.yaml"), "-m", "rlhf", "train", *small_run, "--reward", "a:b") as (launcher,):
        assert launcher.wait() != 0 and "multi_cpu.yaml" in launcher.stderr and not Path("run").exists()


@pytest.mark.parametrize(
    "variables, fix",
    [
        ({"ACCELERATE_USE_DEEPSPEED": "true"}, "fsdp2.yaml"),
        ({"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "1"}, "fsdp2.yaml"),
        ({"WORLD_SIZE": "2"}, "multi_gpu.yaml"),
    ],
)
def test_unsupported_launches_are_refused(variables, fix, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(rlhf.UsageError, match=fix):
        tiny.trainer()


def test_the_launchers_single_thread_gives_way_to_a_share_of_the_cores(monkeypatch):
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 8)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(6), raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert choose_threads(None) == 1
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")
    assert (choose_threads(None), choose_threads(1)) == (6, 1)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert choose_threads(None) == 3


def saved():
    return [Position.of(path) for path in list_checkpoints(Path("run/checkpoints"))]


# On two machines, no launcher ends the other's process for us.
@pytest.mark.parametrize(
    "fault, config, machines, cause, checkpoints",
    [
        tiny.wide("mistake while the others wait", "multi_machine", 2, "returned 0 scores", [(1, None)]),
        ("raises in a pass", "multi_cpu", 1, "the planted fault", [(1, 0)]),
        tiny.wide("raises in a pass", "fsdp2", 2, "the planted fault", []),
        tiny.wide("raises between collectives", "multi_machine", 2, "the planted fault", []),
        ("killed in a pass", "fsdp2", 1, "Process 1 has ended", []),
        tiny.wide("killed while the others wait", "multi_machine", 2, "Process 1 has ended", []),
    ],
)
def test_pitfall_13_a_failure_on_one_rank_ends_all_and_is_printed_once(
    fault, config, machines, cause, checkpoints, small_run
):
    with launching.launched(config, "-m", "tests.faulty", fault, *small_run, machines=machines) as launchers:
        launching.wait_for(Path("struck").exists, launchers)
        assert all(launcher.wait(PATIENCE) != 0 for launcher in launchers)
        print(f"all had ended after {time.time() - Path('struck').stat().st_mtime:.1f} s")
    printed = "".join(launcher.stderr for launcher in launchers)
    assert printed.count(cause) == 1 and printed.count("Traceback (most") == ("planted" in cause), printed
    assert saved() == checkpoints


@pytest.mark.parametrize(
    "config, machines, number",
    [
        tiny.wide("single_device", 1, signal.SIGINT),
        ("fsdp2", 1, signal.SIGTERM),
        tiny.wide("multi_machine", 2, signal.SIGINT),
    ],
)
def test_a_signal_to_one_launcher_saves_and_stops_every_process(config, machines, number, small_run):
    with launching.launched(config, "-m", "tests.faulty", "slow", *small_run, machines=machines) as launchers:
        count = 1 if config == "single_device" else 2
        launching.wait_for(lambda: len(list(Path().glob("waiting-*"))) == count, launchers)
        start = time.time()
        launchers[-1].process.send_signal(number)
        assert all(launcher.wait(PATIENCE) != 0 for launcher in launchers)
        print(f"all had ended after {time.time() - start:.1f} s")
    assert saved() == [(1, None)]
    assert "".join(launcher.stderr for launcher in launchers).count("Stopped, and saved") == 1


@pytest.mark.wide
def test_a_killed_launchers_processes_save_and_stop(small_run):
    with launching.launched("multi_cpu", "-m", "tests.faulty", "slow", *small_run) as (launcher,):
        launching.wait_for(lambda: len(list(Path().glob("waiting-*"))) == 2, [launcher])
        workers = psutil.Process(launcher.process.pid).children()
        launcher.process.kill()
        _, left = psutil.wait_procs(workers, PATIENCE)
        running = [worker for worker in left if worker.status() != psutil.STATUS_ZOMBIE]
        for worker in running:
            worker.kill()
    assert not running and saved() == [(1, None)]


def test_a_rewards_forked_worker_dies_when_it_is_terminated():
    def reward(completions):
        worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=(PATIENCE,))
        worker.start()
        worker.terminate()
        worker.join()
        return [worker.exitcode] * len(completions)

    assert [line["reward/mean"] for line in tiny.train(reward=reward).metrics[1:]] == [-signal.SIGTERM] * 2


@pytest.mark.parametrize("number, status", [(signal.SIGINT, 130), tiny.wide(signal.SIGTERM, 143)])
def test_a_signal_gives_the_shells_exit_status_and_no_traceback(number, status, small_run):
    command = [sys.executable, "-m", "tests.faulty", "slow", *small_run]
    with subprocess.Popen(command, env=launching.environment(), stderr=subprocess.PIPE, text=True) as process:
        while not list(Path().glob("waiting-*")) and process.poll() is None:
            time.sleep(0.05)
        process.send_signal(number)
        stderr = process.communicate(timeout=PATIENCE)[1]
    assert process.returncode == status and saved() == [(1, None)] and "Traceback" not in stderr
    if number == signal.SIGINT:
        assert Path(stderr.split("repeat the command with --output ")[1].strip(), "config.yaml").exists()


def test_the_slurm_example_with_vllm_starts_a_server_and_a_launcher_on_each_machine():
    programs = {
        "scontrol": "printf 'first\\nsecond\\n'",
        "srun": 'shift 3; for id in 0 1; do SLURM_NODEID=$id SLURMD_NODENAME=machine$id "$@"; done',
        "vllm": f'echo "$CUDA_VISIBLE_DEVICES $VLLM_API_KEY $*" > {Path.cwd()}/$SLURMD_NODENAME; sleep 1',
        "curl": f"sleep 0.2; test -s {Path.cwd()}/$SLURMD_NODENAME",
        "accelerate": "printf '%s|' \"$@\"; echo",
    }
    for name, body in programs.items():
        Path(name).write_text(f"#!/bin/sh\n{body}\n")
        Path(name).chmod(0o755)
    slurm = {"SLURM_JOB_NODELIST": "x", "SLURM_NNODES": "2"}
    variables = os.environ | slurm | {"PATH": f"{Path.cwd()}:{os.environ['PATH']}"}
    command = ["bash", "accelerate_configs/slurm_vllm.sbatch", "big", "-m", "rlhf", "train", "my run.yaml"]
    printed = subprocess.check_output(command, env=variables, cwd=tiny.ROOT, text=True)
    from accelerate.commands.launch import launch_command_parser

    servers = [Path(f"machine{rank}").read_text().split() for rank in range(2)]
    assert servers[0][:4] == servers[1][:4] == ["6,7", servers[0][1], "serve", "big"] and len(servers[0][1]) == 32
    for rank, line in zip(range(2), printed.splitlines(), strict=True):
        parsed = launch_command_parser().parse_args(line.split("|")[1:-1])
        assert (parsed.machine_rank, parsed.num_machines, parsed.num_processes) == (rank, 2, 12)
        *others, urls = parsed.training_script_args
        assert others == ["train", "my run.yaml", "--model", "big", "--engine"]
        assert rlhf.Config(**tiny.settings(engine=urls)).engine == ["http://first:8000", "http://second:8000"]
