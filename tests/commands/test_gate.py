"""`rlhf evaluate` as a release gate: suites, requirements and the exit status."""

import html
import json
import re
from pathlib import Path

import pytest
import torch
import yaml

import rlhf
from rlhf.cli import main
from rlhf.reports import gate
from tests import labelled, tiny

QUICK = {"max_new_tokens": 6, "precision": "fp32", "cpu_threads": 1}
PROMPTS = [f"<b>prompt</b> {number}" for number in range(12)]


def letters(completions):
    return tiny.lower_case(completions)


def digits(completions):
    return [sum(map(str.isdigit, text)) / max(len(text), 1) for text in completions]


def model_that_likes(folder, characters):
    network = tiny.model("phi")
    with torch.no_grad():
        network.lm_head.bias[tiny.tokenizer().encode(characters)] += 7
    return tiny.save(folder, network)


@pytest.fixture
def suite():
    """The model writes letters, and the baseline digits."""
    sets = {name: {"prompts": PROMPTS, "reward": f"{__name__}:{name}"} for name in ("letters", "digits")}
    settings = {"baseline": model_that_likes("old", "0123"), "sets": sets, **QUICK}
    Path("suite.yaml").write_text(yaml.safe_dump(settings, sort_keys=False))
    return model_that_likes("new", "abcd")


def status_of(*arguments):
    try:
        main(["evaluate", *arguments])
    except SystemExit as exit:
        return exit.code
    return 0


def test_a_model_that_is_better_on_one_set_and_worse_on_another_fails(suite, capsys):
    assert status_of(suite, "suite.yaml", "--output", "gate") == 3
    summary = json.loads(Path("gate/summary.json").read_text())
    assert summary["after"]["eval/letters/reward/gain_low"] > 0 > summary["after"]["eval/digits/reward/gain_high"]
    assert summary["passed"] is False and "eval/reward/mean" not in summary["after"]
    start = "The model fails. Worse than the baseline: reward on 'digits'"
    body = Path("gate/report.html").read_text().partition("<body>")[2]
    text = " ".join(html.unescape(re.sub("<.*?>", "", body)).split())
    assert text.startswith(start) and "Better: reward on 'letters'" in text and start in capsys.readouterr().out
    rows = [row for row in tiny.read_lines("gate/results.jsonl") if row["held_out"] == "digits"]
    worst = min(rows, key=lambda row: row["gain"])
    assert text.partition("What got worst on digits")[2].partition("are shown. ")[2].startswith(worst["prompt"] + " ")
    assert status_of("suite.yaml", "--model", suite, "--require", "none") == 0


def test_a_flag_changes_one_set_and_keeps_its_other_settings(suite, capsys):
    flags = ["--sets.digits.reward", f"{__name__}:letters", "--sets.digits.max-new-tokens=2", "--output", "gate"]
    assert status_of(suite, "suite.yaml", *flags) == 0
    after = json.loads(Path("gate/summary.json").read_text())["after"]
    assert after["eval/digits/length/mean"] <= 2 < after["eval/letters/length/mean"]
    assert after["eval/digits/prompts"] == len(PROMPTS)
    assert status_of(suite, "suite.yaml", "--sets.digit.temperature", "0.5") == 2
    assert "Did you mean 'digits'" in capsys.readouterr().err


def test_a_threshold_adds_to_the_gate_and_an_unchanged_score_meets_its_bound(suite):
    loose = ["--require", "letters/length/mean < 99"]
    assert status_of(suite, "suite.yaml", *loose) == 3
    assert status_of(suite, "suite.yaml", *loose, "--require", "none") == 0
    assert status_of(suite, "suite.yaml", "--baseline", suite, "--require", "digits/reward/gain_low >= -0.02") == 0
    Path("suite.yaml").write_text(Path("suite.yaml").read_text() + "require: digits/reward/mean > 1")
    assert status_of(suite, "suite.yaml", "--baseline", suite, *loose) == 3


