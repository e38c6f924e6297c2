"""The engine seam: the conformance suite, and training with an engine that gives only tokens and log-probs."""

import math
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import peft
import pytest
import torch
import transformers as tf

import rlhf
from rlhf.algorithms.losses import sampling_correction
from tests import dialogues, tiny
from tests.inference.stock_engine import StockEngine

LORA = {"lora": {"rank": 2}}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("llama"), tiny.model("llama"), tiny.tokenizer(tiny.TEMPLATE))


@pytest.mark.parametrize("settings", [{}, LORA, {"environment": dialogues.Chatter}], ids=["all", "lora", "turns"])
def test_the_local_engine_conforms_and_the_suite_puts_the_weights_back(llama, settings):
    run = tiny.trainer(model=llama, **settings)
    before = tiny.weights(run.model)
    rlhf.check_engine(run.rollouts.spec.engine, run.model, run.tokenizer)
    assert not tiny.changed(before, run.model)


@pytest.mark.parametrize("with_adapter", [False, True])
def test_an_engine_over_stock_transformers_conforms(llama, with_adapter):
    model = tf.AutoModelForCausalLM.from_pretrained(llama)
    if with_adapter:
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear"))
    rlhf.check_engine(StockEngine(llama), model, tiny.tokenizer())


def changing_requests(change):
    return type("Faulty", (StockEngine,), {"submit": lambda self, request: StockEngine.submit(self, change(request))})


def changing_completions(change):
    return type("Faulty", (StockEngine,), {"step": lambda self: list(map(change, StockEngine.step(self)))})


class KeepsItsWeights(StockEngine):
    def update_weights(self, weights, version):
        self.version = version


class KeepsItsVersion(StockEngine):
    def update_weights(self, weights, version):
        super().update_weights(weights, 0)


class NeverAborts(StockEngine):
    def abort(self, id):
        pass

    def step(self):
        return [completion for _ in list(self.waiting) for completion in StockEngine.step(self)]


class HiddenTopK(StockEngine):
    def step(self):
        multinomial = torch.Tensor.multinomial
        with pytest.MonkeyPatch.context() as patch:
            top_50 = lambda p, *a, **k: multinomial(p * (p >= p.topk(50).values[-1]), *a, **k)  # noqa: E731
            patch.setattr(torch.Tensor, "multinomial", top_50)
            return super().step()


FAULTS = {
    "log-probs are of softmax": changing_requests(lambda request: replace(request, temperature=1.0)),
    "with the newest weights": KeepsItsWeights,
    "has its version": KeepsItsVersion,
    "the whole of softmax": HiddenTopK,
    "another seed": changing_requests(
        lambda request: replace(request, seed_key=(0 if request.id == 8 else request.id,))
    ),
    "a stop id ends it": changing_requests(lambda request: replace(request, stop_ids=frozenset())),
    "a stop string ends it": changing_requests(lambda request: replace(request, stop_strings=())),
    "max_tokens is the limit": changing_requests(lambda request: replace(request, max_tokens=13)),
    "not aborted": NeverAborts,
    "only once": type("Twice", (StockEngine,), {"step": lambda self: StockEngine.step(self) * 2}),
    "every request completes": type("Losing", (StockEngine,), {"step": lambda self: []}),
    "returns a list": type("Silent", (StockEngine,), {"step": lambda self: None}),
    "lists of one length": changing_completions(lambda completion: replace(completion, log_probs=None)),
    "finish_reason is": changing_completions(lambda completion: replace(completion, finish_reason="stop")),
}


@pytest.mark.parametrize("rule", FAULTS)
def test_the_suite_names_the_rule_that_a_faulty_engine_breaks(llama, rule, monkeypatch):
    monkeypatch.setattr("rlhf.inference.conformance.SECONDS_TO_COMPLETE", 0)
    with pytest.raises(rlhf.UsageError, match=rule):
        rlhf.check_engine(FAULTS[rule](llama), tf.AutoModelForCausalLM.from_pretrained(llama), tiny.tokenizer())


@pytest.mark.parametrize(
    "settings",
    [{}, LORA | {"algorithm": "grpo"}, {"critic": {"model": "separate"}, "environment": dialogues.Chatter}],
    ids=["ppo", "grpo with lora", "several turns"],
)
def test_episodes_of_a_users_engine_are_scored_as_the_stock_model_scores_them(llama, settings):
    engine = StockEngine(llama)
    settings = {"temperature": 0.7, "learning_rate": 1e-2, "stop": ["e", *tiny.COMMON_STOPS], **settings}
    run = tiny.trainer(model=llama, engine=engine, iterations=3, **settings)
    lines = iter(run)
    first = next(lines)
    for episode in run.rollouts.next(2).rollout.episodes:
        now = tiny.stock_distributions(run.model, episode, 0.7)
        then = tiny.stock_distributions(tf.AutoModelForCausalLM.from_pretrained(llama), episode, 0.7)
        assert episode.stats.log_probs == pytest.approx(tiny.stock_log_probs(run.model, episode, 0.7), abs=1e-4)
        assert episode.stats.kls == pytest.approx((now.exp() * (now - then)).sum(-1).tolist(), abs=1e-4)
        assert sum(episode.stats.kls) > 1e-3
    assert all(line["policy/ratio_error"] < 1e-4 for line in (first, *lines))


