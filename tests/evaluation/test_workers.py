"""Evaluation in worker processes. Each takes seconds to start, so a test checks several things."""

import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest

import rlhf
from rlhf.cli import main
from tests import launching, tiny


def own_evaluator(policy):
    return {"own": sum(policy.score(["a", "b"], policy.generate(["a", "b"])))}


class Shaped(rlhf.Callback):
    """The filter's statistics show in what it logs."""

    evaluations = ()

    def on_episode_end(self, run, episode):
        run.log("shaped", episode.reward, "ema")

    def on_evaluation_end(self, run, metrics):
        self.evaluations = [*self.evaluations, run.iteration]
        run.log("evaluated", sum(self.evaluations))

    def state_dict(self):
        return {"evaluations": self.evaluations}

    def load_state_dict(self, state):
        self.evaluations = state["evaluations"]


def settings(model, output, **evaluation):
    own = {"every": 2, "judges": "reward_models.length:brevity", "evaluators": own_evaluator} | evaluation
    hooks = {"callbacks": Shaped, "connectors": rlhf.MeanStdFilter}
    size = {"iterations": 7, "learning_rate": 1e-2, "checkpoint": {"every": 3, "keep": 1}, "cpu_threads": 1}
    return {"model": model, "output": output, "evaluation": own, "eval_prompts": list("ABCDEFG")} | hooks | size


def by_iteration(run):
    """The weights and logs, whatever the order of the lines."""
    lines, samples, weights = tiny.outcome(run)
    metrics = [((line["iteration"], key), line[key]) for line in lines for key in line.keys() - {"iteration"}]
    assert len(dict(metrics)) == len(metrics)
    return dict(metrics), sorted(samples.splitlines()), weights


def workers(parent=None):
    children = psutil.Process(parent).children()
    return [child for child in children if child.status() != "zombie" and "rlhf.runtime.worker" in child.cmdline()]


@pytest.fixture(scope="module")
def blocking(tmp_path_factory, model_folder):
    return tiny.train(**settings(model_folder, str(tmp_path_factory.mktemp("blocking")))).output


def test_off_blocking_and_parallel_train_alike_and_report_alike():
    blocking = tiny.train(**settings(tiny.model(), "blocking")).output
    parallel = tiny.train(**settings(tiny.model(), "parallel", parallel=True))
    assert by_iteration("parallel") == by_iteration(blocking) and not workers()
    assert by_iteration(tiny.train(**settings(tiny.model(), "off", every=0)).output)[2] == by_iteration(blocking)[2]
    assert parallel.after["eval/evaluated"] == 2 + 4 + 6 + 7 and parallel.after["eval/reward/gain"] != 0
    assert sorted(os.listdir("parallel/checkpoints")) == sorted(os.listdir(blocking / "checkpoints"))


class Killer(rlhf.Callback):
    """Once when an evaluation is under way, and once when it has been logged after the last checkpoint."""

    def on_iteration_start(self, run):
        if run.iteration == int(os.environ["KILL_AT"]):
            while run.iteration == 6 and not Path("done 4").exists():
                time.sleep(0.05)
        if run.iteration == int(os.environ["KILL_AT"]) == 4:
            self.die()

    def on_checkpoint_start(self, run):
        if run.iteration == int(os.environ["KILL_AT"]) == 6:
            self.die()

    def die(self):
        Path("workers").write_text(" ".join(str(worker.pid) for worker in workers()))
        os.kill(os.getpid(), signal.SIGKILL)


def stuck_once(policy):
    Path(f"done {policy.iteration}").touch()
    time.sleep(600 if os.environ.get("KILL_AT") == "4" and policy.iteration == 2 else 0)
    return own_evaluator(policy)


def train_until_killed(model):
    tiny.train(**settings(model, "run", parallel=True, evaluators=stuck_once) | {"callbacks": [Shaped, Killer]})


@pytest.mark.wide
def test_a_killed_parallel_run_resumes_to_the_blocking_result_and_no_worker_outlives_it(model_folder, blocking):
    for iteration, kept in (("4", ["2", "3"]), ("6", None)):
        script = f"from tests.evaluation.test_workers import *; train_until_killed({model_folder!r})"
        done = subprocess.run([sys.executable, "-c", script], env=launching.environment(KILL_AT=iteration))
        assert done.returncode == -signal.SIGKILL
        assert kept in (None, [name[-1] for name in sorted(os.listdir("run/checkpoints"))])
        (pid,), deadline = map(int, Path("workers").read_text().split()), time.monotonic() + 20
        while psutil.pid_exists(pid) and psutil.Process(pid).status() != "zombie":
            assert time.monotonic() < deadline
            time.sleep(0.1)
    assert any(line["iteration"] == 4 and "eval/own" in line for line in tiny.read_lines("run/metrics.jsonl"))
    tiny.train(**settings(model_folder, "run", parallel=True, evaluators=stuck_once))
    assert by_iteration("run") == by_iteration(blocking)


