"""`branch_from`, against a resume of the same checkpoint."""

import shutil
from pathlib import Path

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file

import rlhf
from rlhf.cli import main
from tests import labelled, tiny
from tests.storage.test_stored_runs import IS_OTHER_PYTHON, STORED

MIDDLE = "checkpoints/iteration-00000002"
KEPT = {"checkpoint": {"every": 2, "keep": 9}, "reward": "tests.tiny:varied"}
ADAPTIVE = {"kl": {"coef": 0.1, "target": 0.01, "horizon": 16}}


def weights_of(run):
    return [path.read_bytes() for path in sorted(Path(run, "model").glob("*.safetensors"))]


def training_lines(run, after):
    lines = tiny.without_times(tiny.read_lines(Path(run, "metrics.jsonl")))
    return [{k: v for k, v in line.items() if not k.startswith("eval/")} for line in lines if line["iteration"] > after]


@pytest.fixture
def parent(model_folder):
    return tiny.train(model=model_folder, iterations=4, output="parent", **KEPT | ADAPTIVE)


@pytest.mark.parametrize(
    "settings",
    [
        ADAPTIVE | {"minibatches": 2, "connectors": "rlhf:MeanStdFilter"},
        tiny.wide({"algorithm": "grpo", "group_size": 4, "lora": {"rank": 2}}),
        tiny.wide({"critic": {"model": "separate"}, "eval_prompts": None}),
    ],
)
def test_an_unchanged_branch_ends_as_its_parent_did_and_leaves_it_alone(model_folder, settings):
    parent = tiny.train(model=model_folder, iterations=4, output="parent", **KEPT | settings)
    files = tiny.contents("parent")
    main(["train", "--branch_from", f"parent/{MIDDLE}", "--output", "branch"])
    assert weights_of("branch") == weights_of("parent") != [] and tiny.contents("parent") == files
    assert training_lines("branch", 2) == training_lines("parent", 2)
    shutil.rmtree("parent")  # the branch now needs nothing of it
    again = rlhf.train(branch_from=f"parent/{MIDDLE}", output="branch", iterations=5)
    assert [line["iteration"] for line in again.metrics] == [2, 3, 4, 5]
    assert again.before["eval/kl/mean"] > parent.before["eval/kl/mean"]


@pytest.mark.parametrize("command", ["sft", "kto", tiny.wide("dpo"), tiny.wide("train-reward")])
def test_an_unchanged_supervised_branch_ends_as_its_parent_did(model_folder, command):
    labelled.train(command, model_folder, epochs=2, checkpoint=KEPT["checkpoint"], output="parent")
    main([command, "--branch_from", f"parent/{MIDDLE}", "--output", "branch"])
    assert weights_of("branch") == weights_of("parent") != []
    assert training_lines("branch", 2) == training_lines("parent", 2)


@pytest.mark.parametrize(
    "run, command",
    [
        ("stopped", "train"),
        ("sft", "sft"),
        tiny.wide("finished", "train"),
        tiny.wide("grpo", "train"),
        tiny.wide("reward", "train-reward"),
    ],
)
def test_a_branch_of_a_first_release_run_ends_as_its_resume_does(run, command):
    shutil.copytree(STORED / "v1", ".", dirs_exist_ok=True)
    files = tiny.contents(run)
    longer = ["--iterations", "4"] if command == "train" else ["--epochs", "4"]
    main([command, "--branch_from", run, "--output", "branch", "--trust_remote_code", *longer])
    assert tiny.contents(run) == files
    edit = [f"--allow_reward_edit={IS_OTHER_PYTHON}"] if command == "train" else []
    main([command, f"{run}/config.yaml", *longer, *edit])
    assert weights_of("branch") == weights_of(run) != []


