"""On-policy distillation, from a local teacher and from a server. test_every_algorithm.py splits and kills it."""

import json
import threading
from pathlib import Path
from statistics import fmean

import pytest
import torch
import transformers as tf

import rlhf
from rlhf.algorithms.distillation import teacher_loss
from rlhf.batch import TaughtBatch
from rlhf.cli import main
from rlhf.inference.vllm import teacher as served
from tests import dialogues, launching, tiny, toy
from tests.inference.mock_vllm import MockVllm
from tests.inference.servers import Gateway, RealVllm
from tests.inference.test_vllm import NEEDS_VLLM, save_llama


def teacher(**options):
    return tiny.model("llama", seed=3, **options)


def settings(**overrides):
    return (
        {"algorithm": "distill", "reward": None}
        | ({} if "teacher" in overrides else {"teacher": teacher()})
        | overrides
    )


def exact_kl(log_p, log_q):
    return (log_p.exp() * (log_p - log_q)).sum(-1)


def test_the_expected_gradient_is_that_of_the_stated_divergence():
    """Every action is listed, so the expectation is exact. The teacher's two likeliest tokens are 0 and 1."""
    log_q = torch.tensor([2.0, 1.5, 0.3, -1.0, 0.0]).log_softmax(0)
    logits = torch.tensor([-3.0, 0.2, 1.0, 0.7, -0.4], requires_grad=True)
    log_p = logits.log_softmax(0)
    fields = dict.fromkeys(TaughtBatch.__dataclass_fields__) | {
        "tokens": torch.arange(5)[:, None],
        "positions": torch.zeros(5, 1, dtype=torch.long),
        "log_probs": log_p.detach()[:, None],
        "reference_log_probs": log_q[:, None],
        "top_tokens": torch.tensor([0, 1]).expand(5, 1, 2),
        "top_log_probs": log_q[:2].expand(5, 1, 2),
    }
    losses = teacher_loss(log_p[:, None], log_p[:2].expand(5, 1, 2), TaughtBatch(**fields))
    forward_on_top = (log_q.exp() * (log_q - log_p - 1) + log_p.exp())[:2].sum()
    stated = (exact_kl(log_p, log_q) + forward_on_top) / 2
    expected = log_p.detach().exp() @ losses[:, 0]
    assert expected.item() == pytest.approx(stated.item(), abs=1e-6)
    gradients = [torch.autograd.grad(value, logits, retain_graph=True)[0] for value in (expected, stated)]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("options", [{}, {"top_layers": 1, "temperature": 0.7, "entropy_coef": 1e-9}])
def test_the_gradient_and_the_kl_equal_those_from_stock_forward_passes(options):
    keep = dialogues.Keep()
    run = tiny.trainer(**settings(callbacks=keep, micro_batch_tokens=30, evaluation={"every": 0}, **options))
    actual = tiny.gradients(run)
    student, temperature = tiny.model(), options.get("temperature", 1)
    losses = []
    for episode in keep.episodes:
        before = [position - 1 for position in episode.action_positions]
        log_p = (student(input_ids=torch.tensor([episode.tokens])).logits[0, before] / temperature).log_softmax(-1)
        log_q = tiny.stock_distributions(teacher(), episode, temperature)
        assert episode.stats.kls == pytest.approx(exact_kl(log_p, log_q).tolist(), abs=1e-4)
        assert episode.score == pytest.approx(-fmean(episode.stats.kls))
        for p, q, action in zip(log_p, log_q, episode.actions, strict=True):
            top = q.topk(20).indices
            losses.append(((p.exp() - q.exp()) * (p - q))[top].sum() / 2)
            if action not in top:
                losses[-1] = losses[-1] + (p[action] - q[action]).detach() * p[action] / 2
    torch.stack(losses).mean().backward()
    expected = {f"actor.model.{name}": weight.grad for name, weight in student.named_parameters()}
    assert tiny.relative_error(actual, {name: expected[name] for name in actual}) < 1e-4


def toy_teacher():
    return tiny.model("gpt2", seed=5, vocab_size=3, initializer_range=0.3, tie_word_embeddings=False)


