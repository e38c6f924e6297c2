"""What report.html and the model card say, and when they are written."""

import json
import re
import shutil
from pathlib import Path
from unittest.mock import Mock

import pytest
import yaml
from huggingface_hub import ModelCard

import rlhf
from rlhf.cli import main
from rlhf.reports import charts
from rlhf.reports.card import write as write_card
from rlhf.reports.lineage import lineage_of
from rlhf.reports.run import read
from rlhf.reports.verdict import verdict_of
from rlhf.session import report_writer
from rlhf.session.model_folder import write_model
from tests import dialogues, tiny
from tests.dialogues import ending, going, replying
from tests.reported import evaluation, run_folder


def shown(page):
    return json.loads(re.search(r'type="application/json">(.*?)</script>', Path(page).read_text())[1])


def steps(**metrics):
    return [{"iteration": iteration, "episodes": 10} | metrics for iteration in range(1, 7)]


@pytest.mark.parametrize(
    "later, tone, headline, advice",
    [
        ([evaluation(9, 0.8, 0.3)], "good", "rose by 0.3 (95% interval +0.2 to +0.4), for a KL of 2 nats", ""),
        ([evaluation(9, 0.2, -0.3)], "bad", "fell by 0.3", "wrong way"),
        ([evaluation(9, 0.55, 0.05)], "unclear", "no clear gain: +0.05 (95% interval -0.05 to +0.15)", "chance"),
        ([evaluation(9, 0.5, 0.0, kl=0.01)], "unclear", "no clear gain", "hardly moved"),
        ([evaluation(5, 1.5, 1.0), evaluation(9, 0.8, 0.3)], "good", "rose", "Iteration 5 was clearly better"),
        ([evaluation(9, 0.8, 0.3, overlap=4)], "unclear", "4 held-out prompts are also trained on", ""),
        ([evaluation(9, 0.8)], "unclear", "has no interval", ""),
        ([evaluation(9, 0.8, 0.3, **{"judge/j/gain": -2, "judge/j/gain_high": -1})], "unclear", "'j' fell by 2", ""),
        ([evaluation(9, 0.8, 0.3, episodes=40, **{"reward/invalid": 36})], "bad", "no gain to show", ""),
        ([evaluation(9, 0.8, 0.3, episodes=40, **{"reward/invalid": 6})], "unclear", "6 of 40 held-out", ""),
        ([evaluation(9, None, episodes=40, **{"reward/invalid": 40})], "unclear", "has had a valid reward", ""),
        ([*steps(), evaluation(2, 0.8, 0.3)], "good", "That was at iteration 2", ""),
        (steps(), "unclear", "No held-out evaluation", ""),
        (steps(**{"reward/invalid": 1}), "unclear", "", "10% of the training episodes"),
        (steps(**{"reward/flat_groups": 0.9}), "unclear", "", "resample_rounds"),
        (steps(**{"policy/clip_fraction": 0.4}), "unclear", "", "update_epochs"),
        (steps(**{"critic/explained_variance": -2}), "unclear", "", "critic.learning_rate"),
        ([{"iteration": n, "critic/explained_variance": 0.1 - 9 * (n == 5)} for n in range(1, 7)], "unclear", "", ""),
        ([evaluation(9, 0.8, 0.3, prompts=4)], "good", "+0.4) on 4 prompts, for a KL", ""),
    ],
)
def test_the_verdict_gives_the_tone_headline_and_advice_that_the_metrics_call_for(later, tone, headline, advice):
    verdict = verdict_of(read(run_folder("run", [evaluation(0, 0.5, kl=0), *later])))
    assert verdict.tone == tone and headline in verdict.headline
    assert len(verdict.advice) == bool(advice) and advice in "".join(verdict.advice)


@pytest.mark.parametrize("is_there", [False, True])
def test_a_charts_hint_mentions_only_curves_that_it_has(is_there):
    lines = steps(**{"reward/mean": 0.5, "reward/flat_groups": 0.25 * is_there}) + [evaluation(9, 0.8, 0.3)] * is_there
    sections = charts.sections([read(run_folder("run", lines))])
    hints = {chart["title"]: chart["hint"] for section in sections.values() for chart in section}
    assert ("band" in hints["Reward"]) == ("Groups with equal rewards" in hints) == is_there


def test_a_long_curve_is_downsampled_and_keeps_its_spike():
    lines = [{"iteration": n, "policy/grad_norm": 1 + 100 * (n == 5000)} for n in range(1, 10_001)]
    (curve,) = charts.sections([read(run_folder("run", lines))])["The policy"][0]["curves"]
    assert (len(curve["x"]), curve["x"][0], max(curve["y"]), max(curve["high"])) == (400, 13, 5, 101)


