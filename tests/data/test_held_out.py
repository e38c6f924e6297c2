"""Which prompts are held out, and that a run keeps them."""

import hashlib
import random
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import rlhf
from rlhf.config.supervised import RewardConfig, SftConfig
from rlhf.data.held_out import hold_out
from rlhf.data.prompts import read_prompts
from rlhf.rl.inputs import read_inputs
from rlhf.supervised.setup import read_data
from tests import tiny

QUIET = {"device": "cpu", "precision": "fp32", "cpu_threads": 1, "progress": False}


def plain(content):
    return "".join((content if isinstance(content, str) else content[0]["content"]).lower().split())


def hash_position(text):
    """Where the text's hash lies in its range, from 0 to 1."""
    return int(hashlib.sha256(plain(text).encode()).hexdigest(), 16) / 2**256


@pytest.mark.parametrize("count", [2, 5, 300, 4000])
def test_the_lowest_tenth_of_the_hash_range_is_held_out_at_most_256_and_at_least_one(count):
    texts = sorted((f"Prompt {number}" for number in range(count)), key=hash_position)
    expected = [text for text in texts if hash_position(text) < 0.1][:256] or texts[:1]
    training, held_out = hold_out(read_prompts(texts[::-1]))
    assert list(held_out.contents()) == expected[::-1] and len(training) == count - len(expected)


def test_one_prompt_is_kept_for_training_when_every_hash_is_in_the_held_out_range():
    low = sorted((text for number in range(99) if hash_position(text := f"p{number}") < 0.1), key=hash_position)[:2]
    assert [list(side.contents()) for side in hold_out(read_prompts(low))] == [low[1:], low[:1]]


def test_pitfall_22_no_prompt_that_an_earlier_run_could_train_on_is_held_out_later(model_folder, monkeypatch):
    monkeypatch.setattr("rlhf.data.held_out.MAX_HELD_OUT", 6)  # so that small files reach the limit too

    def sides(command, rows, seed):
        if command == "train":
            inputs = read_inputs(rlhf.Config(model=model_folder, prompts=rows, reward=len, seed=seed))
            return inputs.env.prompts, inputs.evaluation.plan.envs[""].prompts
        kind, name = (SftConfig, "data") if command == "sft" else (RewardConfig, "preferences")
        return read_data(kind(model=model_folder, seed=seed, **{name: rows}))[1:3]

    def row(number, rng):
        text = rng.choice(["Is {} odd?", "is {}  ODD?", " Is {} odd ?\n"]).format(number)
        prompt = rng.choice([text, [{"role": "user", "content": text}]])
        # `sft` drops a thumb down, and both drop a row without a thumb.
        return {"prompt": prompt, "completion": "a", "label": rng.choice([True] * 4 + [False, None])}

    run_specs = st.tuples(st.sampled_from(["train", "sft", "train-reward"]), st.integers(0, 2**31), st.integers(8, 60))

    @given(st.lists(run_specs, min_size=2, max_size=4), st.integers(0, 2**31))
    def check(runs, seed):
        rng, rows, trainable = random.Random(seed), [], set()
        for command, run_seed, added in runs:
            rows += [row(rng.randrange(400), rng) for _ in range(added)]
            rng.shuffle(rows)
            training, held_out = ({*map(plain, side.contents())} for side in sides(command, rows, run_seed))
            is_tiny = len(held_out) == 1
            assert not held_out & training and (is_tiny or not held_out & trainable)
            trainable |= training

    check()


def trained(model_folder, **settings):
    Path("p.txt").write_text("".join(f"p{number}\n" for number in range(60)))
    settings = {"prompts": "p.txt", "eval_prompts": None, "reward": "reward_models.length:brevity"} | settings
    return tiny.train(model=model_folder, output="run", iterations=1, **settings)


@pytest.mark.parametrize("own_file", [False, True])
def test_a_run_keeps_its_held_out_rows_whatever_becomes_of_its_files(model_folder, own_file):
    Path("e.txt").write_text("e1\ne2\n")
    trained(model_folder, eval_prompts={"mine": "e.txt"} if own_file else None)
    expected = ["e1", "e2"] if own_file else [text for number in range(60) if hash_position(text := f"p{number}") < 0.1]
    Path("p.txt").write_text("other\nlines\n")
    Path("e.txt").unlink()
    assert [row["prompt"] for row in rlhf.evaluate("run", **QUIET).rows] == expected


def test_damaged_held_out_rows_are_found_again_only_in_data_that_has_not_changed(model_folder):
    count = trained(model_folder).after["eval/prompts"]
    Path("run/held_out.jsonl").write_text(Path("run/held_out.jsonl").read_text().splitlines()[0])
    assert len(rlhf.evaluate("run", trust_remote_code=True, **QUIET).rows) == count > 1
    Path("p.txt").write_text("".join(f"p{number}\n" for number in range(99)))
    with pytest.raises(rlhf.UsageError, match=r"p\.txt' has changed"):
        rlhf.evaluate("run", trust_remote_code=True, **QUIET)
