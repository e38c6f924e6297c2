"""Episodes of several turns with a user's environment."""

import asyncio
import math
import sqlite3
import threading
from pathlib import Path

import pytest
import transformers as tf
import yaml
from tokenizers import Tokenizer, models, pre_tokenizers

import rlhf
from rlhf.cli import main
from tests import dialogues, tiny
from tests.dialogues import Chatter, ending, going, replying, rolled_out, text_of

ONE = {"prompts": ["hi"], "batch_size": 1, "reward": [], "stop": []}


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_pitfall_2_the_ratio_is_one_on_every_turn(architecture, caplog):
    episodes, metrics = rolled_out(
        environment=Chatter, architecture=architecture, template=dialogues.REWRITING, temperature=0.8
    )
    network = dialogues.settings(architecture=architecture)["model"]
    assert {len(episode.turn_lengths) for episode in episodes} == {1, 2, 3} and metrics["policy/ratio_error"] < 1e-4
    for episode in episodes:
        assert episode.stats.log_probs == pytest.approx(tiny.stock_log_probs(network, episode, 0.8), abs=1e-4)
    assert ("sampled in waves" in caplog.text) == (architecture in tiny.HYBRIDS)


def tokens_read(**overrides):
    keep, read = dialogues.Keep(), []
    run = tiny.trainer(**dialogues.settings(callbacks=keep, **overrides))
    model = run.rollouts.spec.engine.sampler.model
    forward = model.run
    model.run = lambda tokens, *others: read.append(tokens.shape) or forward(tokens, *others)
    next(iter(run))
    return keep.episodes, read


def test_each_token_is_read_once_and_a_groups_prompt_once_for_all():
    three_turns = replying(going("and?"), going("so?"), ending(1))
    episodes, read = tokens_read(
        **ONE | {"batch_size": 4, "group_size": 4, "stop": tiny.COMMON_STOPS, "environment": three_turns}
    )
    prompt = episodes[0].action_positions[0]
    assert read[0] == (1, prompt - 1) and len({tuple(episode.turn_lengths) for episode in episodes}) > 1
    assert sum(rows * width for rows, width in read) == prompt - 1 + sum(len(e.tokens) - prompt for e in episodes)


@pytest.mark.parametrize("gigabytes", [1e-6, 1e-4])
def test_lack_of_memory_changes_no_episode(gigabytes):
    expected, found = (tokens_read(environment=Chatter, sampler_memory_gb=own)[0] for own in (None, gigabytes))
    assert [episode.tokens for episode in found] == [episode.tokens for episode in expected]
    assert [e.stats.log_probs for e in found] == [pytest.approx(e.stats.log_probs, abs=1e-4) for e in expected]


def test_only_the_policys_tokens_are_actions_and_none_is_rewritten():
    environment = replying(going("why?", 0.25), going([{"role": "user", "content": "so <end>"}]), ending(2, "bye"))
    script = ["one<end>", "cut off ", "three<eos>"]
    (episode,), metrics = rolled_out(script, **ONE, environment=environment, template=dialogues.REWRITING)
    assert text_of(episode) == (
        "user:hi<end>\nassistant:one<end>\nuser:why?<end>\nassistant:cut off <end>\n"
        "user:so <end><end>\nassistant:three<eos>"
    )
    assert episode.tokens.count(tiny.END) == 5  # the one in the reply is text
    assert tiny.tokenizer().decode(episode.actions) == "".join(script) and episode.turn_lengths == [4, 8, 6]
    assert environment.last.actions == ["one", "cut off ", "three"]
    assert tiny.token_rewards([episode])[0] == [0, 0, 0, 0.25, *[0] * 13, 2] and episode.ending == "stop_token"
    assert (metrics["reward/mean"], metrics["turns/mean"], metrics["length/mean"]) == (2.25, 3, 18)
    assert [message["content"] for message in episode.observations[-1]] == [
        "hi",
        "one",
        "why?",
        "cut off ",
        "so <end>",
        "three",
        "bye",
    ]


def test_without_a_template_text_is_appended_as_it_is():
    (episode,), _ = rolled_out(
        ["a\n", "b\n"], **ONE | {"stop": "\n"}, environment=replying(going("> "), ending(1)), template=None
    )
    assert text_of(episode) == "hia\n> b\n"


