"""The Python interface, the run folder and resuming."""

import logging
from pathlib import Path

import pytest
import torch
import yaml

import rlhf
from rlhf.cli import main
from rlhf.storage.positions import Position
from tests import tiny

EVERY_ITERATION = {"iteration", "reward/mean", "reward/invalid", "kl/mean", "kl/coef", "length/mean"}
EVERY_ITERATION |= {"policy/ratio_error", "policy/grad_norm", "time/iteration"}


@pytest.mark.parametrize("tuning", [{}, {"lora": {"rank": 2}}], ids=["all", "lora"])
def test_training_runs_twice_in_one_process_with_a_lambda_and_a_loaded_model(tuning):
    network, outputs = tiny.model(), set()
    for precision in ("fp32", "bf16"):
        before, random_state = tiny.weights(network), torch.get_rng_state()
        result = tiny.train(
            model=network, reward=lambda completions: map(len, completions), precision=precision, **tuning
        )
        assert result.model is network and result.before["eval/kl/mean"] < result.after["eval/kl/mean"]
        assert any(name not in before or not torch.equal(w, before[name]) for name, w in network.named_parameters())
        assert torch.equal(torch.get_rng_state(), random_state)
        outputs.add(result.output)
    assert len(outputs) == 2
    assert len(logging.getLogger("rlhf").handlers) == 1


def test_a_run_writes_the_documented_files():
    result = tiny.train(iterations=5, evaluation={"every": 2})
    lines = tiny.read_lines(result.output / "metrics.jsonl")
    assert lines == result.metrics and [line["iteration"] for line in lines] == list(range(6))
    assert all(line.keys() >= EVERY_ITERATION for line in lines[1:])
    assert {line["iteration"]: line["eval/episodes"] for line in lines if "eval/kl/mean" in line} == dict.fromkeys(
        [0, 2, 4, 5], 3
    )
    last = [s for s in tiny.read_lines(result.output / "samples.jsonl") if (s["iteration"], s["split"]) == (5, "eval")]
    assert [sample["prompt"] for sample in last] == ["held", "out", "of training"]
    rewards = tiny.lower_case([sample["completion"] for sample in last])
    assert result.after["eval/reward/mean"] == pytest.approx(sum(rewards) / 3)
    assert {path.suffix for path in tiny.contents(result.output)} <= {
        "",
        ".json",
        ".jsonl",
        ".yaml",
        ".safetensors",
        ".html",
        ".md",
        ".npy",
    }


def test_evaluation_never_changes_the_training():
    runs = [tiny.train(eval_prompts=None, iterations=3, evaluation={"every": every}) for every in (0, 1)]
    assert not tiny.changed(tiny.weights(runs[0].model), runs[1].model)
    assert runs[0].before == runs[0].after == {} and runs[1].after["eval/episodes"] == 1


def test_seed_changes_the_run():
    assert tiny.changed(tiny.weights(tiny.train().model), tiny.train(seed=1).model)


@pytest.mark.parametrize(
    "width, top_layers, rate",
    [(32, None, 3e-5), (32, 1, 1e-4), (768, None, 3e-5), (1536, None, 1.5e-5), (1536, 1, 5e-5)],
)
def test_the_default_learning_rate_falls_for_a_wide_model_and_does_not_rise_for_a_narrow_one(width, top_layers, rate):
    model = tiny.model("llama", hidden_size=width)
    run = tiny.trainer(model=model, top_layers=top_layers, learning_rate=None)
    assert run.config.learning_rate == pytest.approx(rate)


def test_stored_config_repeats_the_run_from_anywhere(monkeypatch):
    base = tiny.save("base", tiny.model())
    result = tiny.train(model=base, lora={"rank": 2}, learning_rate=None, seed=3, stop=["a", 9])
    assert yaml.safe_load((result.output / "config.yaml").read_text())["learning_rate"] == 3e-4
    monkeypatch.chdir("base")
    main(["train", str(result.output / "config.yaml"), "--output", "other"])
    assert tiny.without_times(tiny.read_lines("other/metrics.jsonl")) == tiny.without_times(result.metrics)


def test_stored_config_says_what_it_could_not_hold():
    stored = yaml.safe_load((tiny.train().output / "config.yaml").read_text())
    with pytest.raises(rlhf.UsageError, match="in memory"):
        rlhf.Config(**stored)


def test_iterating_again_after_a_break_continues_the_run():
    run = tiny.trainer(iterations=4)
    assert [next(iter(run))["iteration"] for _ in range(2)] == [1, 2]
    assert tiny.without_times(run.run().metrics) == tiny.without_times(tiny.train(iterations=4).metrics)


@pytest.mark.parametrize(
    "variant",
    [{}, {"lora": {"rank": 2}, "critic": {"model": "separate", "warmup": 2}}, {"precision": "fp16"}],
    ids=["all", "lora with its own critic", "fp16"],
)
def test_resumed_run_equals_an_unbroken_one(model_folder, variant):
    settings = {"model": model_folder, "iterations": 6, "minibatches": 2, "kl": {"target": 0.01}} | variant
    settings |= {"checkpoint": {"every": 2, "keep": 2}, "evaluation": {"every": 3}}
    unbroken = tiny.train(**settings)
    for stop_after in (1, 3, 5):
        next(line for line in tiny.trainer(**settings, output="run") if line["iteration"] == stop_after)
        with Path("run/metrics.jsonl").open("a") as log:
            log.write('{"iteration": 9, "cut off')
    resumed = tiny.train(**settings, output="run")
    assert not tiny.changed(tiny.weights(unbroken.model), resumed.model)
    assert tiny.without_times(resumed.metrics) == tiny.without_times(unbroken.metrics)
    assert Path("run/samples.jsonl").read_text() == (unbroken.output / "samples.jsonl").read_text()


