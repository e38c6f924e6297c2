"""Whatever a user's code does, it neither hangs a run nor changes its numbers."""

import asyncio
import os
import pty
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest
import torch

import rlhf
from rlhf.chat.markup import Markup
from rlhf.rewards.event_loops import EventLoops
from rlhf.rewards.timeouts import guarded
from rlhf.runtime import gpu_affinity, interrupts
from rlhf.utils import specs
from tests import dialogues, launching, tiny
from tests.dialogues import ending, going, replying
from tests.rewards.test_rewards import scored

PATIENCE = 60  # seconds


class Odd(BaseException):
    pass


def meddle(model):
    torch.set_default_dtype(torch.float64)
    torch.set_default_device("meta")
    torch.set_num_threads(3)
    torch.set_float32_matmul_precision("medium")
    torch.autocast("cpu", torch.bfloat16).__enter__()
    torch.set_grad_enabled(not torch.is_grad_enabled())
    os.chdir("/")
    if model:
        model.train()


def modes():
    with_gradient = torch.ones(1, requires_grad=True) * 2
    depth = (torch.autocast_increment_nesting(), torch.autocast_decrement_nesting())
    product = torch.ones(1, 1) @ torch.ones(1, 1)
    precision = (torch.get_float32_matmul_precision(), torch.backends.mkldnn.matmul.fp32_precision)
    return (
        with_gradient.requires_grad,
        product.dtype,
        product.device,
        depth,
        precision,
        torch.get_num_threads(),
        Path.cwd(),
    )


def test_global_modes_that_user_code_changes_do_not_affect_training():
    def train(output, act):
        model = tiny.model("gpt2", resid_pdrop=0.5, max_position_embeddings=256)
        act_without_model = partial(act, None)  # these have no way to reach it
        act = partial(act, model)

        class Environment(dialogues.Chatter):
            def step(self, text):
                return act() or super().step(text)

            def close(self):
                act()

        class Connector(rlhf.Connector):
            rehearse = True
            observation = action = reward = lambda self, value, episode: act() or value
            state_dict = load_state_dict = lambda *_: act_without_model() or {}

        class Callback(rlhf.Callback):
            on_run_start = on_episode_start = on_episode_end = on_iteration_end = lambda *_: act()

        def evaluator(policy):
            act()
            return {"letters": sum(map(ord, policy.generate(["a"])[0]))}

        own = {"environment": Environment, "connectors": Connector, "callbacks": Callback, "step_concurrency": 1}
        own["reward"] = lambda completions: act() or tiny.lower_case(completions)
        own["reducers"] = {"ema": lambda values: act_without_model()}
        result = tiny.train(**own, model=model, output=output, max_turns=2, evaluation={"evaluators": evaluator})
        return tiny.without_times(result.metrics), tiny.weights(result.model)

    before = modes()
    lines, weights = train("meddled", meddle)
    assert modes() == before
    expected_lines, expected_weights = train("plain", lambda model: None)
    assert lines == expected_lines
    assert all(torch.equal(weights[name], expected_weights[name]) for name in weights)


@pytest.mark.parametrize(
    "line",
    [
        "torch.set_grad_enabled(False)",
        "mode = torch.inference_mode(); mode.__enter__()",
        "torch.backends.mkldnn.matmul.fp32_precision = 'bf16'",
        "with tempfile.TemporaryDirectory() as folder: os.chdir(folder)",
    ],
)
def test_importing_a_users_file_changes_no_global_mode(line):
    Path("mine.py").write_text(f"import os, tempfile, torch\n{line}\nscore = len")
    before = modes()
    specs.load("mine.py:score", "reward")
    assert modes() == before


@pytest.mark.parametrize("error", [Odd, asyncio.CancelledError, GeneratorExit, StopIteration])
def test_any_exception_of_a_reward_on_a_thread_costs_only_its_episode(error):
    def plain(completion):
        if completion == "bad":
            raise error
        return 1

    async def waiting(completion):
        return plain(completion)

    for entry in ({"spec": plain, "concurrency": 2}, waiting):
        assert [episode.score for episode in scored(entry, ["a", "bad"])[0]] == [1, None]


