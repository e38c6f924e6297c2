"""Pitfall 6. Each expected score is the stock model's, on one unpadded row of ids written out here."""

import pytest
import torch

import rlhf
from rlhf.episode import Prompt
from tests import tiny
from tests.test_rewards import scored

COMPLETIONS = ["", " good", " rather longer"]


def scorer(architecture, tokenizer_options=None, **options):
    """Its tokenizer gives every byte another id than the policy's does."""
    network, tokenizer = (
        tiny.classifier(architecture, **options),
        tiny.tokenizer(reverse=True, **tokenizer_options or {}),
    )

    @torch.no_grad()
    def logits(text):
        return network(torch.tensor([tokenizer.encode(text, add_special_tokens=False)])).logits[0]

    return tiny.save("scorer", network, tokenizer), logits


def scores(spec, prompt="A film"):
    return pytest.approx(scored(spec, COMPLETIONS, Prompt(prompt))[1], abs=1e-5)


@pytest.mark.parametrize("pad", [tiny.PAD, tiny.EOS, None])
def test_pitfall_6_a_decoder_reads_its_own_tokens_to_the_eos(pad):
    folder, logits = scorer("llama", {"wrap": "<bos> $A"}, pad_token_id=pad)
    assert [logits(f"<bos>A film{text}<eos>").item() for text in COMPLETIONS] == scores(folder)


def test_pitfall_6_a_chat_reward_model_gets_its_own_template():
    folder, logits = scorer("llama", {"template": tiny.TEMPLATE, "wrap": "<bos> $A"})
    assert [logits(f"<bos>user:A film<end>assistant:{text}<end>").item() for text in COMPLETIONS] == scores(folder)
    only_completion = {"spec": folder, "kwargs": {"layout": "completion"}}
    assert [logits(f"<bos>{text}<eos>").item() for text in COMPLETIONS] == scores(only_completion)


@pytest.mark.parametrize("architecture, window", [("llama", 20), ("bert", 20), ("roberta", 16)])
def test_pitfall_6_truncation_keeps_the_completion(architecture, window):
    wrap = "<bos> $A" if architecture == "llama" else "<bos> $A <eos>"
    folder, logits = scorer(architecture, {"wrap": wrap}, max_position_embeddings=20)
    prompt = "a prompt much longer than the window"
    expected = [logits(f"<bos>{(prompt + text)[2 - window :]}<eos>").item() for text in COMPLETIONS]
    assert expected == scores({"spec": folder, "kwargs": {"layout": "text"}}, prompt)


def test_pitfall_6_an_encoder_with_one_score_reads_a_pair():
    folder, logits = scorer("bert", {"wrap": "<bos> $A <eos>"}, max_position_embeddings=20)
    expected = [logits(f"<bos>{'A long film'[len(text) - 17 :]}<eos>{text}<eos>").item() for text in COMPLETIONS]
    assert expected == scores(folder, "A long film")


@pytest.mark.parametrize("problem", [None, "multi_label_classification"])
def test_pitfall_6_labels_are_chosen_by_name(problem):
    labels = {0: "GOOD", 1: "BAD", 2: "ODD"}
    folder, logits = scorer("bert", {"wrap": "<bos> $A <eos>"}, num_labels=3, id2label=labels, problem_type=problem)
    rows = torch.stack([logits(f"<bos>A film{text}<eos>") for text in COMPLETIONS])
    assert (rows.sigmoid() if problem else rows.softmax(-1))[:, 0].tolist() == scores(f"{folder}#GOOD")
    with pytest.raises(rlhf.UsageError, match="Did you mean 'GOOD'"):
        scores(f"{folder}#good")
    with pytest.raises(rlhf.UsageError, match="several labels"):
        scores(folder)


def test_pitfall_6_a_checkpoint_without_a_trained_head_is_refused(model_folder):
    with pytest.raises(rlhf.UsageError, match=r"no trained weights for score\.weight"):
        scores(f"{model_folder}#LABEL_1")


@pytest.mark.parametrize("architecture", ["llama", "bert", "roberta"])
def test_scores_keep_their_digits_in_half_precision(architecture):
    folder, _ = scorer(architecture, {"wrap": "<bos> $A <eos>"})
    half, full = (scored(folder, COMPLETIONS, precision=precision)[1] for precision in ("bf16", "fp32"))
    assert half == pytest.approx(full, abs=0.1) and half != torch.tensor(half).bfloat16().tolist()