@pytest.mark.parametrize(
    "change, message",
    [
        ({"kl": {"coef": 0.3}}, "kl.coef was 0.05 and is now 0.3"),
        ({"reward": lambda completions: [1] * len(completions)}, r"reward\[0\].spec was"),
        ({"prompts": ["other", "rows"]}, "other prompts"),
        ({"model": tiny.model(seed=5)}, "other weights"),
        ({"resume": "never"}, "already holds a run"),
        ({"iterations": 1}, "has done 2 iterations"),
    ],
)
def test_an_existing_run_is_never_overwritten(change, message):
    tiny.train(output="run")
    before = tiny.contents("run")
    with pytest.raises(rlhf.UsageError, match=message):
        tiny.train(output="run", **change)
    assert tiny.contents("run") == before


def test_a_finished_run_is_only_reported_unless_it_is_given_more_iterations():
    first = tiny.train(output="run")
    before = tiny.contents("run")
    again = tiny.train(output="run")
    assert tiny.contents("run") == before and again.after == first.after
    assert not tiny.changed(tiny.weights(first.model), again.model)
    assert tiny.train(output="run", iterations=3).metrics[:3] == first.metrics


def test_lambdas_are_told_apart_by_their_code_and_bound_values():
    def counting(letter):
        return lambda completions: [text.count(letter) for text in completions]

    tiny.train(output="run", reward=counting("a"))
    tiny.train(output="run", reward=counting("a"))
    with pytest.raises(rlhf.UsageError, match=r"reward\[0\] has changed"):
        tiny.train(output="run", reward=counting("b"))


def test_an_unusable_output_folder_is_refused():
    tiny.train(output="finished", checkpoint={"every": 0})
    Path("mine").mkdir()
    Path("mine/notes.txt").write_text("keep")
    for settings, message in [
        ({"output": "finished"}, "no checkpoint"),
        ({"output": "mine"}, "holds files"),
        ({"output": "mine/notes.txt/run"}, "no writable folder"),
        ({"output": "new", "resume": "must"}, "no checkpoint"),
    ]:
        with pytest.raises(rlhf.UsageError, match=message):
            tiny.trainer(**settings)


def test_two_runs_cannot_share_a_folder():
    early, running = tiny.trainer(output="run"), iter(tiny.trainer(output="run"))
    next(running)
    with pytest.raises(rlhf.UsageError, match="Another run is writing"):
        tiny.trainer(output="run")
    list(running)
    with pytest.raises(rlhf.UsageError, match="Another run has written"):
        early.run()


@pytest.mark.parametrize("bad_call, done", [(4, (2, None)), (5, (2, 1))], ids=["in training", "in the last evaluation"])
def test_a_rewards_mistake_in_mid_run_loses_no_iteration(bad_call, done):
    calls = []

    def reward(completions):
        calls.append(1)
        return tiny.lower_case(completions)[len(calls) == bad_call :]

    with pytest.raises(rlhf.UsageError, match="scores for"):
        tiny.train(reward=reward, output="run", iterations=3)

    def reward(completions):  # fixed, as in a notebook
        return tiny.lower_case(completions)

    run = tiny.trainer(reward={"spec": reward, "timeout": 50}, output="run", iterations=3)
    assert Position.of(run.session.setup.checkpoint) == done
    resumed, unbroken = run.run(), tiny.train(iterations=3)
    assert resumed.after["eval/reward/mean"] == unbroken.after["eval/reward/mean"]
    assert resumed.after["eval/reward/gain"] is None  # the first evaluation was scored by other code
    assert saved_weights("run") == saved_weights(unbroken.output)


def saved_weights(run):
    return Path(run, "model", "model.safetensors").read_bytes()


@pytest.mark.parametrize("same_trainer", [True, False])
@pytest.mark.parametrize("bad_call", [3, 4], ids=["in training", "in the last evaluation"])
def test_an_interrupted_run_can_be_finished(bad_call, same_trainer):
    calls = []

    def reward(completions):
        calls.append(1)
        if len(calls) == bad_call:
            raise KeyboardInterrupt
        return tiny.lower_case(completions)

    run = tiny.trainer(reward=reward, output="run")
    with pytest.raises(KeyboardInterrupt):
        run.run()
    run = run if same_trainer else tiny.trainer(reward=reward, output="run")
    assert (run.iteration, run.learner.progress is not None) == (1, bad_call == 4)
    unbroken = tiny.train()
    assert run.run().after == unbroken.after and saved_weights("run") == saved_weights(unbroken.output)


def test_a_run_cut_short_at_its_checkpoint_gets_that_iterations_model():
    settings = {"lr_scheduler_type": "constant", "checkpoint": {"every": 1}}
    tiny.train(output="run", iterations=1, **settings)
    next(iter(tiny.trainer(output="run", iterations=9, **settings)))
    result, unbroken = (tiny.train(output=output, iterations=2, **settings) for output in ("run", "other"))
    assert result.after == unbroken.after and saved_weights("run") == saved_weights("other")


def test_a_run_without_a_checkpoint_is_not_overwritten():
    tiny.train(output="extended")
    tiny.train(output="extended", iterations=4, checkpoint={"every": 0})
    with pytest.raises(rlhf.UsageError, match="no checkpoint"):
        tiny.trainer(output="extended", iterations=3)
    next(iter(tiny.trainer(output="begun")))
    with pytest.raises(rlhf.UsageError, match=r"rows of prompts\.jsonl differ"):
        tiny.trainer(output="begun", prompts=["other"])


def test_a_warm_up_as_long_as_the_run_gets_a_warning(caplog):
    tiny.trainer(warmup_iterations=2)
    assert caplog.messages[0].startswith("warmup_iterations")
