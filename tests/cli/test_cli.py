import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import rlhf
from rlhf.cli import flags, main
from tests import tiny

REQUIRED = {"model": "m", "prompts": "p", "reward": "r"}


def parse(*arguments):
    return flags.parse(arguments, "rlhf train", "", REQUIRED).config


@pytest.mark.parametrize("number", ["-0.05", "-.05", "-5e-2", "-5.0E-2"])
def test_a_negative_number_is_no_flag(number):
    assert parse("--entropy_coef", number).entropy_coef == -0.05


@pytest.fixture
def command(model_folder):
    tiny.write_prompts("prompts.jsonl")
    Path("rewards.py").write_text(
        "def length(completions):\n    print('chatter')\n    return [len(text) for text in completions]\n"
        "def short(completions):\n    return [1.0] * (len(completions) + 1)\n"
    )
    options = "--prompts prompts.jsonl --reward rewards.py:length --iterations 2 --batch_size 4 --max_new_tokens 4"
    return ["train", "--model", model_folder, *options.split(), "--output", "run"]


def test_python_yaml_and_flags_give_the_same_config():
    expected = rlhf.Config(**REQUIRED, kl={"coef": 0.1, "target": 6}, learning_rate=1e-5, evaluation={"greedy": True})
    Path("run.yaml").write_text(
        "kl: {coef: 0.7, target: 6}\nlearning_rate: 1e-5\nevaluation.greedy: true\ntop_layers: 2"
    )
    assert parse("run.yaml", "--kl.coef", "0.1", "--top_layers", "null") == expected
    assert parse("--kl.coef=0.1", "--kl.target", "6", "--evaluation.greedy", "--learning-rate", "1e-5") == expected
    assert rlhf.Config(**dict(expected)) == expected


def test_flag_text_stays_text_unless_it_is_json_for_a_list():
    config = parse("--output", "007", "--stop", "[END]", "--reward", "a/b#YES: no", "--prompt_column", "true")
    assert (config.output, config.stop, config.prompt_column) == ("007", ["[END]"], "true")
    assert config.reward[0].spec == "a/b#YES: no"
    config = parse("--stop", '["\\n", "7", 7]', "--reward", '[{"spec": "f.py:g", "weight": 2}, "h"]')
    assert config.stop == ["\n", "7", 7] and [entry.weight for entry in config.reward] == [2, 1]


@pytest.mark.parametrize("text", ["13", "\\n"])
def test_an_ambiguous_stop_is_refused(text):
    with pytest.raises(rlhf.UsageError, match="ambiguous"):
        parse("--stop", text)


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"learnin_rate": 1}, "no setting 'learnin_rate'. Did you mean 'learning_rate'"),
        ({"kl": {"coeff": 1}}, "Did you mean 'kl.coef'"),
        ({"kl_coef": 1}, "Did you mean 'kl.coef'"),
        ({"rank": 1}, "Did you mean 'lora.rank'"),
        ({"kl": 0.1}, "group of settings"),
        ({"batch_size": 0}, "'batch_size' cannot be 0"),
        ({"temperature": float("nan")}, "'temperature' cannot be nan"),
        ({"precision": "half"}, "'auto', 'fp32', 'bf16' or 'fp16'"),
        ({"group_size": 5}, "multiple of group_size"),
        ({"lora": {"rank": 4}, "top_layers": 1}, "both set"),
        ({"lora": {"alpha": 4}}, "without lora.rank"),
        ({"reward": {"spec": "r", "wieght": 2}}, "Did you mean 'weight'"),
        ({"reward": object()}, "neither a callable nor a spec"),
    ],
)
def test_an_invalid_setting_is_refused_with_its_cause(settings, message):
    with pytest.raises(rlhf.UsageError, match=message):
        rlhf.Config(**REQUIRED | settings)


@pytest.mark.parametrize(
    "text, message",
    [
        ("kl: {coef: 1}\nkl: {target: 2}", "line 2.*twice"),
        ("a: [", "line 1"),
        ("- a", "no settings"),
        ("model: !!python/object/apply:os.getcwd []", "line 1"),
    ],
)
def test_an_invalid_settings_file_is_refused_with_its_cause(text, message):
    Path("run.yaml").write_text(text)
    with pytest.raises(rlhf.UsageError, match=message):
        parse("run.yaml")


@pytest.mark.parametrize("run_exists", [False, True])
@pytest.mark.parametrize(
    "mistake, message",
    [
        ("--iteratons 3", "no setting 'iteratons'. Did you mean 'iterations'"),
        ("--prompts promts.jsonl", "'promts.jsonl' does not exist. Did you mean 'prompts.jsonl'"),
        ("--model ./nowhere", "'./nowhere': there is no such folder. Check the path"),
        ("--prompts bad.jsonl", "bad.jsonl, line 2, field 'prompt': expected text, found 7. Make it a string"),
        ("--reward rewards.py:short", "returned 2 scores for 1 completions. Return a|spec was"),
        ("--prompts long.jsonl", "long.jsonl, line 1: the prompt's 500 tokens .* set max_prompt_tokens to 124"),
    ],
)
def test_a_mistake_exits_with_2_and_one_message_and_writes_nothing(command, mistake, message, run_exists, capfd):
    Path("bad.jsonl").write_text('{"prompt": "a"}\n{"prompt": 7}')
    Path("long.jsonl").write_text(json.dumps({"prompt": "x" * 500}) + '\n{"prompt": "a"}')
    if run_exists:
        main(command)
    before = tiny.contents("run")
    capfd.readouterr()
    with pytest.raises(SystemExit) as stopped:
        main([*command, *mistake.split()])
    out, err = capfd.readouterr()
    assert stopped.value.code == 2 and not out and tiny.contents("run") == before
    assert re.fullmatch(f"(warning: only the last --reward.*\n)?error: .*({message}).*\n", err)


def test_progress_goes_to_stderr_and_json_to_stdout(command):
    done = subprocess.run([sys.executable, "-m", "rlhf", *command, "--json"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert result["after"]["eval/reward/mean"] == tiny.read_lines("run/metrics.jsonl")[-1]["eval/reward/mean"]
    assert re.search(r"^iteration 1/2  reward \d\.\d+  KL 0\.00  \d:\d\d:\d\d left$", done.stderr, re.MULTILINE)
    assert "\x1b" not in done.stderr


def test_a_terminal_gets_a_progress_bar(command, monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    main(command)
    assert re.search(r"━.*2/2.*reward .* KL .* left", capsys.readouterr().err)


def test_closing_table_shows_before_and_after_and_keeps_text_as_text(capsys):
    result = tiny.train(
        eval_prompts=["[red]\x1b[2J[/b]"], reward=lambda completions: map(len, completions), progress=True
    )
    out = capsys.readouterr().out
    assert re.search(rf"reward +{result.before['eval/reward/mean']:.3f} +{result.after['eval/reward/mean']:.3f}", out)
    assert r"[red]\x1b[2J[/b]" in out and "\x1b" not in out


def test_help_needs_no_torch():
    script = Path(sys.executable).with_name("rlhf")
    environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    done = subprocess.run([script, "train", "--help"], capture_output=True, text=True, env=environment)
    assert done.returncode == 0 and "--kl.coef" in done.stdout
    assert "rlhf.config.tree" in done.stderr and "torch" not in done.stderr


def test_every_public_name_imports():
    assert all(getattr(rlhf, name).__name__ == name for name in rlhf.__all__)