def test_an_environment_that_returns_messages_gets_messages_and_rewards_get_them_all():
    seen = []
    environment = replying(
        going({"role": "user", "content": "b"}), ending(1), first=([{"role": "user", "content": "q"}], {})
    )
    rewards = [
        {"spec": lambda prompts, completions: seen.append((prompts, completions)) or [3], "messages": own}
        for own in (True, False)
    ]
    (episode,), metrics = rolled_out(["a<end>", "c<end>"], **ONE | {"reward": rewards}, environment=environment)
    said = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, "qabc", strict=True)]
    assert environment.last.actions == said[1::2] and seen == [([said[:1]], [said[1:]]), ([said[:1]], ["c"])]
    assert (episode.score, metrics["reward/part/environment"]) == (7, 1)


def test_a_reward_model_reads_the_whole_conversation(tmp_path):
    judge = tiny.classifier("llama")
    folder = tiny.save(tmp_path / "reward", judge, tokenizer := tiny.tokenizer(tiny.TEMPLATE, pad_token="<pad>"))
    (episode,), _ = rolled_out(
        ["a<end>", "c<end>"], **ONE | {"reward": folder}, environment=replying(going("b"), ending(None))
    )
    ids = tokenizer("<bos>user:hi<end>assistant:a<end>user:b<end>assistant:c<end>", return_tensors="pt")
    assert episode.score == pytest.approx(judge(**ids).logits.item(), abs=1e-5)


@pytest.mark.parametrize(
    "steps, limits, turns",
    [
        ([going("a", 1), ("b", 1, False, True, {})], {}, 2),
        ([going("a", 1)] * 9, {"max_turns": 3}, 3),
        ([going("a", 1), going("b" * 60, 1)], {"max_episode_tokens": 100}, 2),
        ([going("b" * 3000, 1)], {}, 1),
    ],
    ids=["by the environment", "turns", "tokens", "context"],
)
def test_a_truncated_episode_keeps_its_rewards(steps, limits, turns):
    (episode,), metrics = rolled_out(["x<end>"] * 9, **ONE, **limits, environment=replying(*steps))
    assert (episode.ending, episode.score, metrics["text/truncated"]) == ("truncated", turns, 1)
    assert episode.is_action[-1] and len(episode.turn_lengths) == turns


def test_stalling_is_no_way_out_of_a_bad_score():
    (episode,), _ = rolled_out(
        ["x<end>"] * 4, **ONE, iterations=2, max_turns=2, environment=replying(*[going("a")] * 2)
    )
    assert "truncated" in episode.failure.cause and not episode.failure.blameless


def test_each_observation_passes_the_connectors_once():
    seen = []

    class Watch(rlhf.Connector):
        def observation(self, observation, episode):
            seen.append((observation if isinstance(observation, str) else len(observation), episode.ending))
            return observation

    connectors = [rlhf.PromptTemplate("<{prompt}>"), rlhf.Truncate(reply=2), Watch]
    (episode,), _ = rolled_out(
        ["a<end>"] * 2, **ONE, environment=replying(going("long"), ending(1)), connectors=connectors
    )
    assert seen == [("<hi>", None), ("lo", None), (4, "stop_token")] and "user:lo<end>" in text_of(episode)


class Faulty:
    closed = 0

    def reset(self, options):
        self.fault = options["fault"]
        if self.fault == "reset":
            raise KeyError("no such level")
        return None, {}

    def step(self, text):
        match self.fault:
            case "raises":
                raise ValueError("illegal move")
            case "down":
                raise ConnectionRefusedError
            case "stuck":
                threading.Event().wait(30)
            case "exits":
                raise SystemExit(3)
        return ending({"nan": math.nan, "low": -2, "high": 5}[self.fault])

    def close(self):
        Faulty.closed += 1


@pytest.mark.parametrize("algorithm", ["ppo", "grpo"])
def test_pitfall_8_an_environment_that_fails_makes_its_episode_invalid(algorithm, caplog):
    trained = {"raises": -2, "stuck": -2, "exits": -2, "nan": -2, "low": -2, "high": 5, "down": None, "reset": None}
    rows, Faulty.closed = [{"prompt": "a", "fault": fault} for fault in trained], 0
    settings = {
        "prompts": rows,
        "eval_prompts": rows,
        "reward": [],
        "batch_size": 16,
        "group_size": 2,
        "step_timeout": 1,
    }
    episodes, metrics = rolled_out(**settings, environment=Faulty, algorithm=algorithm)
    pairs = zip(episodes, tiny.token_rewards(episodes), strict=True)
    assert {episode.columns["fault"]: rewards and sum(rewards) for episode, rewards in pairs} == trained
    assert (metrics["reward/invalid"], metrics["reward/mean"], Faulty.closed) == (12, 1.5, 16)
    assert "Faulty.step raised ValueError: illegal move" in caplog.text or "Faulty.reset raised KeyError" in caplog.text


