"""Reading answers, preference pairs and thumbs, in the formats that people have."""

import json
from pathlib import Path

import pytest

import rlhf
from rlhf.data.labels import Labels
from rlhf.data.prompts import read_prompts
from tests import tiny

QUESTION = [{"role": "user", "content": "Q"}]
SHARED = tiny.ROOT.parent / "shared" / "data"


def assistant(text):
    return [{"role": "assistant", "content": text}]


def read(source, kind, **columns):
    split = getattr(Labels(**columns), kind)
    rows = read_prompts(source, split=split)
    stored = [json.loads(line) for line in rows.as_json_lines(None)]
    assert read_prompts(stored, split=split).digest() == rows.digest()
    return [(row.content, row.columns) for row in rows]


@pytest.mark.parametrize("header", ["Best Reply", "best-reply", " BEST  REPLY: ", "Best_Reply?"])
def test_prompt_and_answer_columns_are_found_however_the_header_spells_them(tmp_path, header):
    (table := tmp_path / "rows.csv").write_text(f"Prompt #,Question?,{header}\n1,Q,A\n")
    assert read(str(table), "demonstration", answer_column="best_reply") == [("Q", {"best_reply": "A"})]
    assert read_prompts(str(table), "best_reply")[0].content == "A"
    assert read_prompts([{header: "A"}], "{best_reply}!")[0].content == "A!"


def test_json_keys_are_matched_whatever_their_case(tmp_path):
    (file := tmp_path / "rows.json").write_text(
        '{"Prompts": [{"Instruction": "Q", "Instances": [{"input": "I", "output": "A"}]}]}'
    )
    assert read(str(file), "demonstration") == [("Q\n\nI", {"completion": "A"})]


@pytest.mark.parametrize("row", [{"Prompt": "Q", "PROMPT": "R"}, {"prompt": "Q", "Output": "A", "output:": "B"}])
def test_two_spellings_of_one_column_are_refused(row):
    with pytest.raises(rlhf.UsageError, match=r"prompts.*Any of the columns .* could be '(prompt|output)'"):
        read([row], "demonstration")


@pytest.mark.parametrize(
    "row, prompt, more",
    [
        ({"prompt": "Q", "chosen": "A", "rejected": "B", "source": "x"}, "Q", {}),
        ({"Question": "Q", "Chosen": "A", "Rejected": "B", "Margin": "1.5"}, "Q", {"margin": 1.5}),
        ({"input": "Q", "chosen": "A", "rejected": "B", "tie": "TRUE", "margin": ""}, "Q", {"tie": True}),
        ({"prompt": QUESTION, "chosen": assistant("A"), "rejected": assistant("B")}, QUESTION, {}),
        ({"prompt": "Q", "chosen": QUESTION + assistant("A"), "rejected": QUESTION + assistant("B")}, QUESTION, {}),
        (
            {
                "messages": QUESTION + assistant("A"),
                "chosen": QUESTION + assistant("A"),
                "rejected": QUESTION + assistant("B"),
            },
            QUESTION,
            {},
        ),
        ({"chosen": QUESTION + assistant("A"), "rejected": QUESTION + assistant("B")}, QUESTION, {}),
        ({"chosen": "\n\nHuman: Q\n\nAssistant: A", "rejected": "\n\nHuman: Q\n\nAssistant: B"}, QUESTION, {}),
        ({"chosen": "Q is bad", "rejected": "Q is blue"}, "Q is", {"chosen": " bad", "rejected": " blue"}),
        ({"prompt": "Q", "chosen": "Q A", "rejected": "Q B"}, "Q", {"chosen": " A", "rejected": " B"}),
        ({"prompt": "Q", "chosen": "Q A", "rejected": "B", "margin": "0,5"}, "Q", {"chosen": "Q A", "margin": 0.5}),
        ({"chosen": "天空是A", "rejected": "天空是B"}, "天空是", {}),
        ({"prompt": "Q", "chosen": {"from": "gpt", "value": "A"}, "rejected": assistant("B")[0]}, "Q", {}),
        ({"prompt": "Q", "Response A": "A", "Response B": "B", "Winner": "Model-A"}, "Q", {}),
        ({"prompt": "Q", "chosen": 7, "rejected": ""}, "Q", {"chosen": "7", "rejected": ""}),
        ({"prompt": "Q", "response_a": "B", "response_b": "A", "winner": "model_b"}, "Q", {}),
        ({"prompt": "Q", "response_a": "A", "response_b": "B", "winner": "tie (bothbad)"}, "Q", {"tie": True}),
    ],
)
def test_a_preference_pair_is_read_in_each_format(row, prompt, more):
    assert read([row], "preference") == [(prompt, {"chosen": "A", "rejected": "B", "margin": 0, "tie": False} | more)]


