"""A slow environment, tool or reward delays only its own episode, and timing changes nothing but the rounding.

No test here is timed: a call waits for an event that only another episode's progress can set.
"""

import asyncio
import random
import threading
import time

import pytest

import rlhf
from tests import dialogues, tiny

PATIENCE = 60  # seconds, after which a test that would hang fails
SETTINGS = {"prompts": [{"prompt": "go", "name": name} for name in "abcd"], "batch_size": 4, "reward": [], "stop": []}
SETTINGS["eval_prompts"] = [{"prompt": "held", "name": "e"}]


def waiting_for_the_others(method, patience=PATIENCE):
    """An environment of three turns. In `method`, episode a waits until the three others have been closed."""
    closed = threading.Semaphore(0)

    class Waiting:
        overtaken = False

        def wait(self, here):
            if here == method and self.name == "a" and self.turns < 2:
                Waiting.overtaken = all(closed.acquire(timeout=patience) for _ in range(3))

        def reset(self, options):
            self.name = options["name"]
            self.turns = 0
            self.wait("reset")

        def step(self, action):
            self.turns += 1
            self.wait("step")
            return "on", 1, self.turns == 3, False, {}

        def close(self):
            closed.release()

    return Waiting


@pytest.mark.parametrize("method", ["reset", "step"])
def test_the_other_episodes_end_while_one_waits_for_its_environment(method):
    environment = waiting_for_the_others(method)
    episodes, _ = dialogues.rolled_out(environment=environment, **SETTINGS)
    assert environment.overtaken and [episode.score for episode in episodes] == [3] * 4


class Counting(rlhf.Connector):
    count = 0

    def action(self, text, episode):
        self.count += 1
        return f"{self.count} {text}"

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


@pytest.mark.parametrize("settings", [{"lockstep_turns": True}, {"connectors": Counting}], ids=["set", "connector"])
def test_in_lockstep_no_episode_goes_ahead_and_the_wait_is_the_environments_time(settings):
    environment = waiting_for_the_others("step", patience=0.5)
    _, line = dialogues.rolled_out(environment=environment, **SETTINGS | settings)
    assert not environment.overtaken and line["time/environment"] > 0.4
    assert line["time/sample"] + line["time/environment"] < line["time/iteration"]


class Jittery(dialogues.Chatter):
    def reset(self, seed, options):
        time.sleep(random.SystemRandom().random() / 20)
        return super().reset(seed, options)

    def step(self, text):
        time.sleep(random.SystemRandom().random() / 20)
        return super().step(text)


class LogsInOrder(rlhf.Callback):
    def on_episode_start(self, run, episode):
        run.log("order", episode.id.number, reduce="ema")

    def on_episode_step(self, run, episode):
        run.log("order", episode.id.number + len(episode.tokens), reduce="ema")


def test_timing_changes_no_episode_no_batch_of_a_reward_and_no_logged_value():
    def outcome(**settings):
        batches = []
        keep = dialogues.Keep()
        reward = {"spec": lambda completions: batches.append(completions) or [len(completions[0])] * len(completions)}
        settings |= {"reward": reward | {"concurrency": 3}, "callbacks": [keep, LogsInOrder], "batch_size": 16}
        line = next(iter(dialogues.trainer(environment=Jittery, **settings)))
        order = next(value for key, value in line.items() if key.endswith("order"))
        return [(episode.tokens, episode.score) for episode in keep.episodes], sorted(batches), order

    assert outcome() == outcome(lockstep_turns=True) == outcome(step_concurrency=1)


def test_lockstep_turns_repeat_and_resume_bit_for_bit_whatever_the_timing():
    settings = {"environment": Jittery, "lockstep_turns": True, "iterations": 3, "checkpoint": {"every": 1}}
    next(iter(dialogues.trainer(**settings, output="stopped")))
    resumed = dialogues.trainer(**settings, output="stopped", resume="must")
    assert resumed.iteration == 1
    assert tiny.outcome(resumed.run().output) == tiny.outcome(dialogues.trainer(**settings).run().output)


def test_a_reward_that_waits_starts_while_other_episodes_are_still_sampled():
    scored = threading.Event()
    calls = []

    async def reward(completion):
        calls.append(completion)
        scored.set()
        return len(completion)

    keep = dialogues.Keep()
    run = tiny.trainer(reward=reward, max_new_tokens=40, batch_size=16, evaluation={"every": 0}, callbacks=keep)
    engine = run.rollouts.spec.engine
    step = engine.step
    ended = []
    overlaps = []

    def step_after_the_first_score():
        if ended:
            overlaps.append(scored.wait(PATIENCE))
        ended.extend(completions := step())
        return completions

    engine.step = step_after_the_first_score
    next(iter(run))
    assert overlaps and all(overlaps) and len(calls) == 16
    assert [episode.score for episode in keep.episodes] == [len(episode.completion) for episode in keep.episodes]


def test_an_early_reward_skips_an_episode_whose_environment_failed():
    class Failing(dialogues.Chatter):
        def reset(self, seed, options):
            return 1 / (options["name"] != "b") and (options["name"], {})

        def step(self, text):
            return None, None, True, False, {}

    reward = {"spec": lambda completions, name: [ord(own) for own in name], "concurrency": 2}
    episodes, _ = dialogues.rolled_out(environment=Failing, **SETTINGS | {"reward": reward})
    assert {e.columns["name"]: e.score for e in episodes} == {"a": 97, "b": None, "c": 99, "d": 100}


def test_after_an_error_an_environment_is_closed_only_once_its_call_has_returned():
    events = []
    in_reset = threading.Event()

    class Mixed:
        def reset(self, options):
            self.name = options["name"]
            if self.name == "a":
                in_reset.set()
                time.sleep(0.5)
            events.append(("reset", self.name))

        def step(self, action):
            return in_reset.wait(PATIENCE) and "not a step's result"

        def close(self):
            events.append(("close", self.name))

    with pytest.raises(rlhf.UsageError, match="step returned"):
        dialogues.rolled_out(environment=Mixed, **SETTINGS)
    assert all([what for what, name in events if name == own] == ["reset", "close"] for own in "abcd")


def test_quick_replies_share_a_wave_of_a_model_that_is_sampled_in_waves(monkeypatch):
    monkeypatch.setattr("rlhf.rollout.coroutines.GRACE_SECONDS", PATIENCE)
    found, expected = (
        dialogues.rolled_out(architecture="lfm2", environment=Jittery, lockstep_turns=lockstep)[1]
        for lockstep in (False, True)
    )
    assert found["sampler/occupancy"] == expected["sampler/occupancy"]


def test_an_async_environment_that_is_still_waiting_is_closed_after_an_error_elsewhere():
    closed = []
    is_waiting = threading.Event()

    class Hanging:
        def reset(self, options):
            self.name = options["name"]

        async def step(self, action):
            if self.name == "a":
                is_waiting.set()
            while self.name not in closed and (self.name == "a" or not is_waiting.is_set()):
                await asyncio.sleep(0.01)

        async def close(self):
            closed.append(self.name)

    with pytest.raises(rlhf.UsageError, match="step returned"):
        dialogues.rolled_out(environment=Hanging, step_timeout=PATIENCE, **SETTINGS)
    assert sorted(closed) == list("abcd")
