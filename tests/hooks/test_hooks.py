"""Callbacks and connectors: their order, their state, and their mistakes."""

import math
import random
import signal
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import pytest
import yaml

import rlhf
from rlhf.cli import main
from rlhf.episode import Episode, EpisodeId
from tests import tiny

SCORED = ["prompt", "on_episode_start", "action", "terminal", "on_episode_step", "reward", "on_episode_end"]


class Recorder(rlhf.Connector):
    def __init__(self, seen):
        self.seen = seen

    def observation(self, observation, episode):
        self.seen.append(("terminal" if episode.ending else "prompt", episode))
        return f"[{observation}]"

    def action(self, text, episode):
        self.seen.append(("action", episode))
        return f"<{text}>"

    def reward(self, reward, episode):
        self.seen.append(("reward", episode))
        return reward + 100


def listener(seen):
    def note(event):
        def method(self, run, detail=None):
            seen.append((event, detail if "episode" in event else run.iteration))

        return method

    return type("Listener", (rlhf.Callback,), {event: note(event) for event in dir(rlhf.Callback) if "on_" in event})()


def length_unless_held(prompts, completions):
    return [math.nan if prompt == "[held]" else len(text) for prompt, text in zip(prompts, completions, strict=True)]


@pytest.mark.parametrize("duration", [{"duration": 30}, {"duration": 101, "unit": "tokens"}], ids=str)
def test_each_episode_has_the_documented_order_however_it_ends(duration):
    seen = []
    hooks = {"connectors": Recorder(seen), "callbacks": listener(seen), "reward": length_unless_held}
    stops = [*tiny.COMMON_STOPS[:20], *"abcdefghijklmnopqrstuvw"]
    tiny.train(**hooks, stop=stops, batch_size=24, evaluation=duration)
    stories, endings = defaultdict(list), Counter()
    for event, episode in seen:
        if isinstance(episode, Episode):
            stories[id(episode)].append((event, episode))
    for story in stories.values():
        episode = story[0][1]
        endings["eval" if episode.id.stream else "train", episode.ending, episode.failure is not None] += 1
        assert [event for event, _ in story] == [e for e in SCORED if e != "reward" or episode.score is not None]
        asked = episode.prompt[1:-1]
        assert episode.observations == [f"[{asked}]", f"[{asked}<{episode.raw_completion}>]"]
        assert episode.tokens[: len(asked) + 2] == tiny.tokenizer().encode(f"[{asked}]")
        if episode.score is not None:
            assert (episode.score, episode.reward) == (len(episode.raw_completion) + 2, episode.score + 100)
    ways = {(split, ending) for split in ("train", "eval") for ending in ("stop_token", "stop_string", "length")}
    assert {key[:2] for key in endings} == ways | ({("eval", "budget")} if "unit" in duration else set())
    assert any(failed for _, _, failed in endings)


def test_a_run_has_the_documented_order():
    seen = []
    tiny.train(callbacks=listener(seen), batch_size=1, eval_prompts=["one"], checkpoint={"every": 2})
    episode = [(f"on_episode_{moment}", None) for moment in ("start", "step", "end")]

    def around(name, iteration, *inside):
        return [(f"on_{name}_start", iteration), *inside, (f"on_{name}_end", iteration)]

    assert [(event, None if "episode" in event else at) for event, at in seen] == [
        ("on_run_start", 0),
        *around("evaluation", 0, *episode),
        *around("iteration", 1, *episode),
        *around("iteration", 2, *episode, *around("evaluation", 2, *episode)),
        *around("checkpoint", 2),
        ("on_run_end", 2),
    ]


def test_connectors_run_in_order_and_reported_rewards_stay_raw():
    plain = tiny.train(iterations=1).metrics
    shaped = tiny.train(iterations=1, connectors=[rlhf.ClipReward(high=-1), rlhf.LengthPenalty(0.5)]).metrics
    assert shaped[0]["eval/reward/mean"] == plain[0]["eval/reward/mean"]
    assert shaped[1]["reward/mean"] == plain[1]["reward/mean"] == plain[1]["reward/trained"]
    assert shaped[1]["reward/trained"] == pytest.approx(-1 - 0.5 * plain[1]["length/mean"])


def test_the_filter_learns_from_each_training_batch_and_is_frozen_in_evaluation():
    seen, connector = [], rlhf.MeanStdFilter(clip=1.5)
    tiny.train(connectors=[rlhf.LengthPenalty(1), connector], callbacks=listener(seen), iterations=3)
    ended = [episode for event, episode in seen if event == "on_episode_end"]
    trained, last_evaluation = [episode for episode in ended if not episode.id.stream], ended[-3:]
    before = np.array([episode.score - len(episode.actions) for episode in trained])
    assert connector.count == 24
    for done, episodes in ((8, trained[:8]), (24, trained[16:] + last_evaluation)):
        raw = np.array([episode.score - len(episode.actions) for episode in episodes])
        expected = ((raw - before[:done].mean()) / before[:done].std()).clip(-1.5, 1.5)
        assert [episode.reward for episode in episodes] == pytest.approx(expected)


