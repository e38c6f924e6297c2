"""`evaluation.top_k` and `evaluation.top_p`."""

import pytest
import torch
import transformers as tf

import rlhf
from rlhf.inference.draw import within
from rlhf.inference.engine import Cut
from tests import tiny


def kept_by_transformers(logits, top_k, top_p):
    for warper in [tf.TopKLogitsWarper(top_k or 10**6), tf.TopPLogitsWarper(top_p)]:
        logits = warper(None, logits)
    return logits.isfinite()


@pytest.mark.parametrize("cut", [Cut(5, 1.0), Cut(0, 0.6), Cut(8, 0.5), Cut(1000, 0.999), Cut(0, 1e-6)])
def test_the_tokens_that_are_kept_are_those_of_transformers(cut):
    logits = 2 * torch.randn(50, 40, generator=torch.Generator().manual_seed(0))
    assert torch.equal(within(cut, logits.softmax(-1)) > 0, kept_by_transformers(logits, *cut))


@pytest.mark.parametrize("architecture", ["llama", tiny.wide("lfm2")])
def test_an_evaluation_samples_within_the_cut_and_the_training_does_not(architecture):
    inside = {True: [], False: []}
    network = tiny.model(architecture)

    class Check(rlhf.Callback):
        def on_episode_end(self, run, episode):
            kept = kept_by_transformers(tiny.stock_distributions(network, episode), 20, 0.5)
            inside[run.evaluating] += kept[range(len(kept)), episode.actions].tolist()

    tiny.train(model=network, iterations=1, callbacks=Check(), evaluation={"top_k": 20, "top_p": 0.5, "samples": 3})
    assert all(inside[True]) and len(inside[True]) > 30 and not all(inside[False])