def test_a_flag_beats_a_setting_of_the_suite_that_contradicts_it(suite):
    Path("greedy.yaml").write_text(Path("suite.yaml").read_text() + "evaluation: {greedy: true}")
    assert (
        rlhf.evaluate(suite, "greedy.yaml", temperature=2).rows
        == rlhf.evaluate(suite, "suite.yaml", temperature=2).rows
    )


def test_a_reward_that_a_set_names_must_be_measured(suite):
    reward = [letters, {"spec": lambda completion: None, "name": "idle"}]
    found = rlhf.evaluate(suite, baseline="old", sets={"own": {"prompts": PROMPTS, "reward": reward}}, **QUICK)
    assert not found.passed and "Not measured" in found.verdict and "idle" in found.verdict


def test_the_sets_of_a_mixed_supervised_run_stay_apart(model_folder):
    data = {"one": labelled.answers(), "other": {"source": labelled.answers(30, 1), "weight": "1e-1"}}
    run = labelled.train("sft", model_folder, data=data, eval_data=None)
    assert {"eval/one/reward/gain", "eval/other/reward/gain"} < rlhf.evaluate(run, reward=letters, **QUICK).after.keys()


def test_without_a_suite_only_require_changes_the_status(suite):
    flags = [suite, "--baseline", "old", "--prompts", json.dumps(PROMPTS), "--max_new_tokens", "6", "--progress=false"]
    worse, better = ([*flags, "--reward", f"{__name__}:{name}"] for name in ("digits", "letters"))
    assert [status_of(*worse), status_of(*worse, "--require"), status_of(*better, "--require", "gain")] == [0, 3, 0]
    assert status_of(*better, "--require", "reward/mean > 1", "--require", "gain") == 3


def test_each_set_samples_in_its_own_way(model_folder):
    sets = {
        "plain": {},
        "narrow": {"top_k": 1},
        "greedy": {"evaluation": {"greedy": True}},
        "short": {"max_new_tokens": 2},
    }
    sets = {name: {"prompts": PROMPTS[:3]} | own for name, own in sets.items()}
    found = rlhf.evaluate(model_folder, sets=sets, reward=letters, top_p=0.9, require="none", **QUICK)
    texts = {
        name: [r["after"]["episodes"][0]["completion"] for r in found.rows if r["held_out"] == name] for name in sets
    }
    assert texts["narrow"] == texts["greedy"] != texts["plain"] and found.after["eval/short/length/mean"] == 2
    assert found.passed is None and found._repr_html_().count("<table>") == 4


def needs_topic(completions, topic):
    return [float(len(each)) for each in topic]


def test_what_suits_only_the_runs_prompts_breaks_no_other_set(model_folder):
    rows = [{"ticket": text, "topic": "ab"[: 1 + len(text) % 2]} for text in tiny.PROMPTS]
    run = tiny.train(
        model=model_folder,
        prompts=rows[:4],
        eval_prompts=rows[4:],
        prompt_column="ticket",
        reward=[needs_topic, letters],
        connectors=rlhf.PromptTemplate("{topic}: {prompt}"),
        evaluation={"by": "topic", "judges": [needs_topic, digits], "unit": "tokens", "duration": 24},
        iterations=1,
    )
    Path("other.csv").write_text("id,prompt\n1,first\n2,second\n")
    Path("other.txt").write_text("first\nsecond\n")
    others = {"table": "other.csv", "lines": "other.txt", "listed": ["first", "second"]}
    sets = {name: {"prompts": source, "reward": letters, "max_new_tokens": 30} for name, source in others.items()}
    found = rlhf.evaluate(
        run, sets={"own": {}, "alike": {"prompts": rows[4:]}} | sets, progress=False, precision="fp32"
    )
    assert found.after["eval/own/reward/mean"] == pytest.approx(run.after["eval/reward/mean"])
    assert {"eval/alike/judge/needs_topic/mean", "eval/alike/by/topic/a/reward/mean"} <= found.after.keys()
    for name in others:
        assert [row["prompt"] for row in found.rows if row["held_out"] == name] == ["first", "second"]
        assert f"eval/{name}/judge/digits/mean" in found.after
    with pytest.raises(rlhf.UsageError, match="In the set 'table': The reward 'needs_topic' needs 'topic'"):
        rlhf.evaluate(run, sets={"table": "other.csv"}, progress=False)