@pytest.mark.parametrize(
    "up, down", [(True, False), (1, 0), (1.0, -1.0), ("1", "0"), ("Up", "DOWN"), ("👍", "👎"), ("thumbs_up", "no")]
)
def test_thumbs_are_read_in_each_spelling(up, down):
    rows = [{"prompt": "Q", "response": "A", "rating": up}, {"messages": QUESTION + assistant("B"), "label": down}]
    expected = [("Q", {"completion": "A", "label": True}), (QUESTION, {"completion": "B", "label": False})]
    assert read(rows, "preference") == expected


def test_pairs_and_thumbs_may_share_a_table():
    Path("both.csv").write_text("prompt,chosen,rejected,completion,label\nQ,A,B,,\nR,,,C,1\nS,,,D,thumbs-down\n")
    found = [(row["chosen"], row["completion"], row["label"]) for _, row in read("both.csv", "preference")]
    assert found == [("A", None, None), (None, "C", True), (None, "D", False)]


@pytest.mark.parametrize("kind", ["preference", "demonstration"])
def test_a_missing_answer_is_never_trained_on(kind):
    rows = [{"prompt": "Q", "completion": answer, "label": 1} for answer in ("A", None, float("nan"), "")]
    rows += [{"prompt": "Q", "chosen": answer, "rejected": "B"} for answer in (None, float("nan"), "")]
    assert len(read(rows, kind)) == 1


def test_sft_drops_an_answer_with_a_thumb_down(caplog):
    rows = [{"prompt": "Q", "completion": answer, "label": answer == "A"} for answer in "AB"]
    assert read(rows, "demonstration") == [("Q", {"completion": "A"})]
    assert "1 row was dropped (their 'label'" in caplog.text


@pytest.mark.parametrize(
    "unrated", [{}, {"thumbs": None}, {"thumbs": " "}, {"thumbs": float("nan")}, {"thumbs": "meh"}]
)
def test_sft_drops_an_unrated_answer_among_rated_ones(unrated):
    rows = [{"prompt": "Q", "response": "unrated"} | unrated]
    rows += [{"prompt": "Q", "response": thumb, "thumbs": thumb} for thumb in ("up", "down")]
    assert read(rows, "demonstration") == [("Q", {"completion": "up"})]
    assert len(read(rows[:1], "demonstration")) == 1


@pytest.mark.parametrize(
    "name, cells", [("feedback", ["good", "", ""]), ("label", ["yes", "no", "maybe"]), ("label", [0, 1, 2])]
)
def test_a_column_that_may_or_may_not_hold_thumbs_is_refused(name, cells):
    with pytest.raises(rlhf.UsageError, match=f"field '{name}'.*call it 'thumbs'.*every row"):
        read([{"prompt": "Q", "output": "A", name: cell} for cell in cells], "demonstration")


@pytest.mark.parametrize("cells, kept", [(["good", "a bit long", ""], 3), (["good", "bad", "N/A", ""], 1)])
def test_a_column_of_comments_is_not_read_as_thumbs(cells, kept):
    assert len(read([{"prompt": "Q", "output": "A", "feedback": cell} for cell in cells], "demonstration")) == kept


def test_scores_are_not_read_as_thumbs_and_each_file_is_judged_alone():
    assert len(read([{"prompt": "Q", "output": "A", "score": n} for n in (1, 1, 7, None)], "demonstration")) == 4
    Path("rated.csv").write_text("prompt,output,thumb\nQ,A,up\nQ,B,\n")
    Path("written.csv").write_text("prompt,output\nQ,C\n")
    assert [row["completion"] for _, row in read(["rated.csv", "written.csv"], "demonstration")] == ["A", "C"]


@pytest.mark.parametrize("classes", [("positive", "negative"), (1, 0), (True, False)])
def test_a_class_label_that_is_named_as_the_answer_is_not_read_as_a_thumb(classes):
    rows = [{"text": "Q", "Label": label, "rating": 1} for label in classes]
    assert read(rows, "demonstration", answer_column="label") == [("Q", {"label": str(c)}) for c in classes]
    assert read(rows, "preference", answer_column="label") == [("Q", {"label": str(c), "thumb": True}) for c in classes]