class Tell(rlhf.Callback):
    def on_episode_end(self, run, episode):
        if run.evaluating:
            run.log(f"worker {os.getpid()}", 1, "sum")
            run.log(f"row {episode.prompt_index}", 1, "sum")


def counts(metrics, start):
    return sorted(value for key, value in metrics.items() if key.startswith(f"eval/{start} "))


@pytest.mark.wide
def test_pitfall_14_ten_episodes_over_five_workers_are_two_each():
    common = {"eval_prompts": list("ABCDEFGHIJ"), "iterations": 1, "lora.rank": 2, "learning_rate": 1e-2}
    result = tiny.train(**common, callbacks=Tell, evaluation={"duration": 10, "workers": 5})
    assert counts(result.after, "worker") == [2] * 5 and counts(result.after, "row") == [1] * 10
    alone = tiny.train(**common).after
    assert {key: result.after[key] for key in alone} == pytest.approx(alone, abs=1e-5)
    assert len(result.metrics) == 2 and os.listdir(result.output / "checkpoints") == ["iteration-00000001"]


@pytest.mark.wide
def test_seven_prompts_count_once_over_two_and_three_workers_and_tokens_are_exact():
    for count, duration, shares in ((2, {}, [3, 4]), (3, {}, [2, 2, 3]), (2, {"duration": 91, "unit": "tokens"}, None)):
        common = {"eval_prompts": list("ABCDEFG"), "iterations": 1, "callbacks": Tell}
        after = tiny.train(**common, evaluation={"parallel": True, "workers": count} | duration).after
        alone = tiny.train(**common, evaluation=duration).after
        assert counts(after, "row") == ([1] * 7 if shares else counts(alone, "row"))
        assert shares in (None, counts(after, "worker")) and after["eval/tokens"] == duration.get(
            "duration", alone["eval/tokens"]
        )
        assert after["eval/reward/mean"] == pytest.approx(alone["eval/reward/mean"])


def test_a_dead_worker_is_replaced_and_a_slow_one_piles_nothing_up(model_folder, blocking):
    def dies_once_and_dawdles(policy):
        if policy.iteration == 2 and not Path("died").exists():
            Path("died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(0.3)
        return own_evaluator(policy)

    run = tiny.trainer(**settings(model_folder, "run", parallel=True, evaluators=dies_once_and_dawdles))
    for line in run:
        evaluated = [each["iteration"] for each in tiny.read_lines("run/metrics.jsonl") if "eval/own" in each]
        assert max(evaluated, default=-2) >= line["iteration"] // 2 * 2 - 2
        assert len(list(Path("run").glob("checkpoints/*"))) <= 3  # the last, the best, and the one being evaluated
    assert by_iteration("run") == by_iteration(blocking)
    (warning,) = run.run().warnings
    assert "worker 0 was ended by 'Killed'" in warning


def test_auto_lasts_until_the_step_beside_it_ends_and_an_error_is_the_runs(model_folder):
    class Pace(rlhf.Callback):
        """The second step ends only when the worker has sampled twelve episodes beside it."""

        def on_episode_end(self, run, episode):
            with open(f"sampled {run.iteration} {run.evaluating}", "a") as file:
                file.write(".")
            sampled = Path("sampled 1 True")
            while (run.iteration, run.evaluating) == (2, False) and not (
                sampled.exists() and sampled.stat().st_size >= 12
            ):
                time.sleep(0.01)

    def fails_at_the_end(policy):
        return {"x": 1 / (3 - policy.iteration)}

    own = {"parallel": True, "every": 1, "duration": "auto", "evaluators": fails_at_the_end}
    with pytest.raises(rlhf.TrainingError, match="worker failed with ZeroDivisionError"):
        tiny.train(model=model_folder, output="run", iterations=3, callbacks=Pace, evaluation=own)
    sampled = {
        line["iteration"]: line["eval/episodes"] for line in tiny.read_lines("run/metrics.jsonl") if "eval/x" in line
    }
    assert sampled[0] == 3 and sampled[1] >= 12 and sampled[2] >= 2 and not workers()
    main(["export", "run", "--checkpoint", "3", "--output", "saved"])
    fixed = tiny.train(model=model_folder, output="run", iterations=3, evaluation={"every": 1, "duration": "auto"})
    assert fixed.after["eval/episodes"] == 3


def test_an_object_that_cannot_be_copied_to_a_worker_is_named():
    lock = threading.Lock()

    def guarded(completions):
        with lock:
            return [0] * len(completions)

    with pytest.raises(rlhf.UsageError, match="guarded cannot be copied to an evaluation worker"):
        tiny.trainer(reward=guarded, evaluation={"parallel": True})


def test_no_worker_outlives_a_run_whose_first_callback_fails(model_folder):
    class Failing(rlhf.Callback):
        def on_run_start(self, run):
            raise KeyError("planted")

    run = tiny.trainer(model=model_folder, evaluation={"parallel": True}, callbacks=Failing)
    assert workers()
    with pytest.raises(KeyError, match="planted"):
        run.run()
    assert not workers()