def test_an_environment_that_never_starts_stops_the_run_and_its_evaluation():
    rows, evaluation = [{"prompt": "a", "fault": "reset"}], {"duration": 50, "unit": "tokens"}
    settings = {"prompts": rows, "eval_prompts": rows, "environment": Faulty, "iterations": 9, "evaluation": evaluation}
    with pytest.raises(rlhf.TrainingError, match="no such level"):
        tiny.train(**dialogues.settings(**settings))
    with pytest.raises(rlhf.UsageError, match="no such level"):
        tiny.train(**dialogues.settings(**settings, on_invalid_reward="raise"))


def test_environments_step_at_once_each_on_its_own_thread():
    everyone, everyone_async = threading.Barrier(8, timeout=20), asyncio.Barrier(8)

    class Plain:
        def reset(self):
            self.database = sqlite3.connect(":memory:")  # which refuses any other thread

        def step(self, text):
            everyone.wait()
            return ending(self.database.execute("select 1").fetchone()[0])

    class Async:
        async def reset(self):
            await everyone_async.wait()

        async def step(self, text):
            await everyone_async.wait()
            return ending(1)

    class Alone(Plain):
        def step(self, text):
            return ending(threading.current_thread() is threading.main_thread())

    for own in (
        {"environment": Plain},
        {"environment": Async, "step_timeout": 20},
        {"environment": Alone, "step_concurrency": 1},
    ):
        _, metrics = rolled_out(reward=[], **own)
        assert (metrics["reward/mean"], metrics["reward/invalid"]) == (1, 0)


class Seeded:
    def reset(self, *, seed=None, options=None):
        return str(seed), {}

    def step(self, text):
        return ending(len(text))


def test_a_group_shares_its_task_and_no_prompts_are_needed():
    keep = dialogues.Keep()
    settings = {"prompts": None, "eval_prompts": None, "reward": [], "iterations": 2, "evaluation": {"duration": 20}}
    result = tiny.train(**dialogues.settings(**settings, environment=Seeded, algorithm="rloo", callbacks=keep))
    tasks = [episode.prompt for episode in keep.episodes]
    assert tasks == [task for task in tasks[::4] for _ in range(4)] and len(set(tasks)) == 4
    samples = tiny.read_lines(result.output / "samples.jsonl")
    before, after = ([s["prompt"] for s in samples if (s["split"], s["iteration"]) == ("eval", at)] for at in (0, 2))
    assert before == after and len(set(before) - set(tasks)) == 20


def test_rows_that_differ_only_in_a_secret_are_different_tasks(caplog):
    rows = [{"prompt": "guess", "secret": number} for number in range(40)]
    after = tiny.train(**dialogues.settings(prompts=rows, eval_prompts=None, environment=Chatter, evaluation={})).after
    assert (after["eval/prompts"], after["eval/overlap"]) == (4, 0) and after["eval/reward/mean_low"] is not None


def test_an_evaluation_in_tokens_is_met_exactly():
    for duration in (9, 23, 100):
        evaluation = {"duration": duration, "unit": "tokens"}
        assert (
            tiny.train(**dialogues.settings(environment=Chatter, evaluation=evaluation)).after["eval/tokens"]
            == duration
        )


@pytest.mark.parametrize(
    "environment, message",
    [
        (Chatter(), "needs a Chatter of its own"),
        (dict, "is no environment"),
        ({"spec": Chatter, "kwargs": {"level": 1}}, "Check its kwargs"),
        ({"spec": Chatter, "level": 1}, "mapping of 'spec' and 'kwargs'"),
        (type("Other", (Chatter,), {"reset": lambda self, prompt: None}), r"def reset\(self, seed, options\)"),
        (replying(("a", 1, False, {})), "terminated, truncated, info"),
        (replying(going("a", "good")), "a number or None"),
        (replying(going(7)), "gave the observation 7"),
        (replying(going(None)), "no observation, and did not end"),
        (replying(("a", 1, False, {"a": 1}, False)), "terminated, truncated, info"),
        (replying(first=({"role": "system", "content": "a"}, {"role": "user", "content": "b"})), "in a list"),
        (replying(first=""), "the prompt is empty"),
    ],
)
def test_a_malformed_environment_is_refused_with_its_cause(environment, message):
    with pytest.raises(rlhf.UsageError, match=message):
        rolled_out(environment=environment)


