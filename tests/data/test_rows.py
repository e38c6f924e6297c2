"""What a row holds for the model reaches it: context, tool use, marks, and conversations in cells or across rows."""

import json

import datasets
import pandas
import pyarrow
import pyarrow.parquet
import pytest

import rlhf
from rlhf.data import misreadings
from rlhf.data.labels import Labels
from rlhf.data.prompts import ReadOptions, checked_content, read_prompts
from rlhf.data.sources import is_list_of_sources


def turn(role):
    return lambda content="", **more: {"role": role, "content": content, **more}


system, user, assistant, tool = map(turn, ["system", "user", "assistant", "tool"])


def call(name="stock", **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def read(source, kind=None, column=None, **options):
    """Reads the rows, and checks that they read back as themselves from the form in which a run stores them."""
    settings = {"split": kind and getattr(Labels(), kind), "options": ReadOptions(**options)}
    rows = read_prompts(source, column, **settings)
    stored = [json.loads(line) for line in rows.as_json_lines(column)]
    assert read_prompts(stored, column, **settings).digest() == rows.digest()
    return [(row.content, row.columns) for row in rows]


def prompts(*arguments, **options):
    return [content for content, _ in read(*arguments, **options)]


@pytest.mark.parametrize("serialise", [json.dumps, repr, lambda messages: json.dumps({"messages": messages}, indent=1)])
def test_a_conversation_serialised_in_a_cell_is_parsed(serialise):
    asked, answers = [user("Q")], [assistant("A"), assistant("B")]
    pandas.DataFrame({"messages": [serialise(asked + answers[:1])]}).to_csv("one.csv", index=False)
    assert read("one.csv") == [(asked, {"reference": "A"})]
    assert read("one.csv", "demonstration") == [(asked, {"completion": answers[:1]})]
    assert read([{"prompt": serialise(asked), "completion": serialise(answers[:1])}], "demonstration")[0][1] == {
        "completion": answers[:1]
    }
    ((prompt, pair),) = read(
        [{"chosen": serialise(asked + answers[:1]), "rejected": serialise(asked + answers[1:])}], "preference"
    )
    assert (prompt, pair["chosen"], pair["rejected"]) == (asked, "A", "B")


def test_json_that_is_not_a_conversation_stays_text():
    quoted = json.dumps([user("Q"), assistant("A")])
    texts = [f"{quoted} Is this valid?", '[{"name": "x"}]', '{"role": "admin"}', "[1, 2]"]
    assert prompts(texts) == texts
    assert read([{"prompt": "Write a chat", "completion": quoted}], "demonstration")[0][1] == {"completion": quoted}


HISTORY = [user("Hello"), assistant("Good day")]


@pytest.mark.parametrize("kind", [None, "demonstration", "preference"])
@pytest.mark.parametrize("column", [None, "question"])
@pytest.mark.parametrize(
    "more",
    [
        {"system": "S", "history": [["Hello", "Good day"]]},
        {"System Prompt": "S", "chat_history": json.dumps(HISTORY)},
        {"system": [{"type": "text", "text": "S"}], "history": "[('Hello', 'Good day')]"},
        {"system": "", "history": [system("S"), *HISTORY]},
        {"system_message": "S", "history": [{"user": "Hello", "bot": "Good day"}]},
    ],
)
def test_the_system_prompt_and_the_history_come_before_the_prompt(kind, column, more):
    row = {"question": "Q", "chosen": "A", "rejected": "B"}
    found = read([row, row | more, row | {"system": float("nan"), "history": "[]"}], kind, column)
    assert [content for content, _ in found] == ["Q", [system("S"), *HISTORY, user("Q")], "Q"]
    assert kind or more.items() <= found[1][1].items()


def test_a_system_prompt_or_history_that_the_prompt_has_is_not_added_again():
    sides = {"chosen": [user("Q"), assistant("A")], "rejected": [user("Q"), assistant("B")]}
    assert prompts([sides | {"system": "S"}], "preference") == [[system("S"), user("Q")]]
    whole = [system("S"), *HISTORY, user("Q")]
    assert prompts([{"messages": whole, "system": "S", "history": HISTORY}]) == [whole]
    assert prompts([{"system": "S", "question": "Q"}], None, "{question} ({system})") == ["Q (S)"]


def test_a_passage_is_shown_with_its_question():
    row = {"question": "Q", "context": "P", "answer": "A"}
    assert prompts([row]) == prompts([row], "demonstration") == ["P\n\nQ"]
    assert prompts([{"query": "Q", "documents": [{"title": "T", "text": "P"}, "R"]}]) == ["T\n\nP\n\nR\n\nQ"]
    assert prompts([{"instruction": "Q"}, {"instruction": "Q", "input": "I"}], None, "instruction") == ["Q", "Q\n\nI"]
    prose = {"prompt": "Q", "history": "User: Hello", "system": "S"}
    assert prompts([prose]) == [[system("S"), user("User: Hello\n\nQ")]]
    assert prompts([row | {"question": "Given P, Q"}]) == ["Given P, Q"]


def test_only_the_title_and_the_text_of_a_passages_record_are_shown():
    def shown(context):
        return prompts([{"question": "Q", "context": context}])[0]

    assert shown({"contexts": ["A.", "B."], "labels": ["RESULTS"], "prediction": "yes"}) == "A.\n\nB.\n\nQ"
    assert shown({"title": ["T", "U"], "sentences": [["a.", " b."], ["c."]]}) == "T\n\na. b.\n\nU\n\nc.\n\nQ"
    with pytest.raises(rlhf.UsageError, match=r"field 'context'.*'verdict'.*prompt_column"):
        shown({"story": "P", "verdict": "yes"})


def test_a_prompt_that_was_made_from_its_passage_is_left_as_it_is():
    article = "One  two\nthree " + "and more " * 30
    made = [f"Sum up: {' '.join(article.split())}", f"{article[:150]}\nTL;DR:", "Sum up: One two"]
    rows = [{"prompt": prompt, "article": article, "completion": "A"} for prompt in [*made, "What is One two"]]
    assert prompts(rows, "demonstration") == [*made, f"{article}\n\nWhat is One two"]


@pytest.mark.parametrize("kind", [None, "demonstration"])
def test_a_history_ends_before_the_current_question(kind):
    for rest in ([user("Q")], [user("Q "), assistant("A")], [user("Q"), assistant("A"), user("Thanks")]):
        assert prompts([{"prompt": "Q", "history": HISTORY + rest, "response": "A"}], kind) == [[*HISTORY, user("Q")]]


def test_a_history_keeps_the_same_question_if_it_had_another_answer():
    row = {"prompt": "Hello", "history": HISTORY, "response": "A"}
    assert prompts([row], "demonstration") == [[*HISTORY, user("Hello")]]


@pytest.mark.parametrize(
    "more", [{"history": HISTORY}, {"history": ["Hello", "Good day", "Q"]}, {"system": "Be brief.\n"}]
)
def test_a_text_that_has_its_history_or_system_prompt_stays_that_text(more):
    text = "### System: Be brief. ### User: Hello ### Bot: Good day ### User: Q ### Bot:"
    assert prompts([{"prompt": text} | more]) == [text]


@pytest.mark.parametrize("column", ["prompt", "instruction", "question"])
@pytest.mark.parametrize("choices", [["3", "4"], [3, 4.0], {"A": 3, "B": 4}, {"text": ["3", "4"], "label": ["X", "Y"]}])
def test_sft_refuses_a_question_that_lacks_its_choices(column, choices):
    row = {"options": choices, "output": "B"}
    with pytest.raises(rlhf.UsageError, match=r"field 'options'.*template"):
        read([row | {column: "2 + 2?"}], "demonstration")
    assert prompts([row | {column: "3 or 4?"}], "demonstration") == ["3 or 4?"]


def test_a_passage_is_not_shown_if_its_column_has_another_use():
    row = {"question": "Q", "context": "P"}
    assert prompts([row], None, "question") == prompts([{"title": "Q", "article": "P"}], None, "title") == ["Q"]
    assert prompts([row], None, "{question}") == prompts([row], shown_columns=("context",)) == ["Q"]
    assert prompts([row], has_environment=True) == prompts([{"prompt": "Q", "context": "P"}]) == ["Q"]
    rows = read_prompts([row], split=Labels("context").demonstration)
    assert (rows[0].content, rows[0].columns) == ("Q", {"context": "P"})


@pytest.mark.parametrize(
    "more, message",
    [
        ({"images": ["pear.jpg"]}, "field 'images'.*only text"),
        ({"Audio": {"path": "a.wav", "bytes": None}}, "field 'Audio'.*only text"),
        ({"messages": [user("Q", images=["a.png"]), assistant("A")]}, "message 1: it has 'images'"),
        ({"messages": '[{"role": "user", "content": "cut o'}, "field 'messages'.*not a whole list"),
        ({"messages": [system("S"), user("Q"), assistant("A")], "system": "T"}, "another system prompt"),
        ({"history": ["Hello", "Good day", "Well"]}, "field 'history'.*pairs"),
        ({"history": "[" * 600 + '"a"' + "]" * 600}, "nested too deeply"),
        ({"context": "P"}, "field 'context'.*would not see it"),
        ({"tools": '[{"name": "cut'}, "field 'tools'.*not whole JSON"),
        ({"tools": [{"name": "hammer", "price": 3}]}, "field 'tools'.*no tool's JSON schema"),
        ({"chat_template_kwargs": "terse"}, "field 'chat_template_kwargs'"),
        ({"messages": [user("Q"), {"role": "function_call", "content": "stock()"}]}, "message 2.*no tool call"),
        ({"messages": [user("Q"), assistant("AB", train_detail=[{"train": True}, {"train": False}])]}, "train_detail"),
    ],
)
def test_what_the_model_would_miss_is_refused_by_name(more, message):
    row = {"messages": [user("Q"), assistant("A")], "images": [], "video": None}
    with pytest.raises(rlhf.UsageError, match=r"prompts\[1\].*" + message):
        read([row, row | more], "demonstration")


def test_unseen_choices_and_a_data_sets_images_are_refused_by_name():
    with pytest.raises(rlhf.UsageError, match=r"field 'choices'.*template"):
        read([{"question": "Which is red?", "choices": ["Mars", "Venus"]}])
    assert prompts([{"question": "Mars or Venus?", "choices": ["Mars", "Venus"]}]) == ["Mars or Venus?"]
    rows = datasets.Dataset.from_list([{"prompt": "Q", "photo": {"path": "a.png", "bytes": None}}])
    with pytest.raises(rlhf.UsageError, match=r"field 'photo'.*only text"):
        read(rows.cast_column("photo", datasets.Image()))


SCHEMA = {"name": "stock", "parameters": {"type": "object", "properties": {"item": {"type": "string"}}}}
TOOLS = [{"type": "function", "function": SCHEMA}]


@pytest.mark.parametrize("kind", [None, "demonstration", "preference"])
@pytest.mark.parametrize(
    "more",
    [
        {"tools": TOOLS, "chat_template_kwargs": {"enable_thinking": False}},
        {"tools": json.dumps([SCHEMA]), "chat_template_kwargs": '{"enable_thinking": false}'},
        {"functions": [SCHEMA], "enable_thinking": False},
        {"Tools": [{"name": "stock", "input_schema": SCHEMA["parameters"]}], "enable_thinking": "FALSE"},
    ],
)
def test_a_rows_tools_and_options_are_parsed(kind, more):
    row = {"prompt": "Q", "chosen": "A", "rejected": "B"}
    ((_, columns),) = read([row | more], kind)
    assert (columns["tools"], columns["chat_template_kwargs"]) == (TOOLS, {"enable_thinking": False})
    assert read([row | {"tools": "hammer"}], kind)[0][1].get("tools") == (None if kind else "hammer")


STOCK_CALL = {"name": "stock", "arguments": {"item": "pear"}}


@pytest.mark.parametrize(
    "middle",
    [
        [{"from": "function_call", "value": json.dumps(STOCK_CALL)}, {"from": "observation", "value": '{"left": 41}'}],
        [{"role": "tool_call", "content": json.dumps(STOCK_CALL)}, {"role": "tool_response", "content": {"left": 41}}],
        [assistant(None, function_call=STOCK_CALL), {"role": "function", "content": '{"left": 41}'}],
        [assistant(None, tool_calls=json.dumps([call(item="pear")])), tool('{"left": 41}')],
        [assistant(tool_calls=[STOCK_CALL]), tool('{"left": 41}')],
        [
            assistant([{"type": "tool_use", "name": "stock", "input": {"item": "pear"}}]),
            user([{"type": "tool_result", "content": [{"type": "text", "text": '{"left": 41}'}]}]),
        ],
    ],
)
def test_tool_use_is_read_in_each_format(middle):
    expected = [user("Q"), assistant(tool_calls=[call(item="pear")]), tool('{"left": 41}')]
    assert prompts([{"messages": [user("Q"), *middle, assistant("A")]}], "demonstration") == [expected]


def test_text_and_parallel_tool_calls_are_one_turn():
    calls = [{"role": "tool_call", "content": json.dumps({"name": name, "arguments": {}})} for name in "fg"]
    thought = assistant([{"type": "thinking", "thinking": "T"}, {"type": "text", "text": "Wait"}])
    ((_, columns),) = read([[user("Q"), thought, *calls]], "demonstration")
    assert columns["completion"] == [assistant("Wait", reasoning_content="T", tool_calls=[call("f"), call("g")])]


def test_arrow_adds_no_keys_of_other_rows_and_json_keeps_its_nulls():
    calls = [call(item="pear"), call("hours", day="Monday")]
    tools = [
        TOOLS,
        [{"type": "function", "function": {"name": "hours", "parameters": {"properties": {"day": {"x": 1}}}}}],
    ]
    rows = [
        {"messages": [user("Q", name="N"), assistant(tool_calls=[c])], "tools": t}
        for c, t in zip(calls, tools, strict=True)
    ]
    pyarrow.parquet.write_table(table := pyarrow.Table.from_pylist(rows), "calls.parquet")
    expected = [{"completion": row["messages"][1:], "tools": row["tools"]} for row in rows]
    for source in ("calls.parquet", datasets.Dataset(table), table.to_pandas()):
        assert [columns for _, columns in read(source, "demonstration")] == expected
    answer = [assistant(tool_calls=[call(item=None)])]
    assert read([[user("Q"), *answer]], "demonstration")[0][1] == {"completion": answer}


def test_a_pair_keeps_its_calls_and_reasoning():
    def pair(chosen, rejected):
        ((prompt, row),) = read([{"chosen": [user("Q"), *chosen], "rejected": [user("Q"), *rejected]}], "preference")
        return prompt, row["chosen"], row["rejected"]

    right, wrong = ([assistant(tool_calls=[call(item=item)]), tool("41"), assistant("A")] for item in ("pear", "plum"))
    assert pair(right[:1], wrong[:1]) == ([user("Q")], right[:1], wrong[:1])
    assert pair(right, wrong) == ([user("Q")], right, wrong)
    assert pair(right, [assistant("B")]) == ([user("Q")], right, "B")
    assert pair(right, [*right[:2], assistant("B")]) == ([user("Q"), *right[:2]], "A", "B")
    assert pair(thought := [assistant("A", thinking="T")], [assistant("A")]) == ([user("Q")], thought, "A")
    assert read([{"prompt": "Q", "completion": right, "label": 1}], "preference")[0][1]["completion"] == right


def test_a_column_of_reasoning_belongs_to_the_answer():
    rows = [
        {"question": "Q", "Complex_CoT": "Let me see.", "response": "A"},
        {"question": "Q", "reasoning": "on", "response": "A"},
    ]
    answers = [row["completion"] for _, row in read(rows, "demonstration")]
    assert answers == [[assistant("A", reasoning_content="Let me see.")], "A"]


@pytest.mark.parametrize(
    "more, column",
    [({"label": 1}, None), ({"rating": 5}, None), ({"reasoning": "multi-hop"}, None), ({}, "completion")],
)
def test_a_reasoning_column_is_ignored_beside_a_rating_or_a_named_answer_or_as_a_tag(more, column):
    row = {"prompt": "Q", "completion": "A", "reasoning": "It is polite."} | more
    assert read_prompts([row], split=Labels(column).demonstration)[0].columns == {"completion": "A"}


@pytest.mark.parametrize(
    "mark, of_row",
    [
        *(({key: False}, {}) for key in ("train", "training", "loss")),
        *(({key: 0}, {}) for key in ("weight", "loss_mask", "step_loss_mask")),
        ({"weight": "0"}, {}),
        ({"masked": True}, {}),
        ({"train_detail": [{"begin_offset": 0, "end_offset": 2, "train": False}]}, {}),
        ({"content": [{"type": "text", "text": "bad", "train": False}]}, {}),
        ({}, {"message_loss_mask": [0, 0, 0, 1]}),
    ],
)
def test_a_turn_that_is_marked_as_not_to_be_trained_gets_weight_zero(mark, of_row):
    row = {"messages": [user("Q"), assistant("bad") | mark, user("R"), assistant("A", train=True)], "system": "S"}
    ((prompt, columns),) = read([row | of_row], "demonstration")
    assert [message.get("weight") for message in prompt + columns["completion"]] == [None, None, 0, None, None]


def test_a_prefilled_answer_stays_in_the_prompt():
    begun, asks = [user("Q"), assistant("Working: ")], {"continue_final_message": True}
    assert prompts([begun], continues_final_message=True) == [begun] == [checked_content(begun, "")]
    assert prompts([{"prompt": begun, "chat_template_kwargs": json.dumps(asks)}, {"prompt": begun}]) == [
        begun,
        begun[:1],
    ]
    refuses = {"prompt": begun, "chat_template_kwargs": {"continue_final_message": False}}
    assert prompts([refuses], continues_final_message=True) == [begun[:1]]
    assert prompts([marked := [user("Q"), assistant("Working: ", prefix=True)]]) == [marked]


def tree(*nodes):
    keys = ("message_id", "parent_id", "role", "rank")
    return [dict(zip(keys, node, strict=True)) | {"text": node[0]} for node in nodes]


TREE = tree(
    ("again", "best", "prompter", None),
    ("Q", None, "prompter", None),
    ("worst", "Q", "assistant", 1),
    ("best", "Q", "assistant", 0),
    ("yes", "again", "assistant", None),
    ("more", "best", "prompter", None),
    ("no", "more", "assistant", None),
    ("orphan", "gone", "prompter", None),
)
BEST = [user("Q"), assistant("best")]


@pytest.mark.parametrize("source", [TREE, pandas.DataFrame(TREE)])
def test_a_tree_of_messages_gives_prompts_demonstrations_and_pairs(source):
    found = [(content, row["reference"]) for content, row in read(source)]
    assert found == [([*BEST, user("again")], "yes"), ([user("Q")], "best"), ([*BEST, user("more")], "no")]
    whole = [content + row["completion"] for content, row in read(source, "demonstration")]
    trained = [m["content"] for messages in whole for m in messages if m["role"] == "assistant" and "weight" not in m]
    assert sorted(trained) == ["best", "no", "yes"]
    assert [[m["content"] for m in messages] for messages in whole] == [
        ["Q", "best", "again", "yes"],
        ["Q", "best", "more", "no"],
    ]
    assert read(source, "preference") == [
        ([user("Q")], {"chosen": "best", "rejected": "worst", "margin": 0, "tie": False})
    ]


EXPORT = """Support export
Ticket ID;Sent at;Sender;Message;Thumbs
7;2026-05-01 10:03;Agent;Sorry;down
8;2026-05-01 10:02;Agent;Yes;up
7;2026-05-01 10:01;Customer;It is late;
8;2026-05-01 10:01;Customer;Open today?;
7;2026-05-01 10:00;Customer;Hello;
"""


def test_an_exports_messages_are_joined_by_their_conversation_id(tmp_path):
    (path := tmp_path / "chats.csv").write_text(EXPORT)
    first, second = [user("Open today?")], [user("Hello\nIt is late")]
    assert prompts(path) == prompts(path, None, "message") == [first, second]
    assert read(path, "demonstration") == [(first, {"completion": [assistant("Yes")]})]
    thumbs = [(second, {"completion": "Sorry", "label": False}), (first, {"completion": "Yes", "label": True})]
    assert read(path, "preference") == thumbs
    path.write_text(EXPORT.replace("Agent", "Ann"))
    with pytest.raises(rlhf.UsageError, match=r"line 3, field 'sender'.*'Ann' is no known role"):
        read(path)
    assert len(read(path, None, "{message}")) == 5


@pytest.mark.parametrize(
    "earlier, later",
    [
        (9, 10),
        ("9:59", "10:00"),
        ("23:59:00", "00:01:00"),
        ("2026-05-01 10:00:00.100 UTC", "2026-05-01 10:00:00.2 UTC"),
        ("2026-05-01T10:00:00+02:00", "2026-05-01T09:00:00Z"),
        ("31.01.2026 23:59", "01.02.2026 00:01"),
        ("5/1/2026 11:30 AM", "5/1/2026 1:15 PM"),
        ("30 Sep 2026 10:00", "1 Oct 2026 09:00"),
    ],
)
def test_an_export_may_have_its_newest_message_first(earlier, later):
    rows = [{"chat_id": 1, "time": later} | assistant("A"), {"chat_id": 1, "time": earlier} | user("Q")]
    assert prompts(rows) == prompts(rows[::-1]) == [[user("Q")]]


def test_messages_that_nothing_joins_are_refused_and_other_roles_are_columns():
    with pytest.raises(rlhf.UsageError, match=r"'role'.*conversation_id"):
        read([{"role": "user", "text": "Q"}, {"role": "assistant", "text": "A"}])
    assert prompts([{"role": "teacher", "text": "Q"}, {"role": "pupil", "text": "R"}]) == ["Q", "R"]


@pytest.mark.parametrize(
    "earlier, later",
    [
        ({"date": "2026-01-05", "time": "10:00:00"}, {"date": "2026-01-05", "time": "10:01:00"}),
        ({"Date": "2026-01-05 00:00:00", "Time": "9:00 AM"}, {"Date": "2026-01-06 00:00:00", "Time": "8:00 AM"}),
        ({"createdAt": "2026-01-05T10:00:00Z"}, {"createdAt": "2026-01-05T10:01:00Z"}),
        ({"order": 77, "created": 1767607200}, {"order": 77, "created": 1767607260}),
    ],
)
def test_an_export_is_sorted_by_whichever_columns_give_the_time(earlier, later):
    rows = [{"chat_id": 1} | later | assistant("A"), {"chat_id": 1} | earlier | user("Q")]
    assert prompts(rows, "demonstration") == prompts(rows[::-1], "demonstration") == [[user("Q")]]


@pytest.mark.parametrize("time", ["", None, "yesterday"])
def test_a_time_that_cannot_be_read_is_refused(time):
    rows = [{"chat_id": 1, "created_at": "2026-01-05"} | assistant("A"), {"chat_id": 1, "created_at": time} | user("Q")]
    with pytest.raises(rlhf.UsageError, match=r"prompts\[1\], field 'created_at'.*rename the column"):
        read(rows)


def test_a_private_note_is_left_out_of_the_answer():
    with_note = [user("Q", public=True), assistant("A fraud?", public="FALSE"), assistant("A", public=True)]
    direct = [user("Q", public=False), assistant("A", public=False)]
    for messages in (with_note, direct):
        rows = [message | {"ticket_id": 1} for message in messages]
        assert read(rows, "demonstration") == [([user("Q")], {"completion": [assistant("A")]})]


@pytest.mark.parametrize(
    "first, second",
    [
        ({"session": 1, "speaker": "Ann"}, {"session": 1, "speaker": "Bob"}),
        ({"id": 1, "parent_id": "t3", "author": "ann"}, {"id": 2, "parent_id": 1, "author": "bob"}),
        ({"ticket": 1, "sender": "customer", "reply": "A"}, {"ticket": 1, "sender": "agent", "reply": "B"}),
    ],
)
def test_an_ordinary_table_is_not_read_as_a_chat_log(first, second):
    rows = [first | {"text": "Q"}, second | {"text": "R"}]
    assert prompts(rows) == prompts(rows, None, "text") == ["Q", "R"]
    assert misreadings.suspected_in(rows, None, ReadOptions(), None, False) == []


def test_words_with_a_slash_are_prompts():
    assert prompts(["and/or", "TCP/IP"]) == ["and/or", "TCP/IP"]
    assert all(map(is_list_of_sources, (["and/or#train", "TCP/IP"], ["openai/gsm8k"], ["cais/mmlu:all"])))


def test_only_a_column_that_changes_a_row_is_reported_as_misread():
    def causes(**row):
        return misreadings.suspected_in([row | {"completion": "A"}], None, ReadOptions(), Labels(), False)

    assert causes(prompt="Be brief. P. Q", system="Be brief.", context="P", reasoning="multi-hop") == []
    assert causes(prompt="Q", context="P") == ["the model was not shown the column 'context'"]