def test_an_interrupt_that_is_raised_on_a_thread_reaches_the_caller():
    def plain(completion):
        raise KeyboardInterrupt

    async def waiting(completion):
        plain(completion)

    async def in_a_task(completion):
        await asyncio.create_task(waiting(completion))

    for entry in ({"spec": plain, "concurrency": 2}, waiting, in_a_task):
        with pytest.raises(KeyboardInterrupt):
            scored(entry, ["a", "b"])


@pytest.mark.parametrize("where", ["callback", "connector", "evaluator"])
def test_a_hook_that_exits_stops_the_run_with_an_error_and_a_checkpoint(where):
    def leave(iteration):
        return sys.exit(0) if iteration == 2 else {}

    class Callback(rlhf.Callback):
        def on_iteration_start(self, run):
            leave(run.iteration)

    class Connector(rlhf.Connector):
        def update(self, episodes):
            leave(episodes[0].id.iteration)

    hooks = {
        "callback": {"callbacks": Callback},
        "connector": {"connectors": Connector},
        "evaluator": {"evaluation": {"every": 1, "evaluators": lambda policy: leave(policy.iteration)}},
    }
    with pytest.raises(rlhf.TrainingError, match="SystemExit"):
        tiny.train(**hooks[where], output="run", iterations=3)
    assert list(Path("run/checkpoints").iterdir())


def test_a_score_that_a_bare_except_made_up_is_not_kept():
    def score():
        with suppress(BaseException):
            signal.raise_signal(signal.SIGINT)
        return 0

    kept = []
    with pytest.raises(KeyboardInterrupt), interrupts.caught(), suppress(interrupts.Cancelled):
        kept.append(interrupts.interruptibly(score, bool))
    assert not kept


def test_a_blocking_call_in_an_async_function_is_the_only_one_to_blame(monkeypatch):
    monkeypatch.setattr("rlhf.rewards.event_loops.GRACE_SECONDS", 0.4)
    loops = EventLoops()
    has_begun, is_blocking, released = threading.Event(), threading.Event(), threading.Event()

    async def block():
        is_blocking.set()
        released.wait(PATIENCE)

    async def blocks():
        await asyncio.create_task(block())

    async def waits():
        has_begun.set()
        await asyncio.sleep(PATIENCE)

    async def its_loop():
        return asyncio.get_running_loop()

    first_loop = guarded(its_loop, loops=loops)
    with ThreadPoolExecutor() as pool:
        innocent = pool.submit(guarded, waits, None, loops=loops)
        has_begun.wait()
        guilty = pool.submit(guarded, blocks, 0.3, loops=loops)
        is_blocking.wait()
        later = guarded(its_loop, 0.3, loops=loops)
    assert (guilty.result().cause, guilty.result().blameless) == ("took over 0.3 s", False)
    assert innocent.result().blameless and isinstance(later, asyncio.AbstractEventLoop) and later is not first_loop
    released.set()
    asyncio.run_coroutine_threadsafe(its_loop(), first_loop).result()
    assert guarded(its_loop, loops=loops) is first_loop  # to which clients are bound


def write_reward(folder, points):
    Path(folder, "parts").mkdir(parents=True, exist_ok=True)
    Path(folder, "grading_utils.py").write_text(f"POINTS = {points}")
    Path(folder, "parts", "inner.py").write_text("from grading_utils import POINTS")
    Path(folder, "random.py").write_text("raise ImportError")
    lazy = "def score():\n    import grading_utils\n    return grading_utils.POINTS, parts.inner.POINTS"
    Path(folder, "reward.py").write_text(f"import parts.inner, random\n{lazy}")
    return specs.load(f"{folder}/reward.py:score", "reward")


def test_each_file_gets_its_own_neighbours_and_sees_their_edits():
    first, second = write_reward("maths", 1), write_reward("style", 2)
    assert (first(), second()) == ((1, 1), (2, 2))
    assert (write_reward("maths", 3)(), write_reward("style", 4)()) == ((3, 3), (4, 4))