def test_a_row_of_data_is_not_taken_for_the_header():
    Path("german.csv").write_text("Frage,Antwort,Typ\nWas,a,math\nWie,b,question\nWo,c,text\n")
    with pytest.raises(rlhf.UsageError, match="so could the first row"):
        read_prompts("german.csv")


def test_columns_can_be_named_in_a_spreadsheet():
    Path("votes.csv").write_text("Votes\n\nPrompt;Bot;OK\nQ;007;yes\nR;NA;\n")
    found = read("votes.csv", "preference", answer_column="bot", label_column="ok")
    assert found == [("Q", {"bot": "007", "ok": True})]


@pytest.mark.parametrize(
    "row, prompt, answer",
    [
        ({"prompt": "Q", "completion": "A", "answer": "no"}, "Q", "A"),
        ({"question": "Q", "answer": 18}, "Q", "18"),
        ({"instruction": "Q", "input": "x", "output": "A"}, "Q\n\nx", "A"),
        ({"instruction": "Q", "instances": [{"input": "", "output": "A"}]}, "Q", "A"),
        ({"prompt": QUESTION, "completion": assistant("A")}, QUESTION, assistant("A")),
        ({"messages": QUESTION + assistant("A"), "reference": "no"}, QUESTION, assistant("A")),
        ({"messages": QUESTION + assistant("A") + QUESTION}, QUESTION, assistant("A")),
        ({"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]}, QUESTION, assistant("A")),
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, "Q", "A"),
        ({"prompt": "Q", "messages": QUESTION + assistant("A")}, QUESTION, assistant("A")),
        ({"prompt": "\n\nHuman: Q\n\nAssistant:", "response": " A"}, QUESTION, " A"),
        ({"prompt": QUESTION + assistant("Sure,"), "completion": " A"}, QUESTION, "Sure, A"),
        ({"chosen": QUESTION + assistant("A"), "rejected": QUESTION + assistant("B")}, QUESTION, assistant("A")),
    ],
)
def test_a_demonstration_is_read_in_each_format(row, prompt, answer):
    assert read([row], "demonstration") == [(prompt, {"completion": answer})]


def test_rows_that_teach_nothing_are_dropped_and_counted():
    rows = [
        {"prompt": "Q", "chosen": "A", "rejected": "B"},
        {"prompt": "Q", "chosen": "A", "rejected": "A"},
        {"prompt": "Q", "chosen": QUESTION + assistant("A"), "rejected": QUESTION * 2 + assistant("B")},
        {"prompt": "Q", "completion": "A", "label": None},
    ]
    found = read_prompts(rows, split=Labels().preference)
    assert len(found) == 1 and list(found.reading.dropped.values()) == [1, 1, 1]


@pytest.mark.parametrize(
    "kind, row, message",
    [
        ("preference", {"prompt": "Q"}, "no preference"),
        ("preference", {"prompt": "Q", "chosen": "A"}, "no field 'rejected'"),
        ("preference", {"prompt": "Q", "chosen": "A", "rejected": "B", "margin": "1,500"}, "'1,500' is no margin"),
        ("preference", {"prompt": "Q", "chosen": "A", "rejected": "B", "margin": -1}, "at least 0"),
        ("preference", {"prompt": "Q", "chosen": "A", "rejected": {"a": 1}}, "field 'rejected': expected text"),
        ("preference", {"prompt": "Q", "chosen": QUESTION, "rejected": "B"}, "has no answer"),
        ("preference", {"prompt": "Q", "completion": "A", "rating": 4}, r"\[0\], field 'rating': 4 is no thumb"),
        ("preference", {"prompt": "Q", "completion": "A", "rating": 1, "vote": 0}, "Set label_column"),
        ("preference", {"text": "Q", "label": 1}, "no answer"),
        ("preference", {"prompt": "Q", "chosen": "A", "rejected": "A"}, "two answers are the same"),
        ("demonstration", "Q", "no answer"),
        ("demonstration", {"prompt": "Q", "answer": "A", "solution": "B"}, "Set answer_column"),
    ],
)
def test_a_row_that_cannot_be_read_is_named(kind, row, message):
    with pytest.raises(rlhf.UsageError, match=message):
        read([row], kind)


@pytest.mark.skipif(not SHARED.is_dir(), reason="the public data is not beside the checkout")
@pytest.mark.parametrize(
    "name, kind",
    [("preferences_eval", "preference"), pytest.param("gsm8k_train", "demonstration", marks=pytest.mark.wide)],
)
def test_public_data_keeps_every_row(name, kind):
    path = SHARED / f"{name}.jsonl"
    assert len(read(str(path), kind)) == len(path.read_bytes().splitlines())
