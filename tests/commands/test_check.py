"""Tests of `rlhf check`: its dry run, and its memory estimate."""

import json
import sys
from pathlib import Path

import pytest
import transformers as tf

import rlhf
from rlhf.cli import flags as flags_parser
from rlhf.cli import main
from tests import dialogues, launching, tiny


@pytest.fixture
def arguments():
    rows = [{"prompt": f"[red]{text}\x1b[2J", "answer": 7} for text in tiny.PROMPTS]
    Path("prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    model = tiny.save("model", tiny.model("llama"), tiny.tokenizer(tiny.TEMPLATE))
    options = "--prompts prompts.jsonl --reward tests.tiny:lower_case --max_new_tokens 8 --batch_size 4 --output run"
    return ["--model", model, *options.split(), "--device", "cpu", "--precision", "fp32", "--cpu_threads", "1"]


def report(capsys, *arguments):
    main(["check", *map(str, arguments), "--json"])
    return json.loads(capsys.readouterr().out)


def test_check_shows_what_a_run_would_see_and_writes_nothing(arguments, capsys):
    before = tiny.contents(".")
    checked = report(capsys, *arguments)
    assert tiny.contents(".") == before and not Path("run").exists()
    assert (checked["rows"], checked["training_prompts"] + checked["held_out_prompts"]) == (7, 7)
    assert checked["columns"] == ["answer"] and checked["stop_tokens"] == ["<eos>", "<end>"]
    assert checked["rendered_prompt"] == f"<bos>user:{checked['samples'][0]['prompt']}<end>assistant:"
    assert [s["reward"] for s in checked["samples"]] == tiny.lower_case([s["completion"] for s in checked["samples"]])
    assert 0 < 100 * checked["seconds"]["iteration"] < checked["seconds"]["run"]
    main(["check", *arguments])
    printed = capsys.readouterr().out
    assert "user:[red]" in printed and "\x1b" not in printed and "It fits" in printed


def test_check_names_the_checkpoint_that_a_run_would_resume_from(arguments, capsys):
    main(["train", *arguments, "--iterations", "1"])
    before = tiny.contents(".")
    capsys.readouterr()
    assert report(capsys, *arguments)["resumes_from"].endswith("iteration-00000001")
    assert tiny.contents(".") == before
    Path("prompts.jsonl").write_text('{"prompt": "a"}\n{"prompt": "b"}\n')
    with pytest.raises(SystemExit):
        main(["check", *arguments])
    assert "other prompts" in capsys.readouterr().err


@pytest.mark.parametrize(
    "flags, message", [("--no_weight", "'no_weights'? `rlhf check --help`"), ("--reward_device ofload", "offload, cpu")]
)
def test_check_refuses_a_misspelt_flag_or_value(arguments, flags, message, capsys):
    with pytest.raises(SystemExit):
        main(["check", *arguments, *flags.split()])
    assert message in capsys.readouterr().err


def test_a_recipe_accepts_check_as_its_first_argument(arguments, capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["recipe.py", "check", *arguments[2:], "--no_weights", "--json"])
    rlhf.run_recipe(model="model")
    assert "samples" not in json.loads(capsys.readouterr().out)


def test_check_runs_under_fsdp(arguments):
    checked = json.loads(launching.run("fsdp2", "-m", "rlhf", "check", *arguments, "--json").stdout)
    assert (checked["layout"]["processes"], checked["layout"]["sharded"], len(checked["samples"])) == (2, True, 4)


def total_bytes(tensors):
    return sum({tensor.data_ptr(): tensor.nbytes for tensor in tensors}.values())


@pytest.mark.parametrize("critic", ["shared", "separate", "reward"])
@pytest.mark.parametrize("tuning", ["", "--top_layers 1", "--lora.rank 4", "--lora.rank 4 --load_in_4bit"])
def test_the_estimated_bytes_of_the_weights_are_those_that_a_run_holds(arguments, tuning, critic, capsys):
    reward = tiny.save("reward", tiny.classifier("llama"), tiny.tokenizer(tiny.TEMPLATE))
    arguments += ["--reward", reward, "--critic.model", critic, *tuning.split()]
    held = report(capsys, *arguments, "--no_weights")["memory"]["held"]
    run = rlhf.Trainer(flags_parser.parse(arguments, "", "", {}).config)
    next(iter(run))
    policy = run.policy
    adam = run.learner.optimizer.adam
    assert [held["policy"], held["policy"] + held["critic"], held["reward models"]] == pytest.approx(
        [
            total_bytes(model.parameters())
            for model in (run.model, policy.module, run.rollouts.spec.scorer.classifiers[0].weights.model)
        ],
        rel=0.01,
    )
    assert held["reference"] == total_bytes(weight.values for weight in run.rollouts.spec.reference.weights)
    moments = [state[name] for state in adam.state.values() for name in ("exp_avg", "exp_avg_sq")]
    assert held["optimiser"] == total_bytes(moments) - 2 * total_bytes(
        p for p in policy.module.value_head.parameters() if p.requires_grad
    )


def test_an_8b_policy_and_an_8b_reward_model_fit_24_gb_only_with_all_three_savings(arguments, capsys):
    """Only their shapes, which are Llama 3's, are on disk."""
    shape = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_key_value_heads": 8}
    config = tf.LlamaConfig(**shape, vocab_size=128256, max_position_embeddings=8192, dtype="bfloat16")
    for folder in ("policy", "reward"):
        config.save_pretrained(folder)
        tiny.tokenizer().save_pretrained(folder)
    tiny.write_prompts("prompts.jsonl", [f"{row:0512}" for row in range(99)])
    arguments += "--model policy --reward reward --max_new_tokens 512 --batch_size 64 --lora.rank 16".split()  # noqa: SIM905
    arguments += "--no_weights --device cuda --precision bf16 --device_gb 24 --micro_batch_tokens 4096".split()  # noqa: SIM905
    savings = [["--load_in_4bit"], ["--gradient_checkpointing"], ["--reward_device", "offload"]]

    def memory(flags):
        return report(capsys, *arguments, *(word for flag in flags for word in flag))["memory"]

    plain = memory([])
    lean = memory(savings)
    assert plain["held"]["reward models"] == pytest.approx(2 * 7.505e9, rel=0.01)
    assert lean["held"]["policy"] == pytest.approx(6.979e9 * 0.516 + 2 * 1.051e9 + 4 * 41.9e6, rel=0.01)
    assert lean["fits"]
    assert not any(memory([flag for flag in savings if flag is not left_out])["fits"] for left_out in savings)


def test_evaluation_workers_count_on_the_device_that_they_take(arguments, capsys):
    shape = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 1000}
    tf.LlamaConfig(**shape).save_pretrained("policy")
    tiny.tokenizer().save_pretrained("policy")
    arguments += "--model policy --no_weights --device cuda --precision bf16 --device_gb 45 --processes 2".split()  # noqa: SIM905

    def memory(*flags):
        return report(capsys, *arguments, *flags)["memory"]

    alone = memory()
    beside = memory("--evaluation.workers", 3)
    worker = beside["held"]["evaluation workers"] // 3
    weights = 16 * (4 * 2048**2 + 3 * 2048 * 8192)
    assert 8 * weights < worker < 16 * weights  # the policy and the reference in fp32, and no optimiser
    assert alone["fits"] and not beside["fits"] and beside["peak"] == alone["peak"] + 3 * worker
    spread = memory("--evaluation.devices", '["cuda:0", "cuda:1", "cuda:2"]')
    assert spread["peak"] == alone["peak"] + worker and spread["workers_elsewhere"] == {"cuda:2": worker}
    assert not memory("--evaluation.devices", "cuda:2", "--evaluation.workers", 6)["fits"]
    assert memory("--evaluation.workers", 3, "--evaluation.every", 0)["peak"] == alone["peak"]


def test_check_times_long_prompts_beside_episodes_that_fill_the_context():
    endless = dialogues.replying(*[("ok", 0, False, False, {})] * 20)
    settings = tiny.settings(environment=endless, max_turns=20, stop=[], prompts=["a"] * 4 + ["b" * 60] * 12)
    assert rlhf.check(**settings)["seconds"]["iteration"] > 0
