"""Continuous batching: what the cache holds, and that its size and the order of arrival change no completion."""

import random
from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import rlhf
from rlhf.inference import device_profile, scheduler
from rlhf.inference.row import Row
from rlhf.inference.scheduler import Scheduler
from tests import tiny

TOKENS = st.lists(st.integers(5, 6), min_size=1, max_size=8)
REQUESTS = st.lists(st.tuples(TOKENS, st.integers(1, 12), st.booleans()), min_size=1, max_size=12)


@given(REQUESTS, st.integers(5, 80), st.sampled_from([1, 4]), st.sampled_from([4, 512]), st.randoms())
def test_each_row_finds_its_own_context_in_its_slots_within_the_limit(requests, limit, steps, lookahead, rng):
    """A slot here holds the whole context that a real one's keys and values would depend on."""
    plan = Scheduler(limit, row_cost=0)
    cache = {}
    for id, (tokens, max_tokens, may_continue) in enumerate(requests):
        plan.add(Row(rlhf.Request(id, tokens, max_tokens, may_continue=may_continue), 0))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scheduler, "LOOKAHEAD", lookahead)
        while plan.waiting or plan.running:
            for prefill in plan.schedule(steps):
                for slot, token, position in zip(
                    prefill.slots[prefill.start :], prefill.tokens, range(prefill.start, 99), strict=False
                ):
                    cache[slot] = (*(cache[prefill.slots[position - 1]] if position else ()), token)
            assert plan.running and (plan.allocator.used <= limit or len(plan.running) == 1)
            for row in list(plan.running):
                for _ in range(min(steps, row.remaining)):
                    cache[row.slots[row.position]] = tuple(row.context)
                    assert [cache[slot] for slot in row.slots[: row.position]] == [
                        tuple(row.context[: end + 1]) for end in range(row.position)
                    ]
                    row.tokens.append(rng.choice([5, 6]))
            for row in [row for row in plan.running if not row.remaining or rng.random() < 0.2]:
                plan.finish(row)
                if row.request.may_continue and rng.random() < 0.7:
                    plan.add(Row(replace(row.request, tokens=[*row.context, 5], may_continue=False), 0))
    for id in range(len(requests)):
        plan.abort(id)
    assert plan.allocator.used <= 1 + len(plan._kept[scheduler.LAST_PROMPT].slots if plan._kept else [])


def test_a_groups_prompt_is_held_once_also_when_its_rows_arrive_apart():
    plan = Scheduler(1000, row_cost=0)
    prompts = [[1, 2, 3, 4, 5], [6, 7, 8], [1, 2, 3, 4, 5], [1, 2, 9, 9]]
    for id, prompt in enumerate(prompts):
        plan.add(Row(rlhf.Request(id, prompt, 50), 0))
    assert [prefill.tokens for prefill in plan.schedule(1)] == [[1, 2, 3, 4], [6, 7], [9]]
    assert plan.allocator.used == 1 + 7 + len(prompts)  # the padding, the prefills, and one step of each row


def sampled(engine, requests, arrivals=None):
    """`arrivals` is how many requests are submitted before each step. By default, all are before the first."""
    waiting = list(requests)
    found = {}
    with engine.awake():
        while len(found) < len(requests):
            for _ in range(min(arrivals or len(waiting), len(waiting))):
                engine.submit(waiting.pop(0))
            found |= {completion.id: completion.tokens for completion in engine.step()}
    return found


def engine_with_room(rows, tokens, **settings):
    """A tiny Llama's slot has 2 layers × 2 × 2 heads × 8 × 4 bytes, and a row's logits take 16 V."""
    engine = tiny.engine(model=tiny.model("llama", max_position_embeddings=256), **settings)
    engine.sampler.budget = int((rows + 0.5) * (tokens * 256 + 16 * tiny.VOCABULARY))
    return engine


@pytest.mark.parametrize("steps_per_sync", [1, device_profile.CUDA.steps_per_sync])
def test_512_completions_whose_lengths_vary_tenfold_keep_32_places_occupied(steps_per_sync, monkeypatch):
    monkeypatch.setattr(device_profile, "CPU", replace(device_profile.CPU, steps_per_sync=steps_per_sync))
    rng = random.Random(0)
    lengths = [rng.randint(16, 160) for _ in range(512)]
    engine = engine_with_room(32, 160)
    # Every row may take 160 tokens, and the engine learns that one has ended only when it has.
    monkeypatch.setattr("rlhf.inference.row.ends_with_stop_string", lambda _, __, tokens, ends: len(tokens) == ends[0])
    requests = [rlhf.Request(id, [5 + id % 200], 160, stop_strings=[length]) for id, length in enumerate(lengths)]
    assert [len(tokens) for _, tokens in sorted(sampled(engine, requests).items())] == lengths
    assert engine.sampler.most_rows == 32 and sum(lengths) / engine.decode_places() >= 0.85


def test_occupancy_is_the_share_of_the_places_that_drew_a_token():
    run = tiny.trainer(evaluation={"every": 0}, max_new_tokens=30)
    batch, line = tiny.next_batch(run)
    lengths = batch.mask.sum(1).tolist()
    assert line["sampler/occupancy"] == pytest.approx(sum(lengths) / (len(lengths) * max(lengths)))
    assert line["sampler/tokens_per_second"] == pytest.approx(sum(lengths) / line["time/sample"])


def test_completions_stay_the_same_whatever_the_room_and_the_order_of_arrival(monkeypatch):
    rng = random.Random(0)
    prompts = [[rng.randrange(4, 200) for _ in range(rng.randint(1, 20))] for _ in range(50)]
    stops = frozenset(range(250, 260))
    requests = [rlhf.Request(id, prompts[id // 4], 24, 0.8, (id,), stops) for id in range(200)]
    expected = sampled(engine_with_room(200, 50), requests)
    assert len(set(map(len, expected.values()))) > 10
    others = [sampled(engine_with_room(7, 40), requests), sampled(engine_with_room(64, 40), requests[::-1], arrivals=3)]
    monkeypatch.setattr(scheduler, "LOOKAHEAD", 2)  # so that rows are preempted
    removals = Counter()
    remove = Scheduler._remove
    monkeypatch.setattr(Scheduler, "_remove", lambda self, row: (removals.update([row.request.id]), remove(self, row)))
    others.append(sampled(engine_with_room(6, 30), requests))
    assert removals.total() > len(requests) + 5
    for found in others:
        assert sum(found[id] == tokens for id, tokens in expected.items()) >= 0.99 * len(requests)


@pytest.mark.parametrize("architecture", ["llama", "lfm2"], ids=["paged", "waves"])
def test_a_running_row_outlives_anothers_abort_and_goes_on_with_new_weights(architecture):
    engine = tiny.engine(model=tiny.model(architecture))
    requests = [rlhf.Request(id, [5, 6, 7 + id], 9, seed_key=(id,)) for id in range(3)]
    expected = sampled(engine, requests)
    for request in requests:
        engine.submit(request)
    assert not engine.step() + engine.step()
    engine.abort(1)
    assert not engine.step()
    engine.update_weights(None, 5)
    completions = [completion for _ in range(6) for completion in engine.step()]
    assert {c.id: (c.tokens, c.first_version, c.last_version) for c in completions} == {
        id: (expected[id], 0, 5) for id in (0, 2)
    }