@pytest.mark.parametrize("form", [str, lambda text: [{"role": "user", "content": text}]], ids=["text", "messages"])
def test_a_huge_reply_is_cut_by_a_connector_or_ends_the_episode_unread(form, monkeypatch):
    encode, read = Markup.encode, []
    monkeypatch.setattr(Markup, "encode", lambda self, text, **k: read.append(len(text)) or encode(self, text, **k))
    environment = replying(going(form("word " * 1_000_000), 1), ending(1))
    settings = {"environment": environment, "reward": [], "prompts": ["hi"], "batch_size": 1, "iterations": 2}
    (episode,), _ = dialogues.rolled_out(**settings)
    assert (episode.truncated, episode.score) == (True, 1) and sum(read) < 20_000
    (episode,), _ = dialogues.rolled_out(**settings, connectors=rlhf.Truncate(reply=9))
    assert episode.score == 2 and "user:word word<end>" in dialogues.text_of(episode)


def test_a_timed_reward_keeps_its_rank_and_gpu(monkeypatch):
    monkeypatch.setattr(gpu_affinity.Placement, "of_this_process", lambda: gpu_affinity.Placement("3", 3))
    Path("stand_in").mkdir()
    cuda = "import threading\nown = threading.local()\ndef set_device(index): own.index = index"
    Path("stand_in/cuda_stand_in.py").write_text(cuda)
    Path("stand_in/torch.py").write_text(
        "import cuda_stand_in as cuda\nfrom unittest.mock import Mock\nbackends = Mock()"
    )
    monkeypatch.syspath_prepend("stand_in")

    def placed(completion):
        import torch

        on_a_thread = ThreadPoolExecutor().submit(lambda: torch.cuda.own.index).result()
        return {"score": int(os.environ["LOCAL_RANK"]), "gpu": torch.cuda.own.index, "thread": on_a_thread}

    (episode,), _ = scored({"spec": placed, "timeout": PATIENCE}, ["a"])
    assert episode.parts == {"placed": 3, "placed/gpu": 3, "placed/thread": 3}


DEAF = {
    "a bare except": "while True:\n        try: time.sleep(1)\n        except: pass",
    "a thread that holds the GIL": "threading.Timer(0.05, re.match, ['(a+)+b', 'a' * 99]).start(); time.sleep(99)",
}


@pytest.mark.parametrize("kind, status", [*zip(DEAF, [130, -signal.SIGKILL], strict=True)])
def test_a_second_signal_ends_the_process(kind, status):
    script = (
        "import re, sys, threading, time, unittest.mock\n"
        "sys.modules['torch'] = unittest.mock.Mock()\n"  # it would take seconds to import
        "from rlhf.runtime import interrupts\n"
        f"with interrupts.caught():\n    print(flush=True)\n    {DEAF[kind]}"
    )
    with subprocess.Popen([sys.executable, "-c", script], env=launching.environment(), stdout=subprocess.PIPE) as child:
        try:
            child.stdout.readline()
            time.sleep(0.5)
            child.send_signal(signal.SIGINT)
            time.sleep(1.5)
            assert child.poll() is None
            child.send_signal(signal.SIGINT)
            assert child.wait(PATIENCE) == status
        finally:
            child.kill()


@pytest.mark.parametrize("channel", [os.pipe, pty.openpty])
def test_a_closed_terminal_or_pipe_ends_nothing(channel):
    script = (
        "import signal, sys\n"
        "from rlhf.runtime.terminal import outlive_the_terminal\n"
        "outlive_the_terminal()\n"
        "signal.raise_signal(signal.SIGHUP)\n"
        "print('a' * 100_000, file=sys.stderr)\n"
        "print('left in the buffer')"
    )
    reader, writer = channel()
    os.close(reader)
    done = subprocess.run([sys.executable, "-c", script], env=launching.environment(), stdout=writer, stderr=writer)
    os.close(writer)
    assert done.returncode == 0