def test_the_student_ends_at_the_teacher_and_a_reward_pulls_it_away():
    network, tokenizer = toy.toy()
    goal = toy.probabilities(toy_teacher())
    before = toy.total_variation(toy.probabilities(network), goal)
    shape = {"prompts": ["a"], "eval_prompts": ["a"], "stop": [], "max_new_tokens": 3, "iterations": 50}
    shape |= {"batch_size": 32, "learning_rate": 3e-3}
    tiny.train(**settings(model=network, tokenizer=tokenizer, teacher=toy_teacher(), **shape))
    assert before > 0.2 and toy.total_variation(toy.probabilities(network), goal) < 0.03
    scores = torch.tensor([toy.score(ids) for ids in toy.COMPLETIONS])
    rewarded = toy.trained(algorithm="distill", teacher=toy_teacher(), iterations=30, batch_size=64, learning_rate=3e-3)
    assert goal @ scores + 0.1 < rewarded @ scores < scores.max() - 0.1


def test_a_base_model_takes_over_the_chat_format_and_learns_a_stop_token_that_it_never_samples():
    def with_bias(seed, bias):
        network = tiny.model("phi", seed=seed, initializer_range=0.02)
        network.lm_head.bias.data[tiny.END] = bias
        return network

    student = tiny.save("student", with_bias(0, -6))
    chat = tiny.save("teacher", with_bias(1, 7), tiny.tokenizer(tiny.TEMPLATE))
    result = tiny.train(**settings(model=student, teacher=chat, stop=[], iterations=30, learning_rate=0.03))
    assert (result.before["eval/text/truncated"], result.after["eval/text/truncated"]) == (1, 0)
    assert result.after["eval/kl/mean"] < result.before["eval/kl/mean"] / 2 and result.after["eval/reward/gain"] > 0
    assert tf.AutoTokenizer.from_pretrained(result.output / "model").chat_template == tiny.TEMPLATE
    assert tiny.END in tf.GenerationConfig.from_pretrained(result.output / "model").eos_token_id
    again = rlhf.evaluate(result.output, precision="fp32", progress=False)
    for side, metrics in ((again.before, result.before), (again.after, result.after)):
        assert side["eval/kl/mean"] == pytest.approx(metrics["eval/kl/mean"], rel=1e-4)


@pytest.mark.parametrize("padding", [(8, 0), (0, 8)])
def test_the_same_tokens_may_be_padded_to_other_sizes(padding):
    student, chat = (
        tiny.save(f"model-{seed}", tiny.model("llama", seed=seed, vocab_size=tiny.VOCABULARY + extra))
        for seed, extra in enumerate(padding)
    )
    metrics = tiny.train(**settings(model=student, teacher=chat, evaluation={"every": 0})).metrics[-1]
    assert metrics["kl/mean"] > 0 and metrics["update/steps"] == 1


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: {"teacher": tiny.save("t", teacher(), tiny.tokenizer(reverse=True))}, "another vocabulary"),
        (lambda: {"teacher": teacher(vocab_size=300)}, "another vocabulary"),
        (lambda: {"teacher": teacher(max_position_embeddings=16)}, "16 tokens that the teacher can read"),
        (lambda: {"teacher": "no/such-folder/here"}, "The teacher cannot be used"),
        (lambda: dict.fromkeys(("model", "teacher"), teacher()), "the very model"),
        (
            lambda: {
                "teacher": tiny.save("t", teacher(), tiny.tokenizer("x" + tiny.TEMPLATE)),
                "tokenizer": tiny.tokenizer(tiny.TEMPLATE),
            },
            "another chat template",
        ),
        (lambda: {"teacher": None}, "needs a teacher"),
        (lambda: {"algorithm": "grpo"}, "Only the algorithm 'distill'"),
        (lambda: {"reward": tiny.varied, "kl.coef": 0}, "the teacher's weight"),
        (lambda: {"kl.placement": "reward"}, "always a term of the loss"),
        (lambda: {"teacher": "http://127.0.0.1:1", "temperature": 0.7}, "temperature of 1"),
        (lambda: {"teacher": "http://127.0.0.1:1/v1", "engine": "http://127.0.0.1:1"}, "also the engine"),
        (lambda: {"teacher": f"http://127.0.0.1:{launching.free_port()}"}, "cannot be reached"),
    ],
)
def test_a_teacher_that_does_not_suit_is_refused_before_anything_is_written(make, message):
    with pytest.raises(rlhf.UsageError, match=message):
        tiny.trainer(**settings(**make(), output="run"))
    assert not Path("run").exists()