def test_a_supervised_run_is_gated_on_its_held_out_prompts_and_a_reward_model_by_a_threshold(model_folder):
    tuned = labelled.train("kto", model_folder, output="kto")
    labelled.train("train-reward", model_folder, output="reward")
    found = rlhf.evaluate(tuned, sets={"a": {}, "b": {"temperature": 0.5}}, reward="reward", progress=False, **QUICK)
    assert {row["prompt"] for row in found.rows} == {row["prompt"] for row in labelled.pairs(6, 1)}
    assert [status_of("reward", "--require", f"accuracy {bound}") for bound in (">= 0", "> 1")] == [0, 3]


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"sets": {"a": {"prompts": ["x"], "temprature": 1}}}, "In the set 'a'.*Did you mean 'temperature'"),
        ({"sets": {"a": {"prompts": ["x"], "baseline": "b"}}}, "cannot have its own baseline"),
        ({"sets": {"a": ["x"], "b": "missing.csv"}, "require": "none"}, "In the set 'b'.*does not exist"),
        ({"sets": {"a": ["x"]}, "prompts": ["y"]}, "no effect beside sets"),
        ({"sets": {"a": ["x"]}}, "would pass anything"),
        ({"sets": {"a": {}, "prompts": ["x"]}}, "Indent it"),
        ({"sets": {"a": {"prompts": None}}}, "is blank"),
        ({"sets": {"maths": ["x"]}, "require": "math/reward/mean > 0"}, "Did you mean 'maths'"),
        ({"prompts": ["x"], "require": "gain"}, "no model to compare with"),
        ({"prompts": ["x"], "require": "no_regresion"}, "Did you mean 'no_regression'"),
    ],
)
def test_a_mistake_in_any_set_is_found_before_a_model_loads(model_folder, monkeypatch, settings, message):
    monkeypatch.setattr("rlhf.models.loading.ModelSource.load", lambda *_: pytest.fail("The model was loaded."))
    with pytest.raises(rlhf.UsageError, match=message):
        rlhf.evaluate(model_folder, reward=letters, **QUICK | settings)


def gained(stem, low, high, mean="/mean"):
    return {stem + mean: 1, f"{stem}/gain": (low + high) / 2, f"{stem}/gain_low": low, f"{stem}/gain_high": high}


UP = gained("reward", 0.1, 0.3)
COST = {"reward/part/cost/weight": -1}


@pytest.mark.parametrize(
    "after, has_no_regression, has_gain",
    [
        (UP, True, True),
        (gained("reward", -0.3, 0.1), True, False),
        (UP | {"overlap": 2}, True, False),
        (UP | gained("judge/tone", -0.3, -0.1), False, False),
        (UP | {"judge/tone/mean": None, "judge/tone/invalid": 20}, False, False),
        (UP | COST | gained("reward/part/cost", 0.1, 0.2, ""), False, False),
        (UP | COST | gained("reward/part/cost", -0.2, -0.1, ""), True, True),
        ({"reward/mean": 9, "reward/mean_low": 8, "reward/mean_high": 10, "reward/invalid": 15}, False, False),
        ({"reward/mean": 2, "reward/gain": 1, "prompts": 1}, False, False),
    ],
)
def test_the_requirements(after, has_no_regression, has_gain):
    after = {"prompts": 20, "episodes": 20} | after
    results = gate.set_results("", {"reward/mean": 1}, after)
    passes = [not gate.decide(results, after, [name]).unmet for name in ("no_regression", "gain")]
    assert passes == [has_no_regression, has_gain]
    assert "Did you mean 'reward/mean'" in gate.decide(results, after, ["eval/reward/meen >= 0"]).unmet[0]