def test_a_run_keeps_its_report_current(monkeypatch):
    monkeypatch.setattr(report_writer, "SHORTEST_PAUSE", 0)
    monkeypatch.setattr(report_writer, "SHARE_OF_TIME", 1e9)
    page = Path("run/report.html")
    run = tiny.trainer(output="run", iterations=3)
    lines = iter(run)
    next(lines)
    assert "Running, at iteration 1 of 3" in page.read_text()
    lines.close()
    assert "Stopped after iteration 1 of 3" in page.read_text()
    result = run.run()
    assert "Finished after iteration 3" in page.read_text()
    training, held_out = shown(page)["charts"][0]["curves"]
    assert training["y"] == [line["reward/mean"] for line in result.metrics[1:]]
    assert held_out["low"] == [side["eval/reward/mean_low"] for side in (result.before, result.after)]
    rows = {row["prompt"]: [episode["label"] for episode in row["episodes"]] for row in shown(page)["held_out"]}
    assert rows == dict.fromkeys(["held", "out", "of training"], ["Before", "After iteration 3"])  # noqa: RUF024


def test_a_report_or_card_that_fails_loses_no_model(caplog, monkeypatch):
    lines = iter(tiny.trainer(output="run"))
    next(lines)
    monkeypatch.setattr("rlhf.reports.run.records", Mock(side_effect=OSError("unreadable")))
    list(lines)
    assert Path("run/model/model.safetensors").exists()
    assert "report.html could not be written" in caplog.text and "has no card" in caplog.text


def test_each_token_has_its_own_text_kl_and_advantage():
    class Counting(rlhf.Algorithm):
        def advantages(self, batch):
            return batch.mask.cumsum(1)

    twice = replying(going("so?", 1), ending(1, "so?"))
    settings = {"prompts": ["hi"], "batch_size": 1, "stop": [], "environment": twice, "algorithm": Counting}
    (episode,), _ = dialogues.rolled_out(["a€<end>", "b<end>"], **settings, output="run")
    (sample,) = tiny.read_lines("run/samples.jsonl")
    assert sample["tokens"] == ["a", "", "", "€", "<end>", "user:so?<end>assistant:", "b", "<end>"]
    assert sample["token_advantages"] == [1, 2, 3, 4, 5, None, 6, 7]
    assert sample["token_kls"].pop(5) is None and sample["token_kls"] == pytest.approx(episode.stats.kls, rel=0.01)


def test_a_crashed_run_is_reported(capsys):
    folder = run_folder("run", [evaluation(0, 0.5), *steps(**{"reward/mean": 1})], iterations=9)
    with (folder / "metrics.jsonl").open("a") as log:
        log.write('\0\0\0\n{"iteration": 7, "reward/mean": NaN}\n{"iteration": 8, "rew')
    main(["report", "run", "--json"])
    text = Path(json.loads(capsys.readouterr().out)["output"]).read_text()
    assert "Still running or stopped, at iteration 7 of 9" in text and "left out of this report: 1." in text


def test_runs_of_an_earlier_format_are_compared():
    shutil.copytree(tiny.ROOT / "tests/stored/v1", "a")
    shutil.copytree("a/finished", "b/finished")
    main(["report", "a/finished", "a/stopped", "b/finished"])
    assert shown("report.html")["runs"] == ["a/finished", "stopped", "b/finished"]
    assert "lora.rank" in Path("report.html").read_text().partition("Settings that differ")[2].partition("</table>")[0]


@pytest.mark.parametrize(
    "arguments, message",
    [(["."], "no run folder"), (["run", "--output", "run/metrics.jsonl"], "is no report"), ([], "RUN")],
)
def test_a_wrong_report_argument_is_named_and_overwrites_nothing(arguments, message, capsys):
    run_folder("run", steps())
    before = tiny.contents(".")
    with pytest.raises(SystemExit, match="2"):
        main(["report", *arguments])
    assert message in capsys.readouterr().err and tiny.contents(".") == before


def test_the_card_gives_the_result_and_neither_card_nor_report_shows_kwargs(model_folder):
    reward = {"spec": lambda completions, key: tiny.lower_case(completions), "kwargs": {"key": "SECRET"}}
    result = tiny.train(model=model_folder, reward=reward, output="run", lora={"rank": 2}, checkpoint={"every": 1})
    card = ModelCard.load("run/model/README.md")
    assert card.data.library_name == "peft" and card.data.base_model is None and "| `lora.rank` | `2` |" in card.text
    assert f"{result.before['eval/reward/mean']:.3g} → {result.after['eval/reward/mean']:.3g}" in card.text
    assert str(Path(model_folder).parent) not in card.text
    assert "SECRET" not in card.text + Path("run/report.html").read_text()
    main(["export", "run", "--checkpoint", "1", "--merge", "--output", "early"])
    card = ModelCard.load("early/README.md")
    assert card.data.library_name == "transformers" and "No held-out evaluation" in card.text


def test_the_card_names_a_base_on_the_hub_and_no_server():
    write_model(Path("tuned/model"), run_folder("tuned", steps()), 1, "{}", lambda _: None)
    rewards = [{"spec": "https://inside.example/score"}, {"spec": "/home/me/r.py:f"}]
    folder = run_folder("run", steps(), reward=rewards, prompts="c/d:main", model=str(Path("tuned/model").resolve()))
    write_card(read(folder), lineage_of(read(folder)), folder)
    _, header, text = (folder / "README.md").read_text().split("---\n", 2)
    assert "`tuned/model`" in text and "`c/d:main`" in text
    assert yaml.safe_load(header)["base_model"] == "a/b" and "| `reward` | `a server, r.py:f` |" in text