def test_a_resume_finds_a_moved_teacher_and_refuses_another(model_folder):
    common = {"model": model_folder, "output": "run"}
    tiny.train(**settings(teacher=tiny.save("first", teacher()), iterations=1, **common))
    with pytest.raises(rlhf.UsageError, match="other weights for the teacher or"):
        tiny.train(**settings(teacher=tiny.save("other", tiny.model("llama", seed=4)), **common))
    assert tiny.train(**settings(teacher=Path("first").rename("moved"), **common)).metrics[-1]["iteration"] == 2


def test_check_counts_the_teachers_memory_and_times_its_update(model_folder, capsys):
    tiny.write_prompts("prompts.jsonl")
    flags = f"--model {model_folder} --algorithm distill --teacher {tiny.save('t', teacher())} --prompts prompts.jsonl"
    main(["check", *flags.split(), "--max_new_tokens", "4", "--json"])
    report = json.loads(capsys.readouterr().out)
    assert report["memory"]["held"]["reference"] == 4 * teacher().num_parameters()
    assert report["seconds"]["iteration"] > 0 and all(sample["reward"] < 0 for sample in report["samples"])


@pytest.mark.parametrize("options", [{"max_staleness": 1}, tiny.wide({"evaluation": {"workers": 1}})])
def test_other_layouts_measure_the_same_kl_from_the_teacher(options):
    plain, other = (tiny.train(**settings(**each)).before["eval/kl/mean"] for each in ({}, options))
    assert other == pytest.approx(plain, rel=1e-4)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_llama(tmp_path_factory.mktemp("teacher"), initializer_range=0.3)


@pytest.fixture(scope="module", params=[MockVllm, pytest.param(RealVllm, marks=[pytest.mark.wide, NEEDS_VLLM])])
def server(request, llama):
    started = request.param(["serve", llama, "--port", str(launching.free_port())], {})
    yield started
    started.kill()


def test_a_served_teacher_trains_as_the_local_one_does(server, llama):
    runs = [tiny.trainer(**settings(teacher=each, prompt_format="text", batch_size=32)) for each in (server.url, llama)]
    assert tiny.relative_error(*map(tiny.gradients, runs)) < 1e-4
    estimated, exact = (run.run().metrics[1]["kl/mean"] for run in runs)
    assert estimated == pytest.approx(exact, rel=0.15)


def test_a_served_teacher_must_share_the_vocabulary_and_the_format(server):
    with pytest.raises(rlhf.UsageError, match="another vocabulary"):
        tiny.trainer(**settings(teacher=server.url, tokenizer=tiny.tokenizer(tiny.TEMPLATE, reverse=True)))
    with pytest.raises(rlhf.UsageError, match="set chat_template"):
        tiny.trainer(**settings(teacher=server.url))


def test_a_short_outage_is_waited_out_and_a_long_one_leaves_a_run_to_resume(server, model_folder, monkeypatch):
    monkeypatch.setattr(served, "SECONDS_BETWEEN_TRIES", 0.01)
    is_down = threading.Event()
    faults = [503]

    def fail(route, query, body):
        if route == "/v1/completions" and (faults or is_down.is_set()):
            return faults.pop() if faults else 503, {}

    gateway = Gateway(server, fail)
    common = settings(model=model_folder, teacher=gateway.url, prompt_format="text", vllm={"timeout": 2})
    run = tiny.trainer(**common, output="broken")
    next(iter(run))
    is_down.set()
    with pytest.raises(rlhf.TrainingError, match=r"teacher's server.*503"):
        run.run()
    is_down.clear()
    resumed = tiny.trainer(**common, output="broken")
    assert resumed.iteration == 1
    models = [tiny.logits(each.run().model) for each in (resumed, tiny.trainer(**common))]
    torch.testing.assert_close(*models, atol=1e-3, rtol=0)
    gateway.kill()
