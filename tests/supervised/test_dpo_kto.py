"""DPO and KTO, against TRL, the equations and a closed-form optimum."""

import json
import math
from itertools import combinations
from pathlib import Path

import datasets
import pytest
import torch
import transformers as tf

import rlhf
from rlhf.cli import main
from rlhf.config.supervised import KtoConfig
from rlhf.models.network import Backbone
from rlhf.supervised import ranking
from rlhf.supervised.kto import _partners
from rlhf.supervised.trainer import SupervisedTrainer
from tests import labelled, tiny, toy

PAIRS = labelled.pairs(6)
THUMBS = [row | {"label": number % 3 > 0} for number, row in enumerate(labelled.thumbs(6))]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("llama"), tiny.model("llama"), tiny.tokenizer(pad_token="<pad>"))


@torch.no_grad()
def perturb(network, seed=1):
    noise = torch.Generator().manual_seed(seed)
    for _, weight in sorted(network.named_parameters()):
        weight += 0.02 * torch.randn(weight.shape, generator=noise)
    return network


def first_step(command, model, rows, seed=1, **settings):
    """The run, and its first step's line and gradients, on all the rows, for a policy that has left the reference."""
    settings = {"batch_size": 99, "micro_batch_tokens": 50, "evaluation": {"every": 0}} | settings
    run = labelled.loop(command, model, preferences=rows, **settings)
    run.task.begin(run.examples, run.held_out)
    perturb(run.task.model, seed)
    gradients = {name.removeprefix("actor.model."): value for name, value in tiny.gradients(run).items()}
    return run, tiny.read_lines(Path(run.config.output, "metrics.jsonl"))[0], gradients


def trl_step(kind, model, rows, seed=1, edit=lambda examples: examples, **settings):
    trl = pytest.importorskip("trl")
    common = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}
    trainer = getattr(trl, f"{kind}Trainer")(
        tf.AutoModelForCausalLM.from_pretrained(model),
        tf.AutoModelForCausalLM.from_pretrained(model),
        args=getattr(trl, f"{kind}Config")("trl", per_device_train_batch_size=len(rows), **common | settings),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=tf.AutoTokenizer.from_pretrained(model),
    )
    loss = trainer.compute_loss(perturb(trainer.model, seed), trainer.data_collator(edit(list(trainer.train_dataset))))
    loss.backward()
    return float(loss), {name: weight.grad for name, weight in trainer.model.named_parameters()}


@pytest.mark.parametrize(
    "ours, theirs",
    [
        ({}, {}),
        ({"loss_type": "ipo", "beta": 0.3},) * 2,
        ({"loss_type": "sigmoid_norm", "beta": 2.0},) * 2,
        ({"loss_type": "robust", "label_smoothing": 0.2},) * 2,
        ({"sft_weight": 0.4}, {"loss_type": ["sigmoid", "sft"], "loss_weights": [1.0, 0.4]}),
    ],
    ids=str,
)
def test_dpos_loss_and_gradient_are_trls(llama, ours, theirs):
    _, line, gradients = first_step("dpo", llama, PAIRS, **ours)
    loss, expected = trl_step("DPO", llama, PAIRS, **theirs)
    assert line["loss"] == pytest.approx(loss, abs=1e-5) and tiny.relative_error(gradients, expected) < 1e-5


@pytest.mark.parametrize("seed, has_baseline", [(1, False), (4, True)])
def test_ktos_loss_and_gradient_are_trls_on_the_same_mismatches_however_the_batch_is_split(llama, seed, has_baseline):
    run, line, gradients = first_step("kto", llama, THUMBS, seed)
    _, unsplit, _ = first_step("kto", llama, THUMBS, seed, micro_batch_tokens=999)
    texts = [(thumb.answer.texts[0], thumb.mismatch.texts[0]) for thumb in run.examples]
    mismatches = {tuple(own.tokens): list(other.tokens[other.is_action.index(1) :]) for own, other in texts}

    def with_our_mismatches(examples):
        return [e | {"KL_completion_ids": mismatches[*e["prompt_ids"], *e["completion_ids"]]} for e in examples]

    # Four thumbs are up and two down, so with these weights each kind has half of the total of 6.
    weights = {"desirable_weight": 0.75, "undesirable_weight": 1.5}
    loss, expected = trl_step("KTO", llama, THUMBS, seed, with_our_mismatches, **weights)
    assert line["loss"] == pytest.approx(loss, abs=1e-5) and tiny.relative_error(gradients, expected) < 1e-5
    assert (line["kl_baseline"] > 0.01) == has_baseline
    assert unsplit["kl_baseline"] == pytest.approx(line["kl_baseline"], abs=1e-5)


