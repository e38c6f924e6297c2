"""A toy whose every completion can be listed, so that the optimum is known: π* ∝ π_ref · exp(r / β)."""

from itertools import product

import pytest
import torch
import transformers as tf
from tokenizers import Tokenizer, models, pre_tokenizers

from tests import tiny

STOP, A, B = range(3)
BETA = 0.5
COMPLETIONS = [(*body, STOP) for length in range(3) for body in product((A, B), repeat=length)]
COMPLETIONS += list(product((A, B), repeat=3))


def score(ids):
    """It depends on order and on stopping, so no token-by-token rule can reach the optimum."""
    return 0.4 * ids.count(A) + 0.7 * (tuple(ids[:2]) == (B, A)) + 0.5 * (ids[-1] == STOP) - 0.6 * (ids[0] == STOP)


def toy():
    backend = Tokenizer(models.WordLevel({".": STOP, "a": A, "b": B}, "a"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    network = tiny.model("gpt2", vocab_size=3, initializer_range=0.1, tie_word_embeddings=False)
    return network, tf.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=".")


@torch.no_grad()
def probabilities(network):
    values = []
    for ids in COMPLETIONS:
        table = network(torch.tensor([[A, *ids]])).logits[0, :-1].log_softmax(-1)
        values.append(table[range(len(ids)), ids].sum().exp())
    assert sum(values) == pytest.approx(1, abs=1e-5)
    return torch.stack(values)


def trained(scale=1, **settings):
    network, tokenizer = toy()
    tiny.train(
        model=network,
        tokenizer=tokenizer,
        prompts=["a"],
        eval_prompts=["a"],
        reward=lambda completion_ids: [scale * score(ids) for ids in completion_ids],
        stop=[],
        max_new_tokens=3,
        **{"iterations": 80, "batch_size": 256, "kl": {"coef": scale * BETA}} | settings,
    )
    return probabilities(network)


def total_variation(p, q):
    return float((p - q).abs().sum() / 2)


def optimum():
    return (probabilities(toy()[0]).log() + torch.tensor([score(ids) for ids in COMPLETIONS]) / BETA).softmax(0)
