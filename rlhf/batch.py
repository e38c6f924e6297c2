"""Episodes as padded tensors. B is episodes, T tokens, A actions."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from itertools import accumulate, pairwise
from typing import Self

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rlhf.episode import Episode

IMBALANCE = 0.1  # how far a process's work may be off the mean, to keep a group whole


def padded(rows: Iterable[Sequence[float]], dtype: torch.dtype = torch.float32) -> Tensor:
    """[B, longest row], with zeros on the right."""
    return pad_sequence([torch.tensor(row, dtype=dtype) for row in rows], batch_first=True)


@dataclass(frozen=True)
class Batch:
    """Padding is on the right, where a causal model cannot see it. What it holds means nothing: select by `mask`."""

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
        chosen = {field.name: getattr(self, field.name)[list(rows)] for field in fields(self)}
        tokens, actions = int(chosen["lengths"].max()), int(chosen["mask"].sum(1).max())
        for name, tensor in chosen.items():
            trimmed = tensor if tensor.ndim == 1 else tensor[:, : tokens if name == "tokens" else actions]
            chosen[name] = trimmed.to(device)
        return type(self)(**chosen)

    def scatter(self, flat: Tensor) -> Tensor:
        """[N], one number for each action in reading order → [B, A], zero at padding."""
        return flat.new_zeros(self.mask.shape).masked_scatter(self.mask, flat)


def micro_batches(
    lengths: Sequence[int], budget: int, rows: Iterable[int] | None = None, heights: Sequence[int] = ()
) -> list[list[int]]:
    """Rows of like length together, at most `budget` tokens with their padding. A longer row goes alone.

    `heights` says how many texts each row stands for, if not one.
    """
    batches: list[list[int]] = []
    filled = 0
    for row in sorted(range(len(lengths)) if rows is None else rows, key=lambda row: -lengths[row]):
        # Past a third of padding, a new batch is cheaper than a wide one.
        width = lengths[batches[-1][0]] if batches else 0
        height = heights[row] if heights else 1
        if not (batches and width * (filled + height) <= budget and 3 * lengths[row] >= 2 * width):
            batches.append([])
            filled = 0
        batches[-1].append(row)
        filled += height
    return batches


def packed_batches(
    tokens: Sequence[list[int]], groups: Sequence[int], budget: int, rows: Iterable[int]
) -> list[list[int]]:
    """For a model that skips padding, and reads a shared beginning once. So a group stays together.

    Attention does see the padding, and may have twice the budget.
    """
    rows, longest = list(rows), dict[int, int]()
    for row in rows:
        longest[groups[row]] = max(longest.get(groups[row], 0), len(tokens[row]))
    batches: list[list[int]] = []
    filled = width = 0
    for row in sorted(rows, key=lambda row: (-longest[groups[row]], groups[row])):
        batch, length = batches[-1] if batches else [], len(tokens[row])
        new = length - common_length(tokens[batch[-1]], tokens[row]) if batch else length
        if batch and filled + new <= budget and max(width, length) * (len(batch) + 1) <= 2 * budget:
            batch.append(row)
            filled, width = filled + new, max(width, length)
        else:
            batches.append([row])
            filled = width = length
    return batches


def split_at_length(lengths: Sequence[int], rows: Iterable[int], switch: int | None) -> list[list[int]]:
    """The rows of at most `switch` tokens, and apart from them the longer ones. Neither list is empty."""
    sides: dict[bool, list[int]] = {}
    for row in rows:
        sides.setdefault(switch is not None and lengths[row] > switch, []).append(row)
    return list(sides.values())


def common_length(one: Sequence[int], other: Sequence[int]) -> int:
    """Of their beginnings."""
    differing = (place for place, (own, its) in enumerate(zip(one, other, strict=False)) if own != its)
    return next(differing, min(len(one), len(other)))


def balanced_shares(lengths: Sequence[int], rows: Iterable[int], count: int) -> list[list[int]]:
    """The rows in `count` shares of about as many tokens each. Some are empty if there are too few rows."""
    shares: list[list[int]] = [[] for _ in range(count)]
    loads = [0] * count
    for row in sorted(rows, key=lambda row: -lengths[row]):
        lightest = loads.index(min(loads))
        shares[lightest].append(row)
        loads[lightest] += lengths[row]
    return shares


def grouped_shares(
    tokens: Sequence[list[int]], groups: Sequence[int], rows: Iterable[int], count: int
) -> list[list[int]]:
    """`balanced_shares` for a model that reads a group's common beginning once, in each share that has a row of it.

    A group is split only where a share would otherwise be too heavy, and the split makes it lighter.
    """
    members: dict[int, list[int]] = {}
    for row in rows:
        members.setdefault(groups[row], []).append(row)
    common = {group: min(common_length(tokens[own[0]], tokens[row]) for row in own) for group, own in members.items()}

    def load(share: list[int]) -> int:
        beginnings = sum(common[group] for group in {groups[row] for row in share})
        return beginnings + sum(len(tokens[row]) - common[groups[row]] for row in share)

    whole = list(members.values())
    parts = balanced_shares(list(map(load, whole)), range(len(whole)), count)
    shares = [[row for index in part for row in whole[index]] for part in parts]
    loads = list(map(load, shares))
    while max(loads) > (1 + IMBALANCE) * sum(loads) / count:
        heaviest = loads.index(max(loads))
        lightest = loads.index(min(loads))
        giving = shares[heaviest][:-1]
        taking = shares[lightest] + shares[heaviest][-1:]
        if load(taking) >= loads[heaviest]:
            break
        for index, share in ((heaviest, giving), (lightest, taking)):
            shares[index] = share
            loads[index] = load(share)
    return [sorted(share, key=lambda row: -len(tokens[row])) for share in shares]


def consecutive_shares(costs: Sequence[int], groups: Sequence[int], count: int) -> list[slice]:
    """`count` slices of about equal cost. A cut moves to the edge of a group, if one is near."""
    ends = [0, *accumulate(costs)]
    middles = [(start + end) / 2 for start, end in pairwise(ends)]
    edges = [place for place in range(1, len(groups)) if groups[place - 1] != groups[place]]
    mean = ends[-1] / count

    def cut(ideal: float) -> int:
        plain = bisect_left(middles, ideal)
        near = {place: distance for place in edges if (distance := abs(ends[place] - ideal)) <= IMBALANCE * mean}
        return plain if plain in near else min(near, key=near.__getitem__, default=plain)

    cuts = [0, *(cut(ends[-1] * rank / count) for rank in range(1, count)), len(costs)]
    return [slice(start, end) for start, end in pairwise(cuts)]