def test_a_changed_branch_keeps_the_optimiser_the_critic_the_kl_coefficient_and_the_reference(parent, model_folder):
    changes = {"learning_rate": 1e-5, "prompts": ["other", "data"], "reward": tiny.lower_case, "iterations": 6}
    run = rlhf.Trainer(rlhf.Config(branch_from="parent", output="branch", **changes))
    stored = load_file("parent/checkpoints/iteration-00000004/tensors-0.safetensors")
    optimizer = run.learner.optimizer
    assert any(name.startswith("value_head") for name in optimizer.weights)
    for name, weight in optimizer.weights.items():
        assert torch.equal(weight, stored[f"/optimizer/weights/{name}"])
        assert torch.equal(optimizer.adam.state[weight]["exp_avg_sq"], stored[f"/optimizer/adam/{name}/exp_avg_sq"])
    assert run.learner.kl_controller.coef > parent.metrics[-1]["kl/coef"] > 0.1
    base = tf.AutoModelForCausalLM.from_pretrained(model_folder)
    for episode in tiny.roll_out(run):
        assert episode.prompt in changes["prompts"]
        assert episode.stats.reference_log_probs == pytest.approx(tiny.stock_log_probs(base, episode), abs=1e-4)
    result = run.run()
    assert result.metrics[1]["policy/learning_rate"] == pytest.approx(1e-5 * (1 - 4 / 6))
    assert result.before["eval/kl/mean"] == pytest.approx(parent.after["eval/kl/mean"], rel=1e-3)
    found = rlhf.evaluate(result, progress=False)  # its baseline is where it branched
    assert found.before["eval/reward/mean"] == pytest.approx(result.before["eval/reward/mean"])


def test_a_branch_may_change_the_algorithm_and_back(parent):
    grpo = rlhf.train(branch_from="parent", output="grpo", algorithm="grpo", iterations=5)
    assert grpo.config.group_size == 8 and "critic/loss" not in grpo.metrics[-1]
    ppo = rlhf.train(branch_from=grpo.output, output="ppo", algorithm="ppo", iterations=6, **{"kl.coef": 0.3})
    assert ppo.metrics[-1]["kl/coef"] == 0.3 and ppo.metrics[-1]["critic/loss"] > 0


def test_dpo_on_new_pairs_counts_its_own_epochs_and_keeps_the_first_reference(model_folder):
    labelled.train("dpo", model_folder, output="parent")
    pairs = labelled.pairs(10, 5)
    settings = {"preferences": pairs, "eval_preferences": pairs[:2], "epochs": 2}
    branch = rlhf.dpo(branch_from="parent", output="branch", **settings)
    assert [(line["iteration"], line.get("epoch")) for line in branch.metrics[::2]] == [(3, None), (5, 1), (7, 2)]
    chained = labelled.train("dpo", "parent", reference_model=model_folder, **settings)

    def log_prob(name, row):
        tokenizer = tiny.tokenizer()
        prompt, answer = (tokenizer.encode(row[key]) for key in ("prompt", "chosen"))
        tokens = [*prompt, *answer, tiny.EOS]
        table = tiny.logits(tf.AutoModelForCausalLM.from_pretrained(name), tokens)[0].log_softmax(-1)
        return sum(table[place - 1, tokens[place]].item() for place in range(len(prompt), len(tokens)))

    expected = log_prob("parent/model", pairs[0]) - log_prob(model_folder, pairs[0])
    for result in (branch, chained):
        assert result.before["eval/log_ratio_chosen"] == pytest.approx(expected, abs=1e-3) and abs(expected) > 0.1
    assert len(rlhf.dpo("branch/config.yaml", epochs=3).metrics) == 7


def test_what_cannot_be_branched_is_refused_and_a_refused_resume_offers_a_branch(parent, model_folder):
    other = tiny.save("other", tiny.model(seed=1))
    for settings, message in [
        ({"iterations": 4}, "Raise iterations"),
        ({"lora": {"rank": 2}}, "give the checkpoint as model"),
        ({"model": other}, "another model"),
        ({"output": "parent/inner"}, "leaves its parent as it is"),
        ({"branch_from": other}, "neither a run folder"),
    ]:
        with pytest.raises(rlhf.UsageError, match=message):
            rlhf.train(**{"branch_from": "parent", "output": "branch", "iterations": 5} | settings)
    with pytest.raises(rlhf.UsageError, match="is a run of `rlhf train`"):
        rlhf.sft(branch_from="parent")
    with pytest.raises(rlhf.UsageError, match=r"--branch_from .*parent"):
        rlhf.train("parent/config.yaml", learning_rate=1.0)
    assert not Path("branch").exists()


def test_a_branch_is_resumed_only_by_naming_its_own_parent(parent):
    rlhf.train(branch_from=f"parent/{MIDDLE}", output="branch")
    shutil.rmtree(f"parent/{MIDDLE}")
    with pytest.raises(rlhf.UsageError, match="is no branch of"):
        rlhf.train(branch_from="another", output="branch", iterations=5)


def test_a_strangers_run_needs_consent_to_run_its_code(parent, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(Path("another user").resolve()))
    with pytest.raises(rlhf.UsageError, match=r"asks to run 'tests.tiny:varied'"):
        rlhf.Config(branch_from="parent")
    assert rlhf.Config(branch_from="parent", reward=tiny.varied).kl.target == 0.01
