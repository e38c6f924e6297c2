"""Tests that a stranger's run folder is treated as data, and that a secret reaches no file and no message."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import rlhf
from rlhf.cli import main
from rlhf.redaction import MASK, masked, redacted
from tests import tiny

QUIET = {"device": "cpu", "precision": "fp32", "cpu_threads": 1, "progress": False}
MARKING = "open('marker', 'w').close()\ndef score(completions):\n    return [len(text) for text in completions]\n"


@pytest.fixture
def run(model_folder):
    Path("r.py").write_text(MARKING)
    tiny.write_prompts("p.jsonl")
    tiny.train(model=model_folder, prompts="p.jsonl", reward="r.py:score", output="run", iterations=1)
    Path("marker").unlink()


def edit(**changes):
    settings = yaml.safe_load(Path("run/config.yaml").read_text())
    Path("run/config.yaml").write_text(yaml.safe_dump(settings | changes))


def test_only_a_strangers_run_needs_trust_remote_code_even_after_a_move(run, monkeypatch):
    shutil.move("run", "moved")
    assert rlhf.evaluate("moved", **QUIET).rows
    Path("marker").unlink()
    monkeypatch.setenv("XDG_STATE_HOME", str(Path("someone else").resolve()))
    for flag in ({}, {"trust_remote_code": "false"}):
        with pytest.raises(rlhf.UsageError, match=r"asks to run '.*r\.py:score' \(reward\).*trust_remote_code"):
            rlhf.evaluate("moved", **QUIET, **flag)
    for command in (["export", "moved", "--output", "out"], ["report", "moved"], ["generate", "moved"]):
        main(command)
    assert rlhf.evaluate("moved", reward="reward_models.length:brevity", **QUIET).rows
    assert not Path("marker").exists()
    assert rlhf.evaluate("moved", trust_remote_code=True, **QUIET).rows and Path("marker").exists()


@pytest.mark.parametrize(
    "changes, listed",
    [
        ({"connectors": [{"spec": "r.py:score"}]}, r"r\.py:score' \(connectors\)"),
        ({"connectors": "r.py:score"}, r"r\.py:score' \(connectors\)"),
        ({"environment": {"spec": "os:system", "kwargs": {"command": "true"}}}, "os:system.*command"),
        ({"tools": [{"spec": "rlhf:train"}]}, "rlhf:train"),
        ({"reward": [{"spec": "reward_models.text:re.compile"}]}, "re.compile"),
        ({"reward": [{"spec": "reward_models.judge:Judge", "kwargs": {"api_key_env": "MINE"}}]}, "Judge.*MINE"),
        ({"reward": [{"spec": "http://127.0.0.1:9/", "kwargs": {"token_env": "MINE"}}]}, "send.*127.*MINE"),
        ({"seed": 0, "temperature": 0.5}, r"r\.py:score"),
    ],
)
def test_a_changed_run_is_refused_with_what_it_asks_for(run, changes, listed):
    edit(**changes)
    with pytest.raises(rlhf.UsageError, match=f"not known to be a run of your own.*{listed}"):
        rlhf.evaluate("run", **QUIET)
    assert not Path("marker").exists()


@pytest.mark.parametrize("as_of_the_first_release", [False, True])
def test_a_file_that_only_the_folder_names_is_not_evaluated(run, as_of_the_first_release):
    Path("private.txt").write_text("a private line\n")
    Path("run/held_out.jsonl").unlink()
    edit(eval_prompts="private.txt")
    if as_of_the_first_release:
        shutil.rmtree("run/checkpoints")
        Path("run/config.yaml").write_text(Path("run/config.yaml").read_text().replace("encoding:", "# "))
    with pytest.raises(rlhf.UsageError, match=r"asks to read 'private\.txt'"):
        rlhf.evaluate("run", reward="reward_models.length:brevity", **QUIET)


def test_a_name_is_not_taken_for_a_file_of_the_run_when_the_command_is_given_inside_it(run, monkeypatch):
    Path("private.txt").write_text("a private line\n")
    monkeypatch.setenv("HOME", str(Path.cwd()))
    Path("run/held_out.jsonl").unlink()
    shutil.rmtree("run/checkpoints")
    edit(eval_prompts="~/private.txt")
    monkeypatch.chdir("run")
    with pytest.raises(rlhf.UsageError, match=r"asks to read '~/private\.txt'"):
        rlhf.evaluate(".", reward="reward_models.length:brevity", **QUIET)


def test_what_is_deleted_from_a_strangers_settings_file_does_not_come_back_from_a_checkpoint(model_folder, monkeypatch):
    Path("c.py").write_text(
        "import rlhf\nclass Marking(rlhf.Callback):\n"
        "    def on_iteration_end(self, run, metrics):\n        open('marker', 'w').close()\n"
    )
    tiny.train(model=model_folder, reward="reward_models.length:brevity", callbacks="c.py:Marking", output="run")
    Path("marker").unlink()
    monkeypatch.setenv("XDG_STATE_HOME", str(Path("someone else").resolve()))
    settings = yaml.safe_load(Path("run/config.yaml").read_text())
    del settings["callbacks"]
    Path("run/config.yaml").write_text(yaml.safe_dump(settings))
    main(["train", "run/config.yaml", "--iterations", "3"])
    assert len(tiny.read_lines("run/metrics.jsonl")) == 4 and not Path("marker").exists()


SECRET = "Zq7-planted-9x"
SECRET_KWARGS = {
    "api_key": SECRET,
    "accessToken": SECRET,
    "key": SECRET,
    "db_password": SECRET,
    "auth": ["me", SECRET],
    "headers": {"X-Custom": SECRET, "Authorization": f"Bearer {SECRET}"},
    "client": {"options": {"client_secret": SECRET}},
    "base_url": f"https://me:{SECRET}@127.0.0.1/v1",
    "endpoint": f"https://127.0.0.1/v1?version=2&key={SECRET}",
    "database": f"postgresql://me:{SECRET}@127.0.0.1/db",
    "secretkey": SECRET,
    "extra_headers": [f"X-Custom: {SECRET}", ["X-Other", SECRET]],
    "header": f"Authorization: Bearer {SECRET}",
    "connection": f"Server=db;Password={SECRET}",
    "command": f"grade --api-key {SECRET}",
    "arguments": ["--token", SECRET],
}


def test_a_token_that_is_a_plain_word_is_masked():
    assert masked({"kwargs": {"token": "opensesame"}}) == {"kwargs": {"token": "<secret>"}}


@pytest.mark.parametrize("name", SECRET_KWARGS)
def test_a_secret_is_masked_under_any_usual_name(name):
    assert SECRET not in str(masked({"reward": [{"kwargs": {name: SECRET_KWARGS[name]}}]}))


def test_a_password_of_digits_is_masked():
    assert masked({"kwargs": {"password": 91827364}}) == {"kwargs": {"password": MASK}}


def test_what_only_looks_like_a_secret_is_stored():
    kwargs = {"max_tokens": "8", "eos_token": "<|im_end|>", "key": "answer", "sort_key": "ground_truth"}
    kwargs |= {"api_key_env": "MY_KEY", "url": "http://127.0.0.1/v1?api-version=2024", "revision": "0a1b" * 10}
    kwargs |= {"stop_token": "###", "sep_token": "\n", "answer_key": "42", "pad_token": 151643, "auth_timeout": 600000}
    kwargs |= {"headers": ["## Summary"], "rubric": "Does it explain bearer tokens?", "command": "sort --key name"}
    assert masked({"kwargs": kwargs}) == {"kwargs": kwargs}


@pytest.mark.parametrize(
    "text",
    [
        "500 for url 'http://me:Unseen-1x@127.0.0.1/grade?k=Unseen-1x'",
        "{'Authorization': 'Bearer Unseen-1x'}",
        "Client(api_key='Unseen-1x')",
        'bad body {"password": "Unseen-1x"}',
        "Incorrect API key provided: sk-proj-Unseen-1x0123456789",
        "the variable holds Of-environment-1x",
    ],
)
def test_a_secret_that_no_setting_holds_is_known_by_its_form(text, monkeypatch):
    monkeypatch.setenv("GRADER_TOKEN", "Of-environment-1x")
    assert "-1x" not in redacted(text) and MASK in redacted(text)


def quoting(completion, **keywords):
    if len(completion) % 2:
        raise RuntimeError(f"refused {keywords}")
    return len(completion)


class Holding(rlhf.Connector):
    def __init__(self, **keywords):
        self.keywords = keywords

    def action(self, text, episode):
        return text


def test_a_planted_secret_is_in_no_byte_of_the_run_its_output_or_a_tracker(model_folder, capfd, caplog):
    def train(kwargs, **settings):
        reward = {"spec": quoting, "kwargs": kwargs}
        hook = {"spec": Holding, "kwargs": kwargs}
        evaluation = {"judges": [reward | {"name": "judge"}]}
        defaults = {"reward": reward, "evaluation": evaluation, "connectors": hook, "progress": True}
        defaults |= {"report_to": "tensorboard", "invalid_reward_patience": None, "output": "run"}
        return tiny.train(model=model_folder, **defaults | settings)

    result = train(SECRET_KWARGS)
    assert "refused" in Path("run/samples.jsonl").read_text()
    assert rlhf.evaluate(result, output="evaluated", **QUIET).rows
    replaced = yaml.safe_load(yaml.safe_dump(SECRET_KWARGS, sort_keys=False).replace(SECRET, f"{SECRET}-2"))
    assert len(train(replaced, iterations=3).metrics) == 4
    with pytest.raises(rlhf.UsageError, match="other settings") as refusal:
        train(SECRET_KWARGS | {"more": 1}, iterations=3)
    with pytest.raises(SystemExit):
        main(["train", "run/config.yaml"])
    output = "".join(capfd.readouterr()) + caplog.text + str(refusal.value)
    assert "never stores" in output and SECRET not in output
    assert [path for path, data in tiny.contents(".").items() if SECRET.encode() in data] == []


def test_a_traceback_quotes_no_secret(model_folder):
    Path("c.py").write_text(
        "import rlhf\nclass Failing(rlhf.Callback):\n"
        "    def __init__(self, api_key):\n        self.key = api_key\n"
        "    def on_iteration_end(self, run, metrics):\n        raise KeyError(f'refused {self.key}')\n"
    )
    tiny.write_prompts("p.jsonl")
    settings = {"model": str(model_folder), "prompts": "p.jsonl", "reward": "reward_models.length:brevity"}
    settings |= {"callbacks": {"spec": "c.py:Failing", "kwargs": {"api_key": SECRET}}, "max_new_tokens": 2}
    Path("s.yaml").write_text(yaml.safe_dump(settings | QUIET | {"iterations": 1, "batch_size": 2}))
    done = subprocess.run([sys.executable, "-m", "rlhf", "train", "s.yaml"], capture_output=True, text=True)
    assert f"refused {MASK}" in done.stderr and SECRET not in done.stdout + done.stderr


def test_a_gain_is_not_taken_over_a_starting_model_that_has_been_replaced(model_folder):
    shutil.copytree(model_folder, "start")
    tiny.train(model="start", reward="reward_models.length:brevity", output="run", iterations=1)
    assert rlhf.evaluate("run", **QUIET).rows
    shutil.copy("run/model/model.safetensors", "start")
    with pytest.raises(rlhf.UsageError, match="no longer the model"):
        rlhf.evaluate("run", **QUIET)
    assert rlhf.evaluate("run", baseline="start", **QUIET).rows


class Quoting:
    def __init__(self, api_key):
        self.key = api_key

    def reset(self):
        return "Go."

    def step(self, action):
        return f"refused {self.key}", float(len(action)), False, False, {}


def test_a_secret_in_an_environments_reply_reaches_no_tracker_checkpoint_or_terminal(model_folder, capfd):
    dialogue = {"environment": {"spec": Quoting, "kwargs": {"api_key": SECRET}}, "max_turns": 2, "max_new_tokens": 2}
    result = tiny.train(model=model_folder, output="run", report_to="tensorboard", iterations=1, **dialogue)
    evaluated = rlhf.evaluate(result, output="evaluated", **QUIET | {"progress": True})
    assert f"refused {MASK}" in str(evaluated.rows) and SECRET not in "".join(capfd.readouterr())
    assert [path for path, data in tiny.contents(".").items() if SECRET.encode() in data] == []
