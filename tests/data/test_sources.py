"""Sources, formats and shapes of prompts."""

import csv
import gzip
import io
import json
import os
from pathlib import Path

import datasets
import openpyxl
import pandas
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import rlhf
from rlhf.cli import main
from rlhf.data.files import MAX_ROW_CHARACTERS
from rlhf.data.held_out import hold_out
from rlhf.data.prompts import ReadOptions, prompt_order, read_prompts
from rlhf.data.sources import stored_source
from tests import tiny

ROWS = [{"prompt": "café", "answer": "007"}, {"prompt": "null", "answer": None}]
TABLE = [
    {"prompt": "café, “x”; y", "answer": "007"},
    {"prompt": "NA", "answer": ""},
    {"prompt": "007", "answer": "1.50"},
]
PUBLIC = Path(os.environ.get("RLHF_TEST_DATA", tiny.ROOT.parent / "shared" / "data"))


def as_rows(prompts):
    return [{"prompt": prompt.content, **prompt.columns} for prompt in prompts]


def as_table(rows, delimiter=",", newline="\n"):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator=newline).writerows([rows[0], *(row.values() for row in rows)])
    return text.getvalue()


def write(name, rows):
    kind = name.removesuffix(".gz").rpartition(".")[2]
    if kind == "parquet":
        return pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), name)
    if kind == "xlsx":
        book = openpyxl.Workbook()
        for row in [list(rows[0]), *(list(row.values()) for row in rows)]:
            book.active.append(row)
        for cell in (cell for row in book.active for cell in row):
            cell.data_type = "s"  # not a formula, whatever it begins with
        return book.save(name)
    text = {
        "jsonl": "\n".join(json.dumps(row, ensure_ascii=False) for row in rows),
        "json": json.dumps(rows, indent=1),
        "csv": as_table(rows),
        "tsv": as_table(rows, "\t"),
    }[kind]
    Path(name).write_bytes((gzip.compress if name.endswith(".gz") else bytes)(text.encode()))


def texts(excluded):
    characters = st.characters(exclude_categories=["Cs"], exclude_characters=excluded) | st.sampled_from('",;\t\n|')
    return (st.text(characters) | st.sampled_from(["007", "NA", "null", "=1+1", "1e3", "prompt"])).filter(str.strip)


@pytest.mark.parametrize(
    "name", ["p.jsonl", "p.json", "p.csv", "p.tsv", "p.parquet", "p.xlsx", "p.csv.gz", "p.jsonl.gz"]
)
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(data=st.data())
def test_any_text_round_trips_through_each_file_format(name, data):
    # A table reads any line ending as a newline, and XML cannot hold most control characters.
    excluded = "".join(map(chr, [*range(32), 0xFFFE, 0xFFFF])) if "xlsx" in name else "\r\ufeff" if "sv" in name else ""
    row = st.fixed_dictionaries({"prompt": texts(excluded), "answer": texts(excluded)})
    rows = [{"prompt": row["prompt"], "answer": row["answer"]} for row in data.draw(st.lists(row, min_size=1))]
    write(name, rows)
    assert as_rows(read_prompts(name)) == rows


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(texts("\r\ufeff\0\x1f").map(lambda text: text.replace("\n", "\u2028").rstrip()), min_size=1))
def test_any_line_round_trips_through_a_text_file_and_a_one_column_table(lines):
    Path("p.txt").write_text("\n".join(lines), "utf-8")
    write("p.csv", [{"prompt": line} for line in lines])
    assert list(read_prompts("p.txt").contents()) == list(read_prompts("p.csv").contents()) == lines


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "\n\n"])
def test_files_are_read_with_any_encoding_line_ending_and_delimiter(encoding, newline):
    Path("p.jsonl").write_bytes(newline.join(json.dumps(row, ensure_ascii=False) for row in ROWS).encode(encoding))
    options = ReadOptions() if encoding.startswith("utf-8") else ReadOptions(encoding)
    assert as_rows(read_prompts("p.jsonl", options=options)) == ROWS
    for delimiter in ",;\t":
        body = as_table(TABLE, delimiter, newline).replace("prompt", " PROMPT").replace("answer", "Answer")
        Path("p.csv").write_bytes(f"Prompts{newline}of May, 2026{newline}{body}{delimiter}{newline}".encode(encoding))
        found = read_prompts("p.csv", options=options)
        assert as_rows(found) == TABLE and found.reading.dropped["above the header"] == 2


