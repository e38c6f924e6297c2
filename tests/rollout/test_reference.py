"""The reference seam, with a reference that gives only the log-probs of the tokens."""

from dataclasses import replace

import pytest
import torch

from rlhf.models.reference import Reference, ReferenceChunk
from tests import tiny


class TokensOnly(Reference):
    def __init__(self, model):
        self.model = model

    def score(self, batch, temperature, chunk_size):
        table = (self.model(input_ids=batch.tokens).logits[:, :-1] / temperature).log_softmax(-1)
        by_position = table.gather(2, batch.tokens[:, 1:, None])[..., 0]
        log_probs = by_position.gather(1, (batch.positions - 1).clamp(min=0))[batch.mask]
        return map(ReferenceChunk, log_probs.split(chunk_size))


def test_without_distributions_the_kl_is_the_k3_estimate():
    run, other = tiny.trainer(micro_batch_tokens=40), tiny.model(seed=1)
    run.rollouts.spec = replace(run.rollouts.spec, reference=TokensOnly(other))
    for episode in tiny.roll_out(run, temperature=0.8):
        of_policy, of_other = (torch.tensor(tiny.stock_log_probs(model, episode, 0.8)) for model in (run.model, other))
        assert episode.stats.reference_log_probs == pytest.approx(of_other.tolist(), abs=1e-4)
        ratio = (of_other - of_policy).exp()
        assert episode.stats.kls == pytest.approx((ratio - 1 - ratio.log()).tolist(), rel=1e-3, abs=1e-4)