@torch.no_grad()
def answer_log_prob(network, context, answer):
    context_ids, answer_ids = (tiny.tokenizer().encode(text) for text in (context, answer))
    table = network(torch.tensor([context_ids + answer_ids])).logits[0, len(context_ids) - 1 : -1].log_softmax(-1)
    return float(table[range(len(answer_ids)), answer_ids].sum())


def test_only_the_rated_answer_counts_with_smoothing_margins_ties_and_an_empty_answer(tmp_path):
    model = tiny.save(tmp_path / "chat", tiny.model("llama"), tiny.tokenizer(tiny.TEMPLATE))
    history = [{"role": role, "content": text} for role, text in [("user", "a"), ("assistant", "b"), ("user", "c")]]
    rows = [
        {"prompt": history, "chosen": "yes", "rejected": "", "margin": 0.3},
        {"prompt": history, "chosen": "so", "rejected": "or so", "tie": True},
    ]
    _, line, _ = first_step("dpo", model, rows, label_smoothing=0.1, beta=0.5)
    networks = perturb(tiny.model("llama")), tiny.model("llama")

    def reward(answer):
        now, then = (
            answer_log_prob(network, "<bos>user:a<end>assistant:b<end>user:c<end>assistant:", f"{answer}<end>")
            for network in networks
        )
        return 0.5 * (now - then)

    def cross_entropy(logit, target):
        return target * math.log1p(math.exp(-logit)) + (1 - target) * math.log1p(math.exp(logit))

    losses = cross_entropy(reward("yes") - reward("") - 0.3, 0.9), cross_entropy(reward("so") - reward("or so"), 0.5)
    assert line["loss"] == pytest.approx(sum(losses) / 2, abs=1e-5)


@pytest.mark.wide
def test_dpo_reaches_the_closed_form_optimum():
    """Every pair of answers is labelled both ways, as often as Bradley–Terry says. max_length cuts the fourth token."""
    network, tokenizer = toy.toy()
    rows = []
    for first, second in combinations(toy.COMPLETIONS, 2):
        wins = round(20 / (1 + math.exp(toy.score(second) - toy.score(first))))
        texts = [" " + tokenizer.decode(ids) for ids in (first, second)]
        for (chosen, rejected), count in ((texts, wins), (texts[::-1], 20 - wins)):
            rows += [{"prompt": "a", "chosen": chosen, "rejected": rejected}] * count
    settings = {"beta": toy.BETA, "max_length": 4, "batch_size": 525, "epochs": 20, "learning_rate": 3e-3}
    settings |= {"micro_batch_tokens": 8192, "evaluation": {"every": 0}}
    labelled.train("dpo", network, tokenizer=tokenizer, preferences=rows, eval_preferences=rows[:1], **settings)
    distance = toy.total_variation(toy.probabilities(network), toy.optimum())
    print(f"total variation {distance:.4f}")
    assert distance < 0.03


def test_a_pairs_prompt_is_read_once_and_the_reference_once_for_all_epochs(llama, monkeypatch):
    tokens = {True: 0, False: 0}
    forward = Backbone._forward

    def counting(self, **inputs):
        tokens[torch.is_grad_enabled()] += inputs["input_ids"].numel()
        return forward(self, **inputs)

    row = {"prompt": "p" * 30, "chosen": "abc", "rejected": "12"}
    run = labelled.loop("dpo", llama, preferences=[row], eval_preferences=[row], epochs=3, evaluation={"every": 0})
    monkeypatch.setattr(Backbone, "_forward", counting)
    run.run()
    assert tokens == {True: 3 * 35, False: 2 * 35}


@pytest.mark.parametrize("command, start", [("dpo", math.log(2)), ("kto", 0.5)])
def test_it_learns_resumes_exactly_and_leaves_a_model_that_every_command_takes(llama, command, start, capsys):
    data = {"preferences": labelled.pairs(40), "eval_preferences": labelled.pairs(20, 1), "batch_size": 8}
    settings = data | {"lora": {"rank": 4}, "checkpoint": {"every": 2}, "epochs": 2}
    result = labelled.train(command, llama, output="whole", **settings)
    assert (result.before["eval/loss"], result.before["eval/accuracy"]) == (pytest.approx(start), 0.5)
    assert result.after["eval/accuracy"] > 0.8 and result.after["eval/log_ratio_chosen"] > 0

    steps = iter(labelled.loop(command, llama, output="run", **settings))
    for _ in range(3):
        next(steps)
    steps.close()
    main([command, "run/config.yaml"])
    assert tiny.outcome("run") == tiny.outcome("whole")
    assert command.upper() in Path("run/model/README.md").read_text()
    main(["export", "run", "--merge", "--output", "merged"])
    capsys.readouterr()
    main(["generate", "run", "--prompt", "pq", "--max_new_tokens", "4", "--json"])
    assert json.loads(capsys.readouterr().out)["samples"][0].keys() >= {"before", "after"}
    with pytest.raises(rlhf.UsageError, match=f"holds a run of `rlhf {command}`"):
        labelled.train("train-reward", llama, output="run")


