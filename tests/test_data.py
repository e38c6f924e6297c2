import json
from pathlib import Path

import datasets
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import rlhf
from rlhf.data.prompts import hold_out, prompt_order, read_prompts

ROWS = [{"prompt": "café", "answer": "007"}, {"prompt": "null", "answer": None}]


def as_rows(prompts):
    return [{"prompt": prompt.content, **prompt.columns} for prompt in prompts]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\n\n"])
def test_files_as_people_save_them(encoding, newline):
    Path("p.jsonl").write_bytes(newline.join(json.dumps(row, ensure_ascii=False) for row in ROWS).encode(encoding))
    assert as_rows(read_prompts("p.jsonl")) == ROWS


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.text().map(lambda text: f"{text}\u2028x"), min_size=1))
def test_any_text_stays_itself(texts):
    Path("p.jsonl").write_text("\n".join(json.dumps({"prompt": text}, ensure_ascii=False) for text in texts), "utf-8")
    assert [prompt.content for prompt in read_prompts("p.jsonl")] == texts


def test_lists_and_datasets():
    assert as_rows(read_prompts(datasets.Dataset.from_list(ROWS).with_format("numpy"))) == ROWS
    assert as_rows(read_prompts([ROWS[0], "null"])) == ROWS
    assert read_prompts([{"q": "a", "prompt": "b"}], "q")[0].content == "a"


@pytest.mark.parametrize(
    "content, message",
    [
        (b"", "no rows"),
        (b'{"prompt": "a"}\n{"prompt": "caf\xe9"}', "line 2.*UTF-8"),
        (b"prompt,answer\n", "line 1.*not JSON"),
        (b"[" * 100_000, "line 1.*not JSON"),
    ],
    ids=["empty", "latin-1", "csv", "deep"],
)
def test_bad_files(content, message):
    Path("p.jsonl").write_bytes(content)
    with pytest.raises(rlhf.UsageError, match=message):
        read_prompts("p.jsonl")


def test_a_whole_dataset_dict_is_refused():
    with pytest.raises(rlhf.UsageError, match="one split"):
        read_prompts(datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS)))


def test_no_copy_of_a_held_out_prompt_is_trained_on():
    prompts = read_prompts([str(number % 50) for number in range(150)])
    training, held_out = ({prompt.content for prompt in side} for side in hold_out(prompts, 0))
    assert (len(training), len(held_out), training & held_out) == (45, 5, set())
    assert hold_out(prompts, 0) == hold_out(prompts, 0) != hold_out(prompts, 1)


@given(st.integers(1, 9), st.integers(1, 20))
def test_each_pass_has_each_prompt_once(size, count):
    stream = [row for start in range(0, 3 * size, count) for row in prompt_order(size, start, count, seed=0)]
    assert [sorted(stream[start : start + size]) for start in (0, size, 2 * size)] == [list(range(size))] * 3