def test_a_filtered_column_reaches_the_reward_and_the_data_stays_as_it_is():
    rows, got = [{"prompt": f"row {n}", "size": 1e9 + n} for n in range(4)], []
    settings = {"prompts": rows, "eval_prompts": rows[:1], "batch_size": 4, "evaluation.every": 0, "iterations": 3}
    tiny.train(**settings, connectors=rlhf.MeanStdFilter(column="size"), reward=lambda size: got.append(size) or size)
    assert sorted(got[1]) == sorted(got[2]) == pytest.approx((np.arange(4) - 1.5) / np.std(range(4)))
    assert rows[1]["size"] == 1e9 + 1


def running(**columns):
    return Episode(EpisodeId(), 0, 0, [1] * 7, [False] * 2 + [True] * 5, columns=columns)


def test_the_built_in_connectors_change_prompts_completions_and_rewards():
    chat = [{"role": "system", "content": "s"}, {"role": "user", "content": "{x}"}]
    template = rlhf.PromptTemplate("{{{topic}}} {prompt}?")
    assert template.observation("why {topic}", running(topic=7)) == "{7} why {topic}?"
    assert template.observation(chat, running(topic="t")) == [chat[0], {"role": "user", "content": "{t} {x}?"}]
    short = rlhf.Truncate(prompt=3, completion=2)
    assert (short.observation("abcde", running()), short.action("abcde", running())) == ("cde", "ab")
    assert rlhf.Truncate(completion=2).observation("abcde", running()) == "abcde"
    answers = {"<think>a</think> b": "b", "a</think>b": "b", "<think>the answer is b": "", " plain": " plain"}
    assert {text: rlhf.StripReasoning().action(text, running()) for text in answers} == answers
    assert rlhf.StripReasoning(opened=True).action("it may be b", running()) == ""
    assert [rlhf.ClipReward(-1, 2).reward(value, running()) for value in (-3, 0.5, 3)] == [-1, 0.5, 2]
    assert [rlhf.LengthPenalty(0.5, free).reward(1, running()) for free in (0, 3, 9)] == [-1.5, 0, 1]


def test_a_connector_may_be_what_makes_a_prompt_fit():
    class Shorten(rlhf.Connector):
        def observation(self, observation, episode):
            return observation[:5]

    for connector in (rlhf.Truncate(prompt=5), Shorten()):
        result = tiny.train(prompts=["x" * 500], connectors=connector, iterations=1)
        assert tiny.read_lines(result.output / "samples.jsonl")[3]["prompt"] == "xxxxx"


def test_a_connector_that_returns_nan_makes_the_episode_invalid():
    class Odd(rlhf.Connector):
        def reward(self, reward, episode):
            return math.nan if episode.id.number % 4 == 0 else reward

    assert tiny.train(connectors=Odd).metrics[1]["reward/invalid"] == 2


def hook(base, **methods):
    return type("Mine", (base,), methods)


def logs(key):
    return hook(rlhf.Callback, on_iteration_end=lambda self, run, metrics: run.log(key, 1))


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"callbacks": hook(rlhf.Callback, on_episode_ends=lambda *_: 0)}, "Did you mean 'on_episode_end'"),
        ({"callbacks": hook(rlhf.Callback, on_run_end=lambda self: 0)}, r"def on_run_end\(self, run\)"),
        ({"callbacks": hook(rlhf.Callback, on_run_end=lambda *_: 0, state_dict=lambda _: {})}, "Add load_state_dict"),
        ({"callbacks": hook(rlhf.Callback, on_run_end=lambda *_: 0, state_dict=lambda _: {1: 2})}, "the key 1"),
        ({"callbacks": rlhf.ClipReward(0)}, "is no rlhf.Callback"),
        ({"callbacks": "Mine"}, "is no spec"),
        ({"connectors": hook(rlhf.Connector, rewards=lambda *_: 0)}, "would never be called"),
        ({"connectors": {"spec": "rlhf:ClipReward", "kwargs": {"lo": 1}}}, "Cannot make the connector ClipReward"),
        ({"connectors": {"spec": "rlhf:ClipReward", "low": 1}}, r"connectors\[0\] has no setting 'low'.*kwargs"),
        ({"connectors": "rlhf:ClipRewards"}, "Did you mean 'ClipReward'"),
        ({"connectors": rlhf.PromptTemplate("{topic}")}, r"prompts\[0\]: PromptTemplate needs the column 'topic'"),
        ({"connectors": rlhf.PromptTemplate("{prompt}" * 9)}, r"prompts\[3\].*do not fit"),
        ({"connectors": {"spec": "rlhf:PromptTemplate", "kwargs": {"template": "{prompt.__class__}"}}}, "refused"),
        ({"reducers": {"ema": rlhf.ClearingEMA()}}, "the class itself"),
    ],
)
def test_a_mistake_is_refused_before_the_run(settings, message):
    with pytest.raises(rlhf.UsageError, match=message):
        tiny.trainer(**settings)


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"connectors": hook(rlhf.Connector, **{method: lambda *_: None})}, f"Mine.{method} returned None")
        for method in ("observation", "action", "reward")
    ]
    + [({"callbacks": logs("reward/mean")}, "'reward/mean', which the line has already")],
)
def test_a_mistake_that_only_a_call_can_show_is_refused_at_its_first_use(settings, message):
    with pytest.raises(rlhf.UsageError, match=message):
        tiny.train(**settings)