@pytest.mark.wide
def test_ppo_learns_with_a_users_engine_given_by_its_spec_and_resumes_with_the_local_one(llama):
    engine = {"spec": f"{Path(__file__).with_name('stock_engine.py')}:StockEngine", "kwargs": {"model": llama}}
    settings = {"model": llama, "prompt_format": "text", "stop": [], "max_new_tokens": 1, "batch_size": 64}
    settings |= {
        "learning_rate": 5e-3,
        "evaluation": {"samples": 20, "every": 30},
        "kl": {"coef": 0.001},
        "output": "run",
    }
    result = tiny.train(**settings, engine=engine, iterations=30)
    assert result.after["eval/reward/mean"] > result.before["eval/reward/mean"] + 0.3
    assert tiny.train(**settings, iterations=31).metrics[-1]["reward/mean"] > 0.4


@pytest.mark.parametrize("shift, weight", [(-0.05, math.exp(0.05)), (0.05, math.exp(-0.05))])
def test_each_tokens_loss_is_weighted_by_the_ratio_of_the_learners_probability_to_the_engines(llama, shift, weight):
    def gradients(shift):
        engine = changing_completions(lambda c: replace(c, log_probs=[value + shift for value in c.log_probs]))
        run = tiny.trainer(model=llama, engine=engine(llama), algorithm="grpo", evaluation={"every": 0})
        return tiny.gradients(run), next(iter(run))["policy/ratio_error"]

    (exact, _), (shifted, ratio_error) = gradients(0), gradients(shift)
    assert tiny.relative_error(shifted, {name: weight * gradient for name, gradient in exact.items()}) < 1e-4
    assert ratio_error == pytest.approx(abs(shift), abs=1e-4)


def test_the_sampling_correction_is_at_most_2():
    found = sampling_correction(torch.tensor([0.9, 0.1, 0.3]).log(), torch.tensor([0.1, 0.9, 0.2]).log())
    assert found.tolist() == pytest.approx([2, 1 / 9, 1.5])


@pytest.mark.parametrize("engine", [KeepsItsWeights, KeepsItsVersion])
def test_pitfall_21_an_engine_that_misses_an_update_stops_the_run_before_a_wrong_one(llama, engine):
    settings = {"model": llama, "learning_rate": 1e-2, "output": "run", "iterations": 3}
    with pytest.raises(rlhf.TrainingError, match="does not sample from the learner's policy"):
        tiny.train(**settings, engine=engine(llama))
    assert tiny.trainer(**settings).iteration == 1


def test_an_engine_that_fails_to_take_weights_loses_no_work(llama):
    class Failing(StockEngine):
        def update_weights(self, weights, version):
            super().update_weights(weights, version // (2 - version))

    settings = {"model": llama, "iterations": 3}
    with pytest.raises(ZeroDivisionError):
        tiny.train(**settings, engine=Failing(llama), output="run")
    resumed = tiny.train(**settings, engine=StockEngine(llama), output="run")
    assert tiny.outcome("run") == tiny.outcome(tiny.train(**settings, engine=StockEngine(llama)).output)
    assert resumed.stopped is None


def test_an_engine_that_fails_to_wake_loses_no_work_and_is_closed(llama):
    engine, closed = StockEngine(llama), []
    engine.awake = lambda: nullcontext(1 / (2 - engine.version))
    engine.close = lambda: closed.append(True)
    with pytest.raises(ZeroDivisionError):
        tiny.train(model=llama, engine=engine, output="run", iterations=3)
    assert closed == [True] and tiny.trainer(model=llama, output="run", iterations=3).iteration == 2
    with pytest.raises(rlhf.UsageError, match="An earlier run has closed this engine"):
        tiny.train(model=llama, engine=engine)


def test_an_engine_that_fails_to_close_loses_no_model(llama):
    engine = StockEngine(llama)
    engine.close = lambda: 1 / 0
    with pytest.raises(ZeroDivisionError):
        tiny.train(model=llama, engine=engine, output="run", checkpoint={"every": 0})
    assert Path("run/model/model.safetensors").exists()


def test_an_engine_that_reads_stop_strings_otherwise_changes_no_ending(llama):
    """One stops too often, and the other never."""
    for stops in (list("abcdefgh"), []):
        engine = changing_requests(lambda request, stops=stops: replace(request, stop_strings=stops))(llama)
        episodes, _ = dialogues.rolled_out(model=llama, engine=engine, stop=list("xyzXYZ"), batch_size=32)
        for episode in episodes:
            text = tiny.tokenizer().decode(episode.actions)
            assert not set(text[:-1]) & set("xyzXYZ") and (episode.ending == "stop_string") == (text[-1] in "xyzXYZ")
            assert episode.ending != "budget" and len(episode.stats.log_probs) == len(episode.actions)


@pytest.mark.parametrize("change", [{"log_probs": []}, {"id": 99}, {"tokens": [5], "log_probs": [math.nan]}])
def test_a_malformed_completion_is_refused(llama, change):
    with pytest.raises(rlhf.UsageError, match="A completion needs"):
        tiny.train(model=llama, engine=changing_completions(lambda completion: replace(completion, **change))(llama))


def test_the_engine_is_closed_once_when_the_training_is_finished(llama):
    engine, closed = StockEngine(llama), []
    engine.close = lambda: closed.append(run.iteration)
    run = tiny.trainer(model=llama, engine=engine)
    next(iter(run))
    run.run()
    run.run()
    assert closed == [2]


@pytest.mark.parametrize("engine, message", [("locl", "no spec"), (dict, "is no rlhf.Engine")])
def test_an_engine_setting_that_names_no_engine_is_refused(engine, message):
    with pytest.raises(rlhf.UsageError, match=message):
        tiny.trainer(engine=engine)
