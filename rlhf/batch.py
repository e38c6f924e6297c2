"""A batch holds episodes as padded tensors, and its rows are split into micro-batches and between ranks.

B is episodes, T tokens and A actions.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rlhf.episode import Episode


def padded(rows: Iterable[Sequence[Any]], dtype: torch.dtype = torch.float32) -> Tensor:
    """[B, longest row], with zeros on the right."""
    return pad_sequence([torch.tensor(row, dtype=dtype) for row in rows], batch_first=True)


@dataclass(frozen=True)
class Batch:
    """Episodes as tensors, padded on the right, where a causal model cannot see it.

    What the padding holds means nothing, so select by `mask`.
    """

    tokens: Tensor  # [B, T] long
    lengths: Tensor  # [B] long: tokens in each episode
    groups: Tensor  # [B] long
    truncated: Tensor  # [B] bool: whether the episode was cut off
    mask: Tensor  # [B, A] bool: True for an action, False for padding
    positions: Tensor  # [B, A] long: where each action stands in `tokens`
    sampled_log_probs: Tensor  # [B, A] log μ, of the engine that sampled
    log_probs: Tensor  # [B, A] log π_old, of the learner at the start of the update
    reference_log_probs: Tensor  # [B, A] NaN if no reference has run
    rewards: Tensor  # [B, A]
    values: Tensor  # [B, A] of the state in which each action was taken. NaN if no critic has run
    # Zero until the algorithm fills them in.
    advantages: Tensor  # [B, A]
    returns: Tensor  # [B, A] the critic's targets

    @classmethod
    def of(cls, episodes: Sequence[Episode], rewards: Sequence[list[float]] = ()) -> Self:
        """`rewards` has, for each episode, one for each action. By default they are zero."""
        positions = padded((episode.action_positions for episode in episodes), torch.long)
        zeros = torch.zeros(positions.shape)

        def per_action(rows: Sequence[Sequence[float]], missing: float = 0) -> Tensor:
            return padded(rows) if any(rows) else zeros + missing

        return cls(
            tokens=padded((episode.tokens for episode in episodes), torch.long),
            lengths=torch.tensor([len(episode.tokens) for episode in episodes]),
            groups=torch.tensor([episode.group for episode in episodes]),
            truncated=torch.tensor([episode.truncated for episode in episodes]),
            mask=torch.arange(positions.shape[1]) < torch.tensor([[sum(e.is_action)] for e in episodes]),
            positions=positions,
            sampled_log_probs=per_action([episode.stats.sampled_log_probs for episode in episodes]),
            log_probs=per_action([episode.stats.log_probs for episode in episodes]),
            reference_log_probs=per_action([episode.stats.reference_log_probs for episode in episodes], torch.nan),
            rewards=per_action(rewards),
            values=zeros + torch.nan,
            advantages=zeros,
            returns=zeros,
        )

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def actions(self) -> Tensor:
        """[N]: the token id of each action, in reading order."""
        return self.tokens.gather(1, self.positions)[self.mask]

    @property
    def episode_rewards(self) -> Tensor:
        """[B]: the sum of each episode's `rewards`."""
        return torch.where(self.mask, self.rewards, 0).sum(1)

    def input_tokens(self) -> list[list[int]]:
        """For each row, what a model must read to give its actions: all before the last one."""
        ends = torch.where(self.mask, self.positions, 0).amax(1).tolist()
        return [tokens[:end] for tokens, end in zip(self.tokens.tolist(), ends, strict=True)]

    def unpadded_tokens(self) -> list[list[int]]:
        """For each row, all of its tokens."""
        return [tokens[:length] for tokens, length in zip(self.tokens.tolist(), self.lengths.tolist(), strict=True)]

    def copy(self) -> Self:
        return type(self)(**{name: tensor.clone() for name, tensor in vars(self).items()})

    def select(self, rows: Sequence[int], device: torch.device) -> Self:
        """Those rows on that device, without the padding that only other rows needed."""
        selected = {name: tensor[list(rows)] for name, tensor in vars(self).items()}
        token_width = int(selected["lengths"].max())
        action_width = int(selected["mask"].sum(1).max())
        for name, tensor in selected.items():
            if tensor.ndim > 1:
                tensor = tensor[:, : token_width if name == "tokens" else action_width]
            selected[name] = tensor.to(device)
        return type(self)(**selected)

    def scatter(self, flat: Tensor) -> Tensor:
        """[N, ...] for the actions in reading order → [B, A, ...], zero at padding."""
        inner = flat.shape[1:]
        return flat.new_zeros(self.mask.shape + inner).masked_scatter(self.mask[(..., *[None] * len(inner))], flat)


@dataclass(frozen=True)
class TaughtBatch(Batch):
    """With a teacher, which is then the reference. K is the number of its likeliest tokens at each action."""

    top_tokens: Tensor  # [B, A, K] long
    top_log_probs: Tensor  # [B, A, K] the teacher's


def training_batch(episodes: Sequence[Episode], rewards: Sequence[list[float]] = ()) -> Batch:
    """A `TaughtBatch` if a teacher has scored the episodes."""
    batch = Batch.of(episodes, rewards)
    if not episodes[0].stats.top_tokens:
        return batch
    top_tokens = padded((episode.stats.top_tokens for episode in episodes), torch.long)
    top_log_probs = padded(episode.stats.top_log_probs for episode in episodes)
    return TaughtBatch(**vars(batch), top_tokens=top_tokens, top_log_probs=top_log_probs)