class Tally(rlhf.Callback):
    """Counts every event, and at the one that `trouble` names does what it says."""

    def __init__(self, trouble=None):
        self.counts, self.trouble = Counter(), trouble or {}

    def note(self, run, event):
        self.counts[event] += 1
        run.log(event, self.counts[event], "ema")
        if run.iteration == 2 and event in self.trouble:
            self.trouble.pop(event)()

    def on_iteration_start(self, run):
        self.note(run, "start")

    def on_episode_end(self, run, episode):
        self.note(run, "held-out episode" if run.evaluating else "episode")

    def on_evaluation_end(self, run, metrics):
        self.note(run, "evaluation")

    def on_iteration_end(self, run, metrics):
        self.note(run, "end")

    def state_dict(self):
        return {"counts": self.counts, "$tensor": -math.inf}

    def load_state_dict(self, state):
        assert state["$tensor"] == -math.inf
        self.counts = Counter(state["counts"])


@pytest.mark.parametrize("event", ["start", "episode", "held-out episode", "evaluation", "end"])
@pytest.mark.parametrize("error", [SystemExit, ZeroDivisionError])
def test_pitfall_15_hooks_and_reducers_resume_whatever_stops_them(model_folder, event, error):
    def train(output, trouble=None):
        hooks = {"callbacks": Tally(trouble), "connectors": "rlhf:MeanStdFilter"}
        tiny.train(model=model_folder, output=output, iterations=3, evaluation={"every": 1}, **hooks)

    with pytest.raises(error):
        train("run", {event: lambda: signal.raise_signal(signal.SIGTERM) if error is SystemExit else 1 / 0})
    assert list(Path("run/checkpoints").iterdir())
    train("run")
    train("unbroken")
    assert tiny.outcome("run") == tiny.outcome("unbroken")


def test_evaluation_leaves_no_trace_in_a_connector_or_a_generator():
    class Counts(rlhf.Connector):
        count = 0

        def reward(self, reward, episode):
            self.count += 1
            return reward * self.count

        def state_dict(self):
            return {"count": self.count}

        def load_state_dict(self, state):
            self.count = state["count"]

    def noisy(completions):
        return [random.random() + np.random.rand() + float(tiny.torch.rand(())) for _ in completions]

    def trained(every):
        random.seed(0)
        np.random.seed(0)
        return tiny.train(reward=noisy, connectors=Counts, evaluation={"every": every}).model

    assert not tiny.changed(tiny.weights(trained(0)), trained(1))


HOOKS = """
import rlhf

class Words(rlhf.Callback):
    def __init__(self, key):
        self.key = key

    def on_episode_end(self, run, episode):
        run.log(self.key, len(episode.prompt.split()), "last")

def last(values):
    return values[-1]
"""


def test_hooks_come_from_yaml_and_the_stored_config_repeats_them(model_folder, monkeypatch):
    Path("hooks.py").write_text(HOOKS)
    settings = {
        "callbacks": [{"spec": "hooks.py:Words", "kwargs": {"key": "words"}}],
        "reducers": {"last": "hooks.py:last"},
        "connectors": [rlhf.PromptTemplate("a b c d e f g h {prompt}"), rlhf.MeanStdFilter(clip=3)],
    }
    result = tiny.train(model=model_folder, **settings)
    assert result.before["eval/words"] == 10
    stored = yaml.safe_load((result.output / "config.yaml").read_text())["connectors"][1]
    assert stored == {
        "spec": "rlhf:MeanStdFilter",
        "kwargs": {"demean": True, "destd": True, "clip": 3, "column": None},
    }
    monkeypatch.chdir("runs")
    main(["train", str(result.output / "config.yaml"), "--output", "again"])
    assert tiny.outcome("again") == tiny.outcome(result.output)
    with pytest.raises(rlhf.UsageError, match="connectors was"):
        rlhf.train(**yaml.safe_load(Path("again/config.yaml").read_text()) | {"connectors": []})
