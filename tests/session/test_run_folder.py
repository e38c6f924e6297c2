"""A run folder is self-contained, and only ever its own."""

import os
import shutil
import stat
from pathlib import Path

import pytest
import yaml

import rlhf
from rlhf.cli import main
from tests import labelled, tiny

QUIET = {"device": "cpu", "precision": "fp32", "cpu_threads": 1, "progress": False}


@pytest.fixture
def train(model_folder):
    def train(iterations=2, **settings):
        settings = {"output": "run", "reward": "reward_models.length:brevity"} | settings
        return tiny.train(model=model_folder, iterations=iterations, **settings)

    return train


@pytest.mark.parametrize("move", [shutil.copytree, shutil.move])
def test_a_copied_or_moved_run_resumes_in_its_new_folder(train, move):
    Path("own.jinja").write_text(tiny.TEMPLATE)
    train(chat_template="own.jinja")
    Path("own.jinja").unlink()
    move("run", "copy")
    original = tiny.contents("run")
    main(["train", "copy/config.yaml", "--iterations", "3"])
    main(["export", "copy", "--output", "exported"])
    assert tiny.contents("run") == original and len(tiny.read_lines("copy/metrics.jsonl")) == 4
    assert len(rlhf.evaluate("copy", **QUIET).rows) == 3


def test_extending_a_run_keeps_what_the_user_has_added_or_edited(train):
    train(checkpoint={"keep": 1, "every": 1}, evaluation={"every": 0})
    added = ["model/LICENSE", "model/notes/a.txt", "model/mine.safetensors", ".env.old", "notes.txt"]
    for name in [*added, "model/README.md", "checkpoints/iteration-00000002/note"]:
        Path("run", name).parent.mkdir(exist_ok=True)
        Path("run", name).write_text(name)
    train(4, checkpoint={"keep": 1, "every": 1}, evaluation={"every": 0})
    assert all(Path("run", name).read_text() == name for name in added)
    assert Path("run/model/earlier-README.md").read_text() == "model/README.md"
    assert [path.parent.name for path in Path("run").rglob("note")] == ["kept-from-iteration-00000002"]
    assert not list(Path("run/model").glob("earlier-*.json"))
    assert "4 iterations" in Path("run/model/README.md").read_text()


def test_a_kill_while_the_model_is_replaced_loses_none_of_the_users_files(train):
    train()
    Path("run/model/LICENSE").write_text("mine")
    Path("run/model").rename("run/.model.old")
    train(3)
    assert Path("run/model/LICENSE").read_text() == "mine"


@pytest.mark.parametrize("harm", ["cut", "deleted"])
@pytest.mark.parametrize(
    "name",
    [
        "config.yaml",
        "held_out.jsonl",
        "prompts.jsonl",
        "model/model.safetensors",
        "model/tokenizer.json",
        "model/rlhf.json",
    ],
)
def test_rerunning_the_command_reports_and_repairs_a_damaged_file(train, name, harm, caplog):
    train()
    file = Path("run", name)
    whole = file.read_bytes()
    file.write_bytes(whole[: len(whole) // 2]) if harm == "cut" else file.unlink()
    caplog.clear()
    train()
    assert file.name in caplog.text and file.read_bytes() == whole
    assert not list(Path("run/model").glob("*.safetensors"))[1:]


@pytest.mark.parametrize("name", ["config.yaml", "model/model.safetensors"])
def test_a_damaged_run_is_evaluated_from_its_checkpoint(train, name):
    after = train().after["eval/reward/mean"]
    file = Path("run", name)
    file.write_bytes(file.read_bytes()[:-900] + b" " * 900)
    assert rlhf.evaluate("run", **QUIET).after["eval/reward/mean"] == pytest.approx(after)


@pytest.mark.parametrize("name", ["metrics.jsonl", "samples.jsonl"])
@pytest.mark.parametrize(
    "harm", [lambda text: text[:50], lambda text: text.replace("0.", "1.", 1), lambda text: "?" + text]
)
def test_a_damaged_log_is_named_and_kept_and_the_run_goes_on(train, name, harm, caplog):
    train()
    Path("run", name).write_text(damaged := harm(Path("run", name).read_text()))
    assert train(3).metrics[-1]["iteration"] == 3
    assert name in caplog.text and Path("run", f"damaged-{name}").read_text() == damaged
    caplog.clear()
    train(4)
    assert name not in caplog.text


def test_an_edit_to_config_yaml_does_not_pass_for_the_runs_own_settings(train):
    train()
    settings = yaml.safe_load(Path("run/config.yaml").read_text())
    Path("run/config.yaml").write_text(yaml.safe_dump(settings | {"temperature": 0.5, "iterations": 3}))
    with pytest.raises(rlhf.UsageError, match=r"temperature was 1\.0"):
        rlhf.train(**yaml.safe_load(Path("run/config.yaml").read_text()))


@pytest.mark.parametrize("replaced", [False, True])
def test_a_run_whose_folder_is_moved_away_stops_and_writes_nothing(train, replaced):
    others = {}

    class Moves(rlhf.Callback):
        def on_iteration_start(self, run):
            if run.iteration == 2:
                os.rename("run", "old")
                if replaced:
                    train(1, seed=1)
                others.update(tiny.contents("run"))

    with pytest.raises(rlhf.TrainingError, match="moved, deleted or replaced"):
        train(3, callbacks=[Moves()])
    assert tiny.contents("run") == others and Path("run").exists() == replaced


@pytest.mark.parametrize("umask", [tiny.wide(0o022), 0o002, 0o077])
def test_every_file_follows_the_umask(train, model_folder, umask):
    before = os.umask(umask)
    try:
        train(lora={"rank": 2})
        labelled.train("train-reward", model_folder, output="reward")
        main(["export", "run", "--output", "merged", "--merge"])
        rlhf.evaluate("run", output="evaluated", **QUIET)
    finally:
        os.umask(before)
    paths = [path for folder in ("run", "reward", "merged", "evaluated") for path in Path(folder).rglob("*")]
    assert not [p for p in paths if stat.S_IMODE(p.stat().st_mode) != (0o777 if p.is_dir() else 0o666) & ~umask]


def test_a_run_that_has_lost_its_settings_file_is_exported(train):
    train()
    Path("run/config.yaml").unlink()
    main(["export", "run", "--output", "exported"])
    assert Path("exported/model.safetensors").read_bytes() == Path("run/model/model.safetensors").read_bytes()


def test_a_users_file_named_like_the_held_out_file_is_set_aside(train):
    train()
    rows = Path("run/held_out.jsonl").read_text()
    Path("run/held_out.jsonl").write_text("mine")
    train(3)
    assert Path("run/held_out.jsonl").read_text() == rows
    assert [(path.name, path.read_text()) for path in Path("run").glob("damaged-*")] == [
        ("damaged-held_out.jsonl", "mine")
    ]
