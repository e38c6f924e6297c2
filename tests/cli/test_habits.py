"""What users of other libraries type either works, or is answered with what does."""

import re
from pathlib import Path

import pytest
import yaml

import rlhf
from rlhf.cli import flags
from rlhf.config.other_libraries import ADVICE, advice_on
from rlhf.config.supervised import DpoConfig, RewardConfig, SftConfig
from tests import tiny

NEEDED = {"model": "m", "prompts": "p", "reward": "r"}
SETTINGS = dict(rlhf.Config.leaves())


def test_every_name_on_the_migration_page_is_a_setting_or_gets_its_equivalent():
    page = (tiny.ROOT / "docs" / "migrating.md").read_text()
    for theirs, _, ours in re.findall(r"^\| (.*?) \|(.*?)\| (.*?) \|$", page, re.MULTILINE):
        for name in re.findall(r"`([a-z][\w.]*)[^`]*`", theirs):
            if name not in SETTINGS:
                suggested = re.findall(r"Did you mean '(.*?)'", advice_on(name, SETTINGS))
                assert suggested and f"`{suggested[0]}" in ours, name
    for sentence in re.findall(r"There is no\sequivalent of(.*?)\.\s", page, re.DOTALL):
        assert all(advice_on(name, SETTINGS) for name in re.findall(r"`([\w.]+)[^`]*`", sentence)), sentence


def test_all_advice_names_a_setting_that_exists():
    known = {name for tree in (rlhf.Config, SftConfig, DpoConfig, RewardConfig) for name, _ in tree.leaves()}
    assert {advice.setting for rows in ADVICE.values() for advice in rows} - {None} <= known


@pytest.mark.parametrize(
    "tree, name, message",
    [
        (rlhf.Config, "max_steps", "'iterations'"),
        (SftConfig, "max_steps", "'epochs'"),
        (rlhf.Config, "num_train_epochs", "'iterations'. An epoch is"),
        (DpoConfig, "train_dataset", "'preferences'"),
        (rlhf.Config, "top_p", "'evaluation.top_p'. It acts only in evaluations"),
        (rlhf.Config, "min_p", "would bias"),
    ],
)
def test_the_advice_suits_the_command(tree, name, message):
    with pytest.raises(rlhf.UsageError, match=message):
        tree(**{name: 1})


@pytest.mark.parametrize("value", ["none", ["none"], "None"])
def test_report_to_none_means_no_tracker(value):
    assert rlhf.Config(**NEEDED, report_to=value).report_to == []


def test_a_flag_sets_one_rewards_setting_by_its_name_or_number():
    rewards = ["a.py:tidy", "org/my-model", "org/other#GOOD", {"spec": "a.py:tidy"}, tiny.varied]
    words = '--reward.tidy.weight 2 --reward.my-model.weight=-1 --reward.GOOD.timeout 3 --reward.4.kwargs {"n":1}'
    config = flags.parse([*words.split(), "--reward.tidy_4.weight", "5"], "x", "", NEEDED | {"reward": rewards}).config
    assert [entry.weight for entry in config.reward] == [2, -1, 1, 5, 1]
    assert (config.reward[2].timeout, config.reward[4].kwargs) == (3, {"n": 1})
    for name, message in [("reward.tidi.weight", "Did you mean 'tidy'"), ("reward.tidy.wieght", "mean 'weight'")]:
        with pytest.raises(rlhf.UsageError, match=message):
            _ = flags.parse([f"--{name}", "1"], "x", "", NEEDED | {"reward": rewards}).config


def test_config_yaml_does_not_pin_the_hardware_that_auto_chose(model_folder):
    result = tiny.train(model=model_folder, device="auto", precision="auto", iterations=1, output="run")
    stored = yaml.safe_load(Path("run/config.yaml").read_text())
    assert (stored["device"], stored["precision"]) == ("auto", "auto") and result.config.device != "auto"