@pytest.mark.parametrize("encoding", ["cp1250", "cp1252", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("name", ["p.txt", "p.csv"])
def test_an_encoding_other_than_utf_8_is_never_guessed(name, encoding, capsys):
    Path(name).write_bytes("prompt\nNapisz krótko\n".encode(encoding))
    with pytest.raises(rlhf.UsageError, match=r"line \d: this is not UTF-8 text. Set encoding"):
        read_prompts(name)
    main(["check", "--prompts", name, "--encoding", encoding, "--json"])
    assert json.loads(capsys.readouterr().out)["first_rows"][-1]["prompt"] == "Napisz krótko"


def test_the_line_that_does_not_decode_is_named():
    Path("p.txt").write_bytes(b"a line\n" * 5000 + b"caf\xe9\n")
    with pytest.raises(rlhf.UsageError, match="line 5001:"):
        read_prompts("p.txt")


@pytest.mark.parametrize("name", ["western", "base64"])
def test_an_unknown_or_binary_encoding_is_refused(name):
    with pytest.raises(rlhf.UsageError, match="which Python does not know"):
        rlhf.Config(model="m", prompts="p.txt", reward=len, encoding=name)


def test_what_the_terminal_cannot_encode_is_escaped(monkeypatch):
    monkeypatch.setattr("sys.stdout", terminal := io.TextIOWrapper(io.BytesIO(), "ascii"))
    Path("p.txt").write_text("水果", "utf-8")
    main(["check", "--prompts", "p.txt"])
    terminal.flush()
    assert rb"\u6c34\u679c" in terminal.buffer.getvalue()


def test_a_list_of_file_names_is_read_as_files_and_not_as_prompts(capsys):
    Path("folder").mkdir()
    for name in ("a.jsonl", "b c.csv", "folder/d.parquet"):
        write(name, [{"prompt": f"in {name}"}])
    names = ["a.jsonl", "b c.csv", "folder"]
    expected = ["in a.jsonl", "in b c.csv", "in folder/d.parquet"]
    for source in (names, tuple(map(Path, names)), ["*.jsonl", "b c.csv", pandas.DataFrame({"text": expected[2:]})]):
        assert list(read_prompts(source).contents()) == expected
    main(["check", "--prompts", json.dumps(names), "--json"])
    assert json.loads(capsys.readouterr().out)["rows"] == 3
    for source in (["gone.jsonl"], ["a.jsonl", "gone.csv"], ["a.jsonl", "gone"]):
        with pytest.raises(rlhf.UsageError, match=r"'gone.*' does not exist"):
            read_prompts(source)
    for texts in (["What is in a.jsonl", "Sum b.csv"], ["a.jsonl", "Hello", "Why?"], ["1/2", "3/4"]):
        assert list(read_prompts(texts).contents()) == texts


def test_arrow_pandas_and_numpy_tables_are_read():
    rows = [
        {"messages": conversation("q"), "n": 1, "system": None},
        {"messages": conversation("r"), "n": None, "system": None},
    ]
    expected = [{"prompt": row["messages"], "n": row["n"], "system": None} for row in rows]
    table = pyarrow.Table.from_pylist(rows)  # pandas makes arrays of its lists, and NaN of its nulls
    for source in (table, table.to_pandas(), pandas.DataFrame(rows, index=[7, 3])):
        assert as_rows(read_prompts(source)) == expected
    texts = pandas.Series(["a", "b"])
    assert list(read_prompts(texts).contents()) == list(read_prompts(texts.to_numpy()).contents()) == ["a", "b"]


def test_code_fences_and_comments_pasted_from_a_chat_are_ignored():
    texts = {"p.csv": 'prompt, answer\ncafé, "007"', "p.jsonl": f"// one row\n{json.dumps(ROWS[0])}"}
    for name, text in (texts | {"p.json": "// one row\n" + json.dumps(ROWS[:1], indent=1)}).items():
        Path(name).write_text(f"```{name[2:]}\n{text}\n```\n", "utf-8")
        assert as_rows(read_prompts(name)) == ROWS[:1]


def test_the_row_of_totals_under_a_table_is_dropped():
    Path("p.csv").write_text("prompt,points\nSum,3\nTotal recall,4\nTotal,7\n,\n")
    assert list(read_prompts("p.csv").contents()) == ["Sum", "Total recall"]


def test_quotes_that_were_not_doubled_stay_in_the_text():
    Path("p.csv").write_text('prompt,answer\n"Say "Hi, you."","a ""b"""\n"Great" film,2\n')
    assert as_rows(read_prompts("p.csv")) == [
        {"prompt": 'Say "Hi, you."', "answer": 'a "b"'},
        {"prompt": '"Great" film', "answer": "2"},
    ]


def test_excel_numbers_read_as_they_are_shown_and_a_sheet_can_be_named():
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    for title in ("first", "second"):
        sheet = book.create_sheet(title)
        for row in (["Question", "answer"], [title, 7], [], [12, 0.1 + 0.2]):
            sheet.append(row)
        sheet["B2"].number_format = "000"
        book.save(f"{title}.xlsx")
    assert [(p.content, p.columns["answer"]) for p in read_prompts("first.xlsx")] == [("first", "007"), ("12", "0.3")]
    assert read_prompts("second.xlsx#second")[1].origin == "second.xlsx, row 4"
    with pytest.raises(rlhf.UsageError, match=r"Name one, as in 'second\.xlsx#first'"):
        read_prompts("second.xlsx")


def test_excel_formulas_without_a_value_give_one_warning(caplog):
    book = openpyxl.Workbook()
    for row in (["prompt", "answer", "note"], ["a", None, "fine"], ["b", "=1+1"], ["c", "=1+1"]):
        book.active.append(row)
    book.save("p.xlsx")
    assert [prompt.columns["answer"] for prompt in read_prompts("p.xlsx")] == ["", "", ""]
    (message,) = caplog.messages
    assert message.startswith("p.xlsx, cell B3") and "no saved value" in message


def test_a_row_whose_prompt_or_answer_is_an_excel_error_is_dropped():
    book = openpyxl.Workbook()
    rows = [["a", "1", "#REF!"], ["b", "#N/A", ""], ["#VALUE!", "2", ""], ["What is #N/A?", "typed", ""]]
    for row in (["prompt", "answer", "note"], *rows):
        book.active.append(row)
    book.save("p.xlsx")
    found = [(prompt.content, prompt.columns["note"]) for prompt in read_prompts("p.xlsx")]
    assert found == [("a", "#REF!"), ("What is #N/A?", "")]


def test_folders_and_globs_keep_their_splits_apart():
    Path("data/more").mkdir(parents=True)
    for name in ("train-1.csv", "more/train-0.jsonl.gz", "test.parquet"):
        write(f"data/{name}", [{"prompt": name}])
    Path("data/README.txt").write_text("no prompt")
    expected = {"data": ["more/train-0.jsonl.gz", "train-1.csv"], "data#test": ["test.parquet"]}
    for source, names in (expected | {"data/t*.*": ["test.parquet", "train-1.csv"]}).items():
        assert list(read_prompts(stored_source(source)).contents()) == names
    assert read_prompts("data", held_out=True)[0].content == "test.parquet"


def test_a_data_sets_config_and_split_can_be_named(monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", Path("cache"))
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    Path("set").mkdir()
    splits = {name: [{"split": s, "path": f"{name}-{s}.parquet"} for s in ("train", "test")] for name in ("a", "b")}
    card = {"configs": [{"config_name": name, "data_files": files} for name, files in splits.items()]}
    Path("set/README.md").write_text(f"---\n{json.dumps(card)}\n---\n")
    for file in (entry["path"] for files in splits.values() for entry in files):
        write(f"set/{file}", [{"question": file}])
    assert [read_prompts(name)[0].content for name in ("set:b", "set:a#test")] == ["b-train.parquet", "a-test.parquet"]
    datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS)).save_to_disk("saved")
    assert as_rows(read_prompts("saved")) == ROWS
    with pytest.raises(rlhf.UsageError, match=r"has the splits \['train'\]"):
        read_prompts("saved", held_out=True)
    asked = []
    monkeypatch.setattr(
        datasets, "load_dataset", lambda *a, **k: asked.append((a, k)) or datasets.Dataset.from_list(ROWS)
    )
    assert as_rows(read_prompts(stored_source("owner/name:main#test[:9]"))) == ROWS
    assert asked == [(("owner/name", "main"), {"split": "test[:9]"})]


def conversation(*turns):
    return [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, turns, strict=False)]