@pytest.mark.parametrize(
    "given, expected", [({"desirable_weight": 2}, (2, 4)), ({"undesirable_weight": 3}, (1.5, 3)), ({}, (0.75, 1.5))]
)
def test_a_weight_that_is_not_given_balances_the_thumbs(llama, given, expected):
    assert labelled.loop("kto", llama, preferences=THUMBS, **given).task.weights == expected


@pytest.mark.parametrize("given, expected", [({}, (1.5, 0.75)), ({"undesirable_weight": 3}, (6, 3))])
def test_a_branch_keeps_a_given_weight_and_balances_its_own_thumbs(llama, given, expected):
    labelled.train("kto", llama, preferences=THUMBS, output="parent", **given)
    flipped = [row | {"label": not row["label"]} for row in THUMBS]
    assert SupervisedTrainer(KtoConfig(branch_from="parent", preferences=flipped)).task.weights == expected


@pytest.mark.parametrize("found_downs, accuracy, warns", [(0, 0.4, True), (20, 0.9, False)])
def test_kto_is_judged_by_its_balanced_accuracy(found_downs, accuracy, warns):
    """It is right on 144 of 180 ups, which is fewer than a fixed guess gets."""
    thumbs = [(1, 1)] * 144 + [(-1, 1)] * 36 + [(-1, 0)] * found_downs + [(1, 0)] * (20 - found_downs)
    predictions = [ranking.Prediction(row, logit, is_up, 0, None) for row, (logit, is_up) in enumerate(thumbs)]
    metrics = ranking.ranking_metrics(predictions, [0]) | ranking.balanced_accuracy(predictions)
    assert metrics["balanced_accuracy"] == pytest.approx(accuracy)
    assert bool(ranking.chance_warning(metrics, "")) == warns


def test_a_mismatched_answer_is_another_prompts_and_each_is_used_once():
    clusters = [7, 7, 7, 3, 3, 9, 7, 1, 3]
    for seed in range(5):
        partners = _partners(clusters, seed)
        assert sorted(partners) == list(range(9)) and all(
            clusters[p] != c for p, c in zip(partners, clusters, strict=True)
        )


@pytest.mark.parametrize(
    "command, rows, settings, message",
    [
        ("dpo", PAIRS + THUMBS, {}, r"preferences\[6\].*Use `rlhf kto`"),
        ("dpo", [row | {"tie": True} for row in PAIRS], {}, "Every pair to train on is a tie"),
        ("dpo", PAIRS, {"max_length": 2}, "No row of preferences is left"),
        ("kto", [row | {"label": False} for row in THUMBS], {}, "Every thumb to train on is down"),
    ],
)
def test_data_that_teaches_nothing_is_refused(llama, command, rows, settings, message):
    with pytest.raises(rlhf.UsageError, match=message):
        labelled.train(command, llama, preferences=rows, **settings)


@pytest.mark.parametrize("command", ["train", "sft", "dpo", "kto", "train-reward"])
def test_weight_decay_shrinks_only_the_matrices_by_the_learning_rate_times_itself(llama, command):
    def one_step(weight_decay):
        settings = {"weight_decay": weight_decay, "learning_rate": 1e-2}
        if command == "train":
            run = tiny.trainer(model=llama, reward=tiny.varied, **settings)
        else:
            run = labelled.loop(command, llama, warmup_ratio=0, **settings)
        weights = getattr(run, "learner", run).optimizer.weights
        before = {name: weight.detach().clone() for name, weight in weights.items()}
        next(iter(run))
        return before, weights

    (before, plain), (_, decayed) = one_step(0), one_step(0.5)
    for name, weight in before.items():
        decays = weight.ndim > 1 and "value_head" not in name
        torch.testing.assert_close(plain[name] - decayed[name], decays * 1e-2 * 0.5 * weight, rtol=0, atol=1e-6)
