"""Tests of how a batch is sharded between ranks."""

from itertools import chain

import torch
from hypothesis import given
from hypothesis import strategies as st

from rlhf.batch import padded
from rlhf.utils.row_splitting import consecutive_shares, grouped_shares


def as_table(tokens):
    return padded(tokens or [[]], torch.long).numpy(), list(map(len, tokens))


def episodes(prompt_lengths, group_size, completion_length):
    """The tokens and group of each. A group's completions differ from their first token on."""
    groups = [group for group in range(len(prompt_lengths)) for _ in range(group_size)]
    tokens = [[-group] * prompt_lengths[group] + [row + 1] * completion_length for row, group in enumerate(groups)]
    return tokens, groups


def tokens_read(tokens, share):
    """Counts each distinct prefix once, as the model reads it."""
    return len({tuple(tokens[row][:end]) for row in share for end in range(1, len(tokens[row]) + 1)})


def test_the_update_keeps_groups_whole_where_they_balance():
    tokens, groups = episodes([50, 48, 52, 45], 4, 5)
    shares = grouped_shares(*as_table(tokens), groups, range(16), 2)
    assert sorted(tokens_read(tokens, share) for share in shares) == [52 + 45 + 40, 50 + 48 + 40]


def test_the_update_splits_a_group_so_that_no_process_idles():
    tokens, groups = episodes([10], 8, 20)
    assert [tokens_read(tokens, share) for share in grouped_shares(*as_table(tokens), groups, range(8), 4)] == [
        10 + 2 * 20
    ] * 4


def test_sampling_cuts_between_groups_only_where_that_is_balanced():
    groups = [0] * 8 + [1] * 8
    assert consecutive_shares([11] * 8 + [9] * 8, groups, 2) == [slice(0, 8), slice(8, 16)]  # the middle is in row 7
    assert consecutive_shares([30] * 8 + [10] * 8, groups, 2) == [slice(0, 5), slice(5, 16)]


@given(st.lists(st.integers(1, 40), max_size=6), st.integers(1, 5), st.integers(0, 9), st.integers(1, 7))
def test_each_row_is_in_exactly_one_shard(prompt_lengths, group_size, completion_length, count):
    tokens, groups = episodes(prompt_lengths, group_size, completion_length)
    rows = list(range(len(tokens)))
    assert sorted(chain(*grouped_shares(*as_table(tokens), groups, rows[::2], count))) == rows[::2]
    assert [row for part in consecutive_shares(list(map(len, tokens)), groups, count) for row in rows[part]] == rows