PARTS = [{"type": "text", "text": "a", "value": None}, {"type": "text", "value": "b"}]
SHAPES = {
    "a usual name": ({"Question": "q", "answer": "a"}, "q", None),
    "OpenAI": ({"messages": conversation("q", "a")}, conversation("q"), "a"),
    "parts": ({"messages": conversation(PARTS)}, conversation("ab"), None),
    "ShareGPT": (
        {"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}]},
        conversation("q"),
        "a",
    ),
    "Alpaca": ({"instruction": "Do", "input": "this", "output": "a"}, "Do\n\nthis", None),
    "Alpaca, no input": ({"instruction": "Do", "input": "", "text": "Do. Done"}, "Do", None),
    "self-instruct": ({"instruction": "Do", "instances": [{"input": "this", "output": "a"}]}, "Do\n\nthis", None),
    "verl": ({"prompt": conversation("q"), "reward_model": {"ground_truth": "1"}}, conversation("q"), None),
    "a transcript": (
        {"text": "\n\nHuman: q\n\nAssistant: a\n\nHuman: r\n\nAssistant: b"},
        conversation("q", "a", "r"),
        "b",
    ),
    "a pair": ({"prompt": "q", "chosen": conversation("q", "a"), "rejected": conversation("q", "b")}, "q", None),
    "a pair of conversations": (
        {"chosen": conversation("q", "a"), "rejected": conversation("q", "b")},
        conversation("q"),
        None,
    ),
    "a pair of transcripts": (
        {s: f"\n\nHuman: q\n\nAssistant: I {s}" for s in ("chosen", "rejected")},
        conversation("q"),
        None,
    ),
    "a pair of texts": ({"chosen": "The sky is blue", "rejected": "The sky is black"}, "The sky is", None),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_each_shape_gives_its_prompt_and_never_the_answer(shape):
    row, content, answer = SHAPES[shape]
    (prompt,) = read_prompts([row])
    assert (prompt.content, prompt.columns.get("reference")) == (content, answer)


def test_a_template_over_several_columns_is_stored_and_read_back():
    template = "{Title}: {n} {{x}}"
    prompts = read_prompts([{"title": "{a}", "n": 7}], template)
    Path("stored.jsonl").write_text("".join(prompts.as_json_lines(template)))
    assert (
        as_rows(prompts)
        == as_rows(read_prompts("stored.jsonl", template))
        == [{"prompt": "{a}: 7 {x}", "title": "{a}", "n": 7}]
    )


@pytest.mark.parametrize(
    "document", [{"data": ROWS, "v": 1}, {"prompts": ROWS}, {k: [r[k] for r in ROWS] for k in ROWS[0]}]
)
def test_a_json_document_may_wrap_its_rows(document):
    Path("p.json").write_text(json.dumps(document))
    assert as_rows(read_prompts("p.json")) == ROWS


@pytest.mark.skipif(not PUBLIC.is_dir(), reason="needs the public data files, in the folder RLHF_TEST_DATA")
@pytest.mark.parametrize(
    "path", sorted(path for path in PUBLIC.rglob("*.*") if path.suffix != ".md"), ids=lambda path: path.name
)
def test_a_public_file_loads_whole_by_its_path_alone(path):
    if path.suffix == ".parquet":
        count = pyarrow.parquet.read_metadata(path).num_rows
    else:
        data = path.read_bytes()
        count = len(json.loads(data)) if path.suffix == ".json" else len(data.splitlines()) - (path.suffix == ".csv")
    prompts = read_prompts(path)
    assert len(prompts) == count and all(isinstance(c, str) or c[-1]["role"] == "user" for c in prompts.contents())


def test_check_shows_how_a_file_was_read_without_a_model(capsys):
    Path("p.csv").write_text("Export\nquestion;answer\n\x1b[2Jone;007\n;\ntwo;2\n")
    main(["check", "--prompts", "p.csv", "--json"])
    report = json.loads(capsys.readouterr().out)
    assert (report["rows"], report["dropped"]) == (2, {"above the header": 1, "empty": 1})
    main(["check", "--prompts", "p.csv"])
    shown = capsys.readouterr().out
    assert all(text in shown for text in ("semicolons", "the column 'question'", "\\x1b[2Jone", "answer: 007"))


def test_lists_and_dataset_objects_are_read():
    assert as_rows(read_prompts(datasets.Dataset.from_list(ROWS).with_format("numpy"))) == ROWS
    assert as_rows(read_prompts([ROWS[0], "null"])) == ROWS
    assert read_prompts([{"q": "a", "prompt": "b"}], "q")[0].content == "a"


BAD = {
    "empty.jsonl": (b"", "no rows"),
    "mixed.jsonl": (b'{"prompt": "\xc3\xa9"}\n{"prompt": "caf\xe9"}', "line 2.*UTF-8"),
    "russian.txt": ("Привет".encode("cp1251"), "line 1.*UTF-8"),
    "table.jsonl": (b"prompt,answer\n", "line 1.*not JSON"),
    "broken.json": (b'[\n{"prompt": "a"},\n{prompt}\n]', "line 3.*not JSON"),
    "bottomless.jsonl": (b"[" * 100_000, "nested over 32"),
    "deep.jsonl": (b'{"prompt": "a", "x": ' + b"[" * 40 + b"1" + b"]" * 40 + b"}", "line 1.*nested over 32"),
    "long.jsonl.gz": (gzip.compress(b'"a"\n"' + b"x" * MAX_ROW_CHARACTERS), "line 2.*over 4,194,304 characters"),
    "cut.jsonl.gz": (gzip.compress(b'"a"\n' * 99)[:-9], "Cannot read"),
    "two.jsonl": (b'{"question": "a", "query": "b"}', r"any of \['question', 'query'\]"),
    "pair.jsonl": (b'{"chosen": "Yes", "rejected": "No"}', "do not begin with one prompt"),
    "names.csv": (b"title,body\na,b\n", r"only \['title', 'body'\].*prompt_column"),
    "twice.csv": (b"prompt,Prompt\na,b\n", "two columns are called 'prompt'"),
    "commas.csv": (b"prompt,answer\na,b\nWell, then,c\n", "line 3.*more cells than the header"),
    "open.csv": (b'prompt,answer\n"a,b\nc,d\n', "line 2.*does not end with one"),
    "gap.csv": (b"prompt,answer\n,b\n", "line 2, field 'prompt'.*empty"),
    "cut.parquet": (b"PAR1 and no more", "as Parquet"),
    "cut.xlsx": (b"PK\x03\x04 and no more", "as an Excel file"),
    "data.pkl": (b"\x80\x04]", "pickle"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_is_refused_with_its_cause(name):
    Path(name).write_bytes(BAD[name][0])
    with pytest.raises(rlhf.UsageError, match=BAD[name][1]):
        read_prompts(name)


def test_a_whole_dataset_dict_is_refused():
    with pytest.raises(rlhf.UsageError, match="one split"):
        read_prompts(datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS)))


def test_no_copy_of_a_held_out_prompt_is_trained_on():
    prompts = read_prompts([str(number % 50) for number in range(150)])
    training, held_out = ({prompt.content for prompt in side} for side in hold_out(prompts))
    assert len(training | held_out) == 50 and held_out and not training & held_out


@given(st.integers(1, 9), st.integers(1, 20))
def test_each_epoch_has_each_prompt_once(size, count):
    stream = [row for start in range(0, 3 * size, count) for row in prompt_order(size, start, count, seed=0)]
    assert [sorted(stream[start : start + size]) for start in (0, size, 2 * size)] == [list(range(size))] * 3
