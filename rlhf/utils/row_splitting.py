"""Splitting the rows of a batch into micro-batches, and between the ranks."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise

import numpy as np

MicroBatches = list[list[int]]  # each micro-batch as its rows

IMBALANCE = 0.1  # how far a rank's work may be off the mean, to keep a group whole


def micro_batches(
    lengths: Sequence[int], budget: int, rows: Iterable[int] | None = None, heights: Sequence[int] = ()
) -> MicroBatches:
    """Group rows of similar length, within `budget` tokens with their padding. A longer row goes alone.

    `heights` says how many texts each row stands for, if not one.
    """
    batches: MicroBatches = []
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
) -> MicroBatches:
    """Micro-batches for a model that skips padding and reads a shared prefix once, so a group stays together.

    Attention does see the padding, and may have twice the budget.
    """
    rows = list(rows)
    longest: dict[int, int] = {}  # by group
    for row in rows:
        longest[groups[row]] = max(longest.get(groups[row], 0), len(tokens[row]))
    batches: MicroBatches = []
    filled = width = 0
    for row in sorted(rows, key=lambda row: (-longest[groups[row]], groups[row])):
        batch = batches[-1] if batches else []
        length = len(tokens[row])
        new = length - common_length(tokens[batch[-1]], tokens[row]) if batch else length
        if batch and filled + new <= budget and max(width, length) * (len(batch) + 1) <= 2 * budget:
            batch.append(row)
            filled += new
            width = max(width, length)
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
    """The length of the two sequences' common prefix."""
    differing = (index for index, (left, right) in enumerate(zip(one, other, strict=False)) if left != right)
    return next(differing, min(len(one), len(other)))


def balanced_shares(lengths: Sequence[int], rows: Iterable[int], count: int) -> list[list[int]]:
    """Split the rows between `count` ranks, with about as many tokens each. With too few rows, some get none."""
    shares: list[list[int]] = [[] for _ in range(count)]
    loads = [0] * count
    for row in sorted(rows, key=lambda row: -lengths[row]):
        lightest = loads.index(min(loads))
        shares[lightest].append(row)
        loads[lightest] += lengths[row]
    return shares


def grouped_shares(
    tokens: np.ndarray, lengths: Sequence[int], groups: Sequence[int], rows: Iterable[int], count: int
) -> list[list[int]]:
    """`balanced_shares` for a model that reads a group's prefix once on each rank that has a row of that group.

    A group is split only where a rank's load would otherwise be too heavy, and the split makes it lighter. `tokens` is
    [B, T], with any padding.
    """
    members: dict[int, list[int]] = {}
    for row in rows:
        members.setdefault(groups[row], []).append(row)
    prefix_lengths = {}
    for group, siblings in members.items():
        alike = (tokens[siblings] == tokens[siblings[0]]).all(0)[: min(lengths[row] for row in siblings)]
        prefix_lengths[group] = len(alike) if alike.all() else int(alike.argmin())

    def load(share: list[int]) -> int:
        prefixes = sum(prefix_lengths[group] for group in {groups[row] for row in share})
        return prefixes + sum(lengths[row] - prefix_lengths[groups[row]] for row in share)

    whole_groups = list(members.values())
    parts = balanced_shares(list(map(load, whole_groups)), range(len(whole_groups)), count)
    shares = [[row for index in part for row in whole_groups[index]] for part in parts]
    loads = list(map(load, shares))
    while max(loads) > (1 + IMBALANCE) * sum(loads) / count:
        heaviest = loads.index(max(loads))
        lightest = loads.index(min(loads))
        if load(shares[lightest] + shares[heaviest][-1:]) >= loads[heaviest]:
            break
        shares[lightest].append(shares[heaviest].pop())
        for rank in (heaviest, lightest):
            loads[rank] = load(shares[rank])
    return [sorted(share, key=lambda row: -lengths[row]) for share in shares]


def consecutive_shares(costs: Sequence[int], groups: Sequence[int], count: int) -> list[slice]:
    """`count` slices of about equal cost. A cut moves to the edge of a group, if one is near."""
    ends = [0, *accumulate(costs)]
    middles = [(start + end) / 2 for start, end in pairwise(ends)]
    edges = [index for index in range(1, len(groups)) if groups[index - 1] != groups[index]]
    mean = ends[-1] / count

    def cut(ideal: float) -> int:
        exact = bisect_left(middles, ideal)
        near = {index: distance for index in edges if (distance := abs(ends[index] - ideal)) <= IMBALANCE * mean}
        return exact if exact in near else min(near, key=near.__getitem__, default=exact)

    cuts = [0, *(cut(ends[-1] * rank / count) for rank in range(1, count)), len(costs)]
    return [slice(start, end) for start, end in pairwise(cuts)]
