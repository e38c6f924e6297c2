"""Recipes of several stages: their flags, and what a second start repeats."""

import sys
from pathlib import Path

import pytest

import rlhf
from rlhf.commands import stages as commands
from tests import tiny

STAGES = {
    "tune": rlhf.Stage("sft", epochs=3, batch_size=2),
    "ppo": rlhf.Stage("train", kl={"coef": 0.3, "horizon": 7}),
    "verdict": rlhf.Stage("evaluate"),
}


@pytest.fixture
def start(monkeypatch):
    def run(recipe, flags, **stages):
        monkeypatch.setattr(sys, "argv", ["recipe.py", *flags.split()])
        rlhf.run_stages(recipe, **stages or STAGES)

    return run


def test_a_stages_flag_beats_one_for_all_which_beats_the_recipe(start):
    seen = {}

    def recipe(stages, data, size=5):
        seen.update({name: stages.settings(name, batch_size=6, seed=1) for name in STAGES})
        seen["own"] = data, size, stages.output

    flags = "--ppo.batch-size=8 --all.batch_size 4 --data a.b --all.load_in_4bit --ppo.kl.coef 1 --all.epochs 2"
    start(recipe, f'{flags} --ppo.stop ["x"] --all.model m --output=out.1')
    common = {"seed": 1, "load_in_4bit": "true", "batch_size": "4"}
    assert seen == {
        "tune": common | {"epochs": "2", "model": "m"},
        "ppo": common | {"batch_size": "8", "kl.coef": "1", "kl.horizon": 7, "stop": ["x"], "model": "m"},
        "verdict": common,
        "own": ("a.b", 5, Path("out.1")),
    }


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--data a --ppo.kl.cof 1", "In the stage 'ppo': There is no setting 'kl.cof'. Did you mean 'kl.coef'?"),
        ("--data a --ppo.iterations many", "In the stage 'ppo': The setting 'iterations' cannot be 'many'"),
        ("--data a --verdict.temperature -1", "In the stage 'verdict'"),
        ("--data a --verdict.require gian", "Did you mean 'gain'?"),
        ("--data a --verdict.suite none.yaml", "none.yaml"),
        ("--data a --all.epoch 1", "Did you mean 'epochs'?"),
        ("--data a --kl.coef 1", "names no stage"),
        ("--data a --iterations 1", "--ppo.iterations"),
        ("--data a --ppo.output b", "no setting 'output'"),
        ("", "required: --data"),
    ],
)
def test_a_mistake_is_refused_before_any_stage_runs(start, capsys, flags, message):
    with pytest.raises(SystemExit, match="2"):
        start(lambda stages, data: pytest.fail("The recipe has begun."), flags)
    assert message in capsys.readouterr().err


def test_completions_are_sampled_again_only_if_the_prompts_or_the_sampling_change(start, model_folder, monkeypatch):
    calls = []
    generate = commands.generate
    monkeypatch.setattr(commands, "generate", lambda **settings: (calls.append(1), generate(**settings))[1])
    stage = rlhf.Stage("generate", model=model_folder, prompts="prompts.jsonl", max_new_tokens=3)
    results = []
    for prompts, flags in [("ab", ""), ("ab", "--draft.device cpu"), ("ab", "--draft.seed 1"), ("ac", ""), ("ab", "")]:
        tiny.write_prompts("prompts.jsonl", prompts)
        start(lambda stages: results.append((stages.run("draft"), len(calls))), flags, draft=stage)
    assert [count for _, count in results] == [1, 1, 2, 3, 3] and results[0][0] == results[-1][0]


def test_a_teacher_or_preferences_may_come_later(start):
    seen = []
    flags = "--ppo.algorithm distill --verdict.teacher t --verdict.preferences p --all.seed 1"
    start(lambda stages: seen.append(stages.flags("verdict")), flags)
    assert seen == [{"teacher": "t", "preferences": "p"}]


def test_a_run_that_was_trained_further_is_sampled_again(model_folder):
    settings = {"model": Path("run"), "max_new_tokens": 8, "progress": False}
    for iterations in (1, 3):
        tiny.train(model=model_folder, output="run", iterations=iterations, learning_rate=0.05)
        assert commands.generate_once(Path("drafts"), settings, True) == rlhf.generate(**settings)
    assert len(list(Path("drafts").iterdir())) == 2


def test_split_prompts_holds_out_what_train_does_and_never_trains_on_it():
    prompts = [f"prompt {number % 40}" for number in range(80)]
    training, held_out = rlhf.split_prompts(prompts)
    run = tiny.trainer(prompts=prompts, eval_prompts=None)
    assert [row["prompt"] for row in held_out] == list(run.evaluation.setup.plan.envs[""].prompts.contents())
    assert sorted(row["prompt"] for row in training + held_out) == sorted(set(prompts))
    assert rlhf.split_prompts(["a", "B"], ["b"]) == ([{"prompt": "a"}], [{"prompt": "b"}])