def test_an_environment_trains_from_the_command_line_with_a_worker_and_can_be_evaluated(tmp_path, capsys):
    model = tiny.save(
        tmp_path / "model", tiny.model("llama", max_position_embeddings=512), tiny.tokenizer(tiny.TEMPLATE)
    )
    Path("game.py").write_text(Path(dialogues.__file__).read_text())
    settings = tiny.settings(model=model, reward=[], environment="game.py:Chatter", output="run", algorithm="grpo")
    Path("run.yaml").write_text(yaml.safe_dump(settings))
    main(["check", "run.yaml"])
    main(["train", "run.yaml", "--evaluation.parallel"])
    logged = [line["eval/reward/mean"] for line in tiny.read_lines("run/metrics.jsonl") if "eval/episodes" in line]
    compared = rlhf.evaluate("run", precision="fp32", progress=False)
    assert [side["eval/reward/mean"] for side in (compared.before, compared.after)] == pytest.approx(logged)
    assert compared.before["eval/policy/entropy"] > 1
    capsys.readouterr()
    main(["generate", "run"])
    assert "[user] g" in capsys.readouterr().out
    Path("game.py").write_text(Path("game.py").read_text().replace("go on", "and so"))
    with pytest.raises(SystemExit, match="2"):
        main(["train", "run.yaml", "--iterations", "3"])
    assert "the code of environment has changed" in capsys.readouterr().err


def test_a_tools_message_needs_no_template_that_writes_calls():
    environment = replying(going({"role": "tool", "content": "42"}), ending(1))
    (episode,), _ = rolled_out(["x<end>", "y<end>"], **ONE, environment=environment)
    assert text_of(episode) == "<bos>user:hi<end>assistant:x<end>tool:42<end>assistant:y<end>"


def test_pitfall_8_stalling_is_no_way_out_even_if_the_last_turn_is_cut():
    environment = replying(going("so?"), going("so?"))
    (episode,), _ = rolled_out(["a" * 8] * 2, **ONE, environment=environment, max_turns=2, iterations=2)
    assert episode.ending == "length" and not episode.failure.blameless


def test_no_room_for_a_second_turn_gives_a_warning(caplog):
    rolled_out(["a<end>"], **ONE, environment=replying(going("so?", 1)), max_episode_tokens=32)
    assert "Raise max_episode_tokens" in caplog.text


def test_an_edit_to_a_class_that_has_no_file_is_noticed():
    def run(pay, iterations):
        exec(f"class Game:\n def reset(self): pass\n def step(self, text): return '', {pay}, 1, 0, {{}}", names := {})
        tiny.train(environment=names["Game"], output="run", iterations=iterations, evaluation={"every": 0})

    run(1, 1), run(1, 2)
    with pytest.raises(rlhf.UsageError, match="the code of environment has changed"):
        run(-1, 3)


class Oracle:
    """It keeps one of four letters, and tells it if it is asked. Asking pays a little, or guessing would be a trap."""

    def reset(self, seed):
        self.secret, self.has_told = "abcd"[seed % 4], False
        return "go", {}

    def step(self, text):
        if text.strip() == "?" and not self.has_told:
            self.has_told = True
            return going(self.secret, 0.3)
        is_right = text.strip() == self.secret
        return None, 0.7 * is_right, True, False, {"success": is_right}


@pytest.mark.parametrize(("algorithm", "kl_coef"), [("ppo", 0.12), ("grpo", 0.3)])
def test_the_policy_learns_to_ask_and_then_to_answer(algorithm, kl_coef):
    backend = Tokenizer(models.WordLevel({word: id for id, word in enumerate([".", "go", "?", *"abcd"])}, "go"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    result = tiny.train(
        model=tiny.model("llama", vocab_size=7, initializer_range=0.1),
        tokenizer=tf.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="."),
        **{"prompts": None, "eval_prompts": None, "reward": [], "stop": [], "max_new_tokens": 1, "max_turns": 2},
        **{"environment": Oracle, "algorithm": algorithm, "group_size": 8, "batch_size": 64, "iterations": 40},
        **{"learning_rate": 2e-3, "lr_scheduler_type": "constant", "kl": {"coef": kl_coef}},
        **{"step_concurrency": 1, "evaluation": {"every": 99}},
    )
    before, after = (side["eval/reward/part/environment/success"] for side in (result.before, result.after))
    assert before < 0.3 and after > 0.6  # one turn gives 0.25
    assert max(line.get("policy/ratio_error", 0) for line in result.metrics) < 1e-4
